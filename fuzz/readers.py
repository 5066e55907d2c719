"""tercel's readers of a server's reply, fed from memory. Nothing here opens a socket."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx2

from tercel.backends import LlamaCppBackend, OllamaBackend, OpenAIBackend, Request
from tercel.backends._refusals import Hints
from tercel.backends._transport import Call, Deadline, Transport
from tercel.client import AsyncStreamReader, HawkAPIError, StreamReader
from tercel.errors import BackendError, TercelError
from tercel.models import GENERIC

_ADDRESS = "http://localhost"


def _ollama() -> OllamaBackend:
    """One that knows its server's release, since every request is answered with the same body."""
    backend = OllamaBackend("m", _ADDRESS, profile=GENERIC, num_ctx=4096)
    backend._release.set((0, 24, 0))
    return backend


BACKENDS = {
    "llamacpp": lambda: LlamaCppBackend(_ADDRESS, profile=GENERIC),
    "ollama": _ollama,
    "openai": lambda: OpenAIBackend("m", _ADDRESS, profile=GENERIC, mode="text", api_key=""),
}
REQUESTS = {
    "text": Request(prompt="Hi", max_tokens=8),
    "odds": Request(prompt="Hi", max_tokens=8, odds=3),
    "schema": Request(prompt="Hi", max_tokens=8, schema={"type": "object"}),
}


@dataclass
class Outcome:
    """What a reader gave before it ended or failed."""

    items: list[Any] = field(default_factory=list)
    error: TercelError | None = None
    response: Any = None


@dataclass
class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Serves as the client's stream of bytes, and as a backend's exchange."""

    pieces: list[bytes]
    content_type: str
    task: Future[None] = field(default_factory=Future)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.pieces)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self.pieces:
            yield piece


class _Played(Transport):
    """Answers every request with one body."""

    def __init__(self, real: Transport, body: _Body) -> None:
        hints = Hints(unreachable="", no_model="", overflow="")
        super().__init__(real.address, hints, api_key=None, timeout_seconds=1, max_reply_bytes=1)
        self._body = body
        body.task.set_result(None)

    def deadline(self, seconds: float | None = None) -> Deadline:
        return Deadline(self.timeout_seconds)

    @contextmanager
    def _exchange(self, call: Call) -> Iterator[Any]:
        yield self._body


def read_as_backend(name: str, request: str, content_type: str, pieces: list[bytes]) -> Outcome:
    backend, outcome = BACKENDS[name](), Outcome()
    backend._transport = _Played(backend._transport, _Body(pieces, content_type))
    try:
        for chunk in backend.stream(REQUESTS[request]):
            outcome.items.append(chunk)
    except BackendError as error:
        outcome.error = error
    return outcome


def read_as_client(status: int, content_type: str, pieces: list[bytes]) -> Outcome:
    reader = StreamReader(_response(status, content_type, pieces))
    with _noting(reader) as outcome:
        for event in reader:
            outcome.items.append(event)
    return outcome


def read_as_async_client(status: int, content_type: str, pieces: list[bytes]) -> Outcome:
    async def read() -> None:
        async for event in reader:
            outcome.items.append(event)

    reader = AsyncStreamReader(_response(status, content_type, pieces))
    with _noting(reader) as outcome:
        asyncio.run(read())
    return outcome


@contextmanager
def _noting(reader: StreamReader | AsyncStreamReader) -> Iterator[Outcome]:
    outcome = Outcome()
    try:
        yield outcome
    except HawkAPIError as error:
        outcome.error = error
    outcome.response = reader.response


def _response(status: int, content_type: str, pieces: list[bytes]) -> httpx2.Response:
    headers = {"Content-Type": content_type}
    return httpx2.Response(status, headers=headers, stream=_Body(pieces, content_type))
