"""The contract on LangChain, and the props that its other tests share."""

import json
import re
import uuid
from copy import deepcopy

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from langsmith import tracing_context

from tercel.connectors import LangChainConnector
from tercel.connectors.langchain._model import from_call, last_chunk, read_messages
from tercel.testing import contract


@pytest.fixture(autouse=True)
def no_trace_upload():
    with tracing_context(enabled=False):
        yield


class Played(BaseChatModel):
    """Plays a script, whose steps may also be whole messages."""

    script: contract.Script
    received: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "played"

    def bind_tools(self, tools, *, tool_choice=None, **kwargs):
        return self.bind(offered=list(tools), forced=tool_choice == "any")

    def _reply(self, messages, offered=(), forced=False):
        self.received.append((messages, offered))
        reply = self.script.reply(read_messages(messages))
        if isinstance(reply, AIMessage):
            return reply
        if not isinstance(reply, str):
            return AIMessage("", tool_calls=[from_call(call) for call in reply])
        if not forced:
            return AIMessage(reply)
        name = getattr(offered[-1], "__name__", None) or offered[-1].name
        return AIMessage("", tool_calls=[{"name": name, "args": json.loads(reply), "id": "out"}])

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, **kwargs))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        message = self._reply(messages, **kwargs)
        is_plain = isinstance(message.content, str)
        for piece in re.findall(r"\s*\S+", message.content) if is_plain else [message.content]:
            yield ChatGenerationChunk(message=AIMessageChunk(piece))
        yield last_chunk(message)


def answers(*approved):
    return Command(resume={"decisions": [{"type": "approve" if a else "reject"} for a in approved]})


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


class Thread(contract.Conversation):
    def __init__(self, agent):
        self.agent = agent
        self.config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        self.outputs = []

    def keep(self, output):
        self.outputs.append(output)
        return None if "__interrupt__" in output else output["messages"][-1].text

    async def send(self, text):
        return self.keep(await self.agent.ainvoke(saying(text), self.config))

    def send_sync(self, text):
        return self.keep(self.agent.invoke(saying(text), self.config))

    async def stream(self, text):
        modes = ["messages", "values", "updates", "debug", "tools"]
        async for mode, item in self.agent.astream(saying(text), self.config, stream_mode=modes):
            self.outputs.append(item)
            if mode == "messages" and isinstance(item[0], AIMessage):
                yield item[0].text

    async def resume(self, approved):
        (pause,) = self.outputs[-1]["__interrupt__"]
        answer = answers(*[approved] * len(pause.value["action_requests"]))
        return self.keep(await self.agent.ainvoke(answer, self.config))

    def copy(self):
        saver, kept = InMemorySaver(), self.agent.checkpointer
        for name in ("storage", "writes", "blobs"):
            setattr(saver, name, deepcopy(getattr(kept, name)))
        other = Thread(self.agent.copy({"checkpointer": saver}))
        other.config, other.outputs = self.config, list(self.outputs)
        return other

    async def history(self):
        return read_messages((await self.agent.aget_state(self.config)).values["messages"])

    async def stored(self):
        saver = self.agent.checkpointer
        return repr([saver.storage, saver.writes, saver.blobs, self.outputs])


class LangChainHarness(contract.Harness):
    def connector(self, script):
        return LangChainConnector(Played(script=script), checkpointer=InMemorySaver())

    def connector_with_tools(self, script, tools):
        return LangChainConnector(Played(script=script), checkpointer=InMemorySaver(), tools=tools)

    def converse(self, agent):
        return Thread(agent)


class TestLangChain(contract.ConnectorContract):
    harness = LangChainHarness()
