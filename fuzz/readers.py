"""tercel's readers of a server's reply, fed from memory. Nothing here opens a socket."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx2

from tercel.backends import LlamaCppBackend, OllamaBackend, OpenAIBackend, Request
from tercel.backends._transport import Transport
from tercel.client import AsyncStreamReader, HawkAPIError, StreamReader
from tercel.errors import BackendError, TercelError
from tercel.models import GENERIC

_ADDRESS = "http://localhost"


def _ollama() -> OllamaBackend:
    """One that knows its server's release, since every request is answered with the same body."""
    backend = OllamaBackend("m", _ADDRESS, profile=GENERIC, num_ctx=4096)
    backend._facts["_version"] = "0.24.0"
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
    pieces: list[bytes]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.pieces)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self.pieces:
            yield piece


class _Played(Transport):
    """Answers every request with one response."""

    response: httpx2.Response

    def _client(self) -> Any:
        return None

    async def _run(self, *_: object) -> None:
        pass

    def _receive(self, exchange: Any) -> Iterator[bytes]:
        exchange.response = self.response
        return iter(self.response.stream)


def read_as_backend(name: str, request: str, content_type: str, pieces: list[bytes]) -> Outcome:
    backend, outcome = BACKENDS[name](), Outcome()
    real = backend._transport
    backend._transport = played = _Played(real.address, real.hints, None, 1, 1)
    played.response = _response(200, content_type, pieces)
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
    return httpx2.Response(status, headers=headers, stream=_Body(pieces))
