"""A whole connector on public names alone, for a framework that is only an async model function."""

import asyncio
import json
import re
from contextlib import aclosing
from copy import deepcopy
from dataclasses import asdict, replace

from tercel import Message, ToolCall
from tercel.connectors import Connector, Draft, GuardedTurn, aborting, injected_values
from tercel.testing.contract import ConnectorContract, Conversation, Harness
from tercel.testing.contract._rules import Archive
from tercel.tools import Tool, as_tool, execute


class LoopConnector(Connector):
    def __init__(self, model, tools=()):
        self.model, self.tools = model, {tool.name: tool for tool in map(as_tool, tools)}
        self.tool_names = list(self.tools)

    def build(self, atom, engine):
        return LoopAgent(self, engine)

    async def generate_structured(self, model, *, system, prompt, schema):
        reply = await (model or self.model)([Message("system", system), Message("user", prompt)])
        return schema.model_validate_json(reply)


class LoopAgent:
    """`state` is a conversation: its `messages`, and a `pause` as JSON while it has one."""

    def __init__(self, connector, engine):
        self.model, self.tools, self.engine = connector.model, connector.tools, engine

    async def send(self, state, text):
        turn, messages = GuardedTurn.start(self.engine, state["id"]), state["messages"]
        async with aborting(self.engine, turn.state):
            messages.append(Message("user", await turn.admit(text, messages)))
            if turn.reply is None:
                async for piece in self._steps(turn, state, [], {}):
                    yield piece
            else:
                messages.append(Message("assistant", turn.reply))
                yield turn.reply
            await self.engine.finish_turn(turn.state)

    async def resume(self, state, approved):
        saved = json.loads(state.pop("pause"))
        turn = GuardedTurn.resume(self.engine, saved["turn"])
        async with aborting(self.engine, turn.state):
            calls = [ToolCall(**call) for call in saved["calls"]]
            answers = {call.id: approved for call in turn.state.pending}
            async for piece in self._steps(turn, state, calls, answers):
                yield piece
            await self.engine.finish_turn(turn.state)

    async def _steps(self, turn, state, calls, answers):
        messages = state["messages"]

        async def attempt(guidance):
            system = Message("system", f"{self.engine.atom.system_prompt}\n\n{guidance}".strip())
            reply = await self.model([system, *messages])
            text, made = (reply, []) if isinstance(reply, str) else ("", reply)
            for word in re.findall(r"\s*\S+", text):
                yield word
            yield Draft(made, text, has_calls=bool(made))

        while not calls or await self._take(turn, state, calls, answers):
            async with aclosing(turn.respond(messages, attempt)) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield item
            if not item.has_calls:
                messages.append(Message("assistant", item.text))
                return
            calls = [replace(call, id=f"{call.id}.{at}") for at, call in enumerate(item.response)]
            answers = {}

    async def _take(self, turn, state, calls, answers):
        """Run a step's calls, or pause and return false."""
        messages = state["messages"]
        step = await turn.check(calls, list(messages), answers=answers, tools=self.tools)
        if step.asked:
            state["pause"] = json.dumps({"turn": turn.save(), "calls": list(map(asdict, calls))})
            return False
        messages.append(Message("assistant", calls=[one.call for one in step.decisions.values()]))
        for call in calls:
            decision = await turn.start_call(call.id)
            if decision.kind == "run" and call.name in self.tools:
                result = await asyncio.to_thread(execute, decision.tool, decision.call)
                failure = result.error and result.error.message
                checked = await turn.result(call.id, result.result, failure=failure)
            else:
                values = injected_values(self.engine.tools, state, how='"NAME" in the state')
                checked = await turn.perform(call.id, values)
            messages.append(Message("tool", checked.text, call_id=call.id))
        return True


class LoopConversation(Conversation):
    def __init__(self, agent):
        self.agent, self.state = agent, {"id": str(id(self)), "messages": []}

    async def _reply(self, pieces):
        async for _ in pieces:
            pass
        return None if "pause" in self.state else self.state["messages"][-1].content

    async def send(self, text):
        return await self._reply(self.stream(text))

    def stream(self, text):
        return self.agent.send(self.state, text)

    async def resume(self, approved):
        return await self._reply(self.agent.resume(self.state, approved))

    def copy(self):
        other = LoopConversation(self.agent)
        other.state = deepcopy(self.state)
        return other

    async def history(self):
        return self.state["messages"]


class LoopHarness(Harness):
    def connector(self, script):
        return self.connector_with_tools(script, ())

    def connector_with_tools(self, script, tools):
        async def model(messages):
            return script.reply(messages)

        return LoopConnector(model, tools)

    def converse(self, agent):
        return LoopConversation(agent)


class TestLoop(ConnectorContract):
    harness = LoopHarness()


def test_the_frameworks_tool_does_not_start_while_a_timed_out_one_runs(monkeypatch):
    monkeypatch.setattr("tercel._effects._WAIT_SECONDS", 0.05)
    archive = Archive()
    steps = ([ToolCall("stall")], [ToolCall("delete")], "I could not.")
    tools = [Tool.from_function(archive.stall, timeout=0.05)]
    scene = TestLoop().scene(*steps, tools=tools, own_tools=[archive.delete])
    try:
        assert (scene.chat.send_sync("Tidy up"), archive.log) == ("I could not.", [])
        assert "still running" in scene.seen(2)
    finally:
        archive.is_released.set()
