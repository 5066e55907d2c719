import copy
import json
import re

import agent_framework as af

from tercel.connectors import MAFConnector
from tercel.connectors.maf._model import read_messages
from tercel.messages import Message, ToolCall, new_call_id
from tercel.testing.contract import ConnectorContract, Conversation, Harness


class Played(af.FunctionInvocationLayer, af.ChatMiddlewareLayer, af.BaseChatClient):
    """Plays a script, whose steps may also be lists of the framework's contents."""

    def __init__(self, script, **settings):
        super().__init__(**settings)
        self.script, self.options, self.messages = script, [], []

    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        async def updates():
            self.options.append(dict(options))
            self.messages.append(list(messages))
            system = Message("system", options.get("instructions") or "")
            reply = self.script.reply([system, *read_messages(messages)])
            for piece in re.findall(r"\s*\S+", reply) if isinstance(reply, str) else reply:
                yield af.ChatResponseUpdate(
                    role="assistant", contents=[as_content(piece)], raw_representation=piece
                )
            yield af.ChatResponseUpdate(contents=[af.Content.from_usage({"output_token_count": 1})])

        response = self._build_response_stream(updates())
        return response if stream else response.get_final_response()


def as_content(piece):
    if isinstance(piece, ToolCall):
        arguments = json.dumps(piece.arguments)
        # Without an id of its own, the framework would join it to a call with the same call_id.
        return af.Content.from_function_call(
            piece.id, piece.name, arguments=arguments, id=new_call_id()
        )
    return af.Content.from_text(piece) if isinstance(piece, str) else piece


def everything(value):
    """A response or an update as text, with the provider's raw objects that it holds."""
    if isinstance(value, list):
        return " ".join(map(everything, value))
    if not hasattr(value, "to_dict"):
        return repr(value)
    return f"{value.to_dict()} {everything(value.raw_representation)}"


class MAFConversation(Conversation):
    """Each run gets its session from JSON, as another process would."""

    def __init__(self, agent):
        self.agent, self.session = agent, agent.create_session()
        self.trail, self.response = [], None

    def reload(self):
        self.trail.append(json.dumps(self.session.to_dict()))
        self.session = af.AgentSession.from_dict(json.loads(self.trail[-1]))
        return self.session

    def keep(self, response):
        self.response = response
        self.trail.append(everything(response))
        return None if response.user_input_requests else response.text

    async def send(self, text, **options):
        return self.keep(await self.agent.run(text, session=self.reload(), **options))

    async def stream(self, text, **options):
        async with self.agent.run(text, session=self.reload(), stream=True, **options) as updates:
            async for update in updates:
                self.trail.append(everything(update))
                yield update.text
            self.keep(await updates.get_final_response())

    def answers(self, approved):
        requests = self.response.user_input_requests
        return [request.to_function_approval_response(approved) for request in requests]

    async def resume(self, approved):
        return await self.send(self.answers(approved))

    def copy(self):
        return copy.copy(self)  # Each run loads a session of its own.

    async def history(self):
        return read_messages(self.session.state.get("in_memory", {}).get("messages", []))

    async def stored(self):
        self.reload()
        return "\n".join(self.trail)


class StreamedConversation(MAFConversation):
    async def send(self, text, **options):
        async for _ in self.stream(text, **options):
            pass
        return None if self.response.user_input_requests else self.response.text


class MAFHarness(Harness):
    def __init__(self, conversation):
        self.conversation = conversation

    def connector(self, script):
        return MAFConnector(Played(script))

    def connector_with_tools(self, script, tools):
        return MAFConnector(Played(script), tools=tools)

    def converse(self, agent):
        return self.conversation(agent)


class TestMAF(ConnectorContract):
    harness = MAFHarness(MAFConversation)


class TestMAFStreamed(ConnectorContract):
    """The framework has a second loop for streams."""

    harness = MAFHarness(StreamedConversation)
