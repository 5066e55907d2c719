"""The official client, connected to a daemon, for the tests of the OpenAI routes."""

import json
from types import SimpleNamespace

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tercel import Usage
from tercel.backends import Chunk
from tercel.testing import ScriptedBackend
from tests.daemon import support

LOOK = {"type": "function", "function": support.LOOK}
TIDE = {
    "type": "function",
    "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}},
}


class Capped(ScriptedBackend):
    """Keeps to the token cap, and says that 3 tokens of each prompt were cached."""

    def generate(self, request):
        self.request = request
        *words, _ = super().generate(request)
        yield from (kept := words[: request.max_tokens])
        usage = Usage(prompt_tokens=10, cached_tokens=3, completion_tokens=len(kept))
        yield Chunk(finish="stop" if kept == words else "length", usage=usage)


@pytest.fixture
def connect(serve):
    def connect(model, database="sqlite://", **settings):
        http = serve(model, live=True, database=database, **settings)
        del http.headers["Authorization"]
        url = http.base_url.join("/v1")
        client = openai.OpenAI(base_url=url, api_key=support.KEY, max_retries=0, http_client=http)
        http.headers["X-API-Key"] = support.KEY
        client.http, client.model, client.daemon = http, http.model, http.app.state.daemon
        return client

    return connect


@pytest.fixture(params=["plain", "streamed"])
def complete(request):
    """Get a completion's only choice, with its `usage` and its `notes` from tercel."""

    def complete(client, messages=None, **fields):
        fields |= {"model": "any", "messages": [user()] if messages is None else messages}
        if request.param == "plain":
            reply = client.chat.completions.create(**fields)
            notes = reply.tercel
        else:
            state, counted = ChatCompletionStreamState(), {"include_usage": True}
            chunks = [
                *client.chat.completions.create(**fields, stream=True, stream_options=counted)
            ]
            for chunk in chunks:
                state.handle_chunk(chunk)
            reply, notes = state.current_completion_snapshot, chunks[-2].tercel
        (choice,) = reply.choices
        return SimpleNamespace(**dict(choice), usage=reply.usage, notes=notes)

    return complete


def user(content="Go"):
    return {"role": "user", "content": content}


def looked_up(result, word="a"):
    function = {"name": "look", "arguments": json.dumps({"word": word})}
    call = {"id": "call_0", "type": "function", "function": function}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": result},
    ]


def called(reply):
    calls = reply.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]
