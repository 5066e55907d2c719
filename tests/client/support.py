"""A daemon that answers from a script, and one manner of calling both kinds of client."""

import inspect
import json

import httpx2

from tercel.client import (
    AsyncHawkClient,
    AsyncRemoteAgent,
    AsyncStreamReader,
    RemoteAgent,
    StreamReader,
)

CHAT = {
    "session_id": "s1",
    "response": "High water at six.",
    "tokens_in": 7,
    "tokens_out": 3,
    "turns_taken": 1,
    "duration": "850ms",
}
HEALTH = {"status": "ok", "version": "1", "uptime": "1h2m3s", "active_sessions": 2}
OUR_HEALTH = HEALTH | {"features": ["idempotency", "approvals"]}
DONE = "event: done\ndata: {}\n\n"


class Daemon:
    """Gives its replies in turn: a response, an error to raise, or JSON for a 200."""

    def __init__(self):
        self.seen = []
        self._replies = []

    def says(self, *replies):
        self._replies += replies

    @property
    def routes(self):
        return [f"{one.method} {one.url.raw_path.decode()}" for one in self.seen]

    @property
    def bodies(self):
        return [json.loads(one.content) for one in self.seen if one.content]

    def __call__(self, request):
        self.seen.append(request)
        reply = self._replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, httpx2.Response):
            return reply
        return httpx2.Response(200, text=json.dumps(reply), headers=_JSON)


_JSON = {"Content-Type": "application/json"}


def refusal(status, code=None, retry_after=None):
    headers = {} if retry_after is None else {"Retry-After": retry_after}
    return httpx2.Response(status, json={"error": "no", "code": code}, headers=headers)


class Chunks(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, chunks):
        self._chunks = chunks

    def __iter__(self):
        for chunk in self._chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk.encode() if isinstance(chunk, str) else chunk

    async def __aiter__(self):
        for chunk in self:
            yield chunk


def sse(*chunks, headers=None):
    headers = {"Content-Type": "text/event-stream", **(headers or {})}
    return httpx2.Response(200, stream=Chunks(chunks), headers=headers)


def frame(name, data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


def wants(*calls, **more):
    """The reply that asks for `calls`, each a name and its arguments."""
    listed = [{"id": f"c{n}", "name": one[0], "arguments": one[1]} for n, one in enumerate(calls)]
    return CHAT | {"response": "", "tool_calls": listed, "finish_reason": "tool_calls"} | more


class Driven:
    """An object whose methods are run to their end, whether they are async or not."""

    def __init__(self, target, runner):
        self.target = target
        self._runner = runner

    def agent(self, *args, **settings):
        kind = AsyncRemoteAgent if isinstance(self.target, AsyncHawkClient) else RemoteAgent
        return Driven(kind(self.target, *args, **settings), self._runner)

    def __getattr__(self, name):
        value = getattr(self.target, name)
        if not callable(value):
            return value
        return lambda *args, **options: self.settle(value(*args, **options))

    def settle(self, value):
        if inspect.isawaitable(value):
            value = self._runner.run(_awaited(value))
        if inspect.isasyncgen(value):
            return self._iterate(value)
        is_reader = isinstance(value, StreamReader | AsyncStreamReader)
        return Driven(value, self._runner) if is_reader else value

    def _iterate(self, events):
        async def step():
            return await anext(events, None)

        try:
            while event := self._runner.run(step()):
                yield event
        finally:
            self.settle(events.aclose())


async def _awaited(value):
    return await value
