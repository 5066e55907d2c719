"""A whole connector on public names alone, for a framework that is only an async model function."""

import ast
import json
import re
from contextlib import aclosing
from dataclasses import asdict, replace
from pathlib import Path

import tercel.connectors
from tercel import Message, ToolCall
from tercel.connectors import Connector, Draft, aborting, guarded_response, injected_values, perform
from tercel.testing.contract import ConnectorContract, Conversation, Harness
from tercel.tools import as_tool, execute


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
        engine, messages = self.engine, state["messages"]
        turn = engine.start_turn(conversation_id=state["id"])
        async with aborting(engine, turn):
            decision = await engine.run_input(turn, message=text, history=messages)
            messages.append(Message("user", decision.message))
            if decision.reply is None:
                async for piece in self._steps(turn, state, [], None):
                    yield piece
            else:
                messages.append(Message("assistant", decision.reply))
                yield decision.reply
            await engine.finish_turn(turn)

    async def resume(self, state, approved):
        saved = json.loads(state.pop("pause"))
        turn = self.engine.resume_turn(saved["turn"])
        async with aborting(self.engine, turn):
            calls = [ToolCall(**call) for call in saved["calls"]]
            answers = {call.id: approved for call in turn.pending}
            async for piece in self._steps(turn, state, calls, answers):
                yield piece
            await self.engine.finish_turn(turn)

    async def _steps(self, turn, state, calls, answers):
        messages = state["messages"]

        async def attempt(guidance):
            system = Message("system", f"{self.engine.atom.system_prompt}\n\n{guidance}".strip())
            reply = await self.model([system, *messages])
            text, made = (reply, []) if isinstance(reply, str) else ("", reply)
            for word in re.findall(r"\s*\S+", text):
                yield word
            yield Draft(made, text, has_calls=bool(made))

        while await self._take(turn, state, calls, answers or {}):
            async with aclosing(guarded_response(self.engine, turn, messages, attempt)) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield item
            if not item.has_calls:
                messages.append(Message("assistant", item.text))
                return
            calls = [replace(call, id=f"{call.id}.{at}") for at, call in enumerate(item.response)]
            answers = None

    async def _take(self, turn, state, calls, answers):
        """Run a step's calls, or pause and return false."""
        engine, messages = self.engine, state["messages"]
        decisions = [
            await engine.run_call(
                turn,
                call=call,
                history=messages,
                approved=answers.get(call.id),
                tool=self.tools.get(call.name),
            )
            for call in calls
        ]
        if turn.pending:
            state["pause"] = json.dumps({"turn": turn.save(), "calls": list(map(asdict, calls))})
            return False
        if decisions:
            messages.append(Message("assistant", calls=[one.call for one in decisions]))
        for decision in decisions:
            if decision.kind == "run" and decision.call.name in self.tools:
                result = execute(decision.tool, decision.call)
                checked = await engine.run_result(
                    turn, result=result, history=messages, tool=decision.tool
                )
            else:
                values = injected_values(engine.tools, state, how='"NAME" in the state')
                checked = await perform(engine, turn, decision, messages, values)
            messages.append(Message("tool", checked.text, call_id=decision.call.id))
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


def test_the_frameworks_connectors_reach_into_nothing_private_of_the_guards():
    engine = tercel.Atom(name="a", instructions="", connector=LoopConnector(None)).create_engine()
    turn = engine.start_turn()
    owners = {"engine": engine, "atom": engine.atom, "turn": turn, "state": turn}
    found = []
    for path in Path(tercel.connectors.__file__).parent.glob("[a-z]*/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tercel.guards._"):
                found.append((path.name, node.module))
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                owner = owners.get(ast.unparse(node.value).rpartition(".")[2].lstrip("_"))
                found += [(path.name, node.attr)] * hasattr(owner, node.attr)
    assert found == []
