import json
import re

from tercel import RunFinished, TextDelta, Usage
from tercel.backends import Backend, Capabilities, Chunk
from tercel.connectors import NativeConnector
from tercel.routing._syntax import write_calls
from tercel.testing.contract import ConnectorContract, Conversation, Harness


class Played(Backend):
    capabilities = Capabilities(scripted=True)

    def __init__(self, script):
        self.script = script

    def generate(self, request):
        reply = self.script.reply(request.messages)
        text = reply if isinstance(reply, str) else write_calls(reply, "python")
        yield from map(Chunk, re.findall(r"\s*\S+", text))
        yield Chunk(finish="stop", usage=Usage())


class NativeConversation(Conversation):
    def __init__(self, agent):
        self.agent, self.messages, self.results = agent, [], []

    def keep(self, result):
        self.results.append(result)
        self.messages = result.messages
        if result.error:
            raise RuntimeError(result.error)
        return None if result.status == "approval" else result.text

    async def send(self, text):
        return self.keep(await self.agent.arun(text, history=self.messages))

    def send_sync(self, text):
        return self.keep(self.agent.run(text, history=self.messages))

    async def stream(self, text):
        async for event in self.agent.astream(text, history=self.messages):
            if isinstance(event, TextDelta):
                yield event.text
            elif isinstance(event, RunFinished):
                self.keep(event.result)

    async def resume(self, approved):
        paused = json.loads(json.dumps(self.results[-1].paused))
        return self.keep(await self.agent.aresume(paused, approved=approved))

    def copy(self):
        other = NativeConversation(self.agent)
        other.results = list(self.results)
        return other

    async def history(self):
        return self.messages

    async def stored(self):
        return json.dumps([result.to_dict() for result in self.results])


class NativeHarness(Harness):
    def connector(self, script):
        return NativeConnector(Played(script), max_repairs=0)

    def converse(self, agent):
        return NativeConversation(agent)


class TestNative(ConnectorContract):
    harness = NativeHarness()
