"""Readers for a reply that is still being written."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, ClassVar, Concatenate, ParamSpec, Self

import httpx2

from tercel._settings import require_type
from tercel.client._flow import Flow, arun, awaiting, blocking, described_as, run
from tercel.client._replies import Reply
from tercel.client._stream import Stream, StreamEvent
from tercel.errors import TercelConfigError
from tercel.wire._hawk import ChatResponse, ToolCall
from tercel.wire._http import library_of

__all__ = ["AsyncStreamReader", "StreamEvent", "StreamReader"]

P = ParamSpec("P")


class _Reader:
    _is_async: ClassVar[bool]

    def __init__(self, response: httpx2.Response | Stream) -> None:
        """`response` may be plain httpx's too. If it is a refusal, reading raises that error."""
        self._stream = response if isinstance(response, Stream) else self._adopt(response)

    def _adopt(self, response: httpx2.Response) -> Stream:
        library = library_of(response)
        require_type("response", response, library.Response, "a response of httpx2 or httpx")
        wanted = library.AsyncByteStream if self._is_async else library.SyncByteStream
        if not (response.is_closed or isinstance(response.stream, wanted)):
            raise TercelConfigError(
                f"{type(self).__name__} cannot read this response.",
                hint="StreamReader reads a Client's, and AsyncStreamReader an AsyncClient's.",
            )
        return Stream(Reply(response, None))

    @property
    def session_id(self) -> str | None:
        """Known from the start, so that the turn can be cancelled, unless the daemon is old."""
        return self._stream.session_id or None

    @property
    def response(self) -> ChatResponse | None:
        """The whole reply, as `chat` would give it; `None` until the stream is done."""
        return self._stream.response


def collect(self: _Reader) -> Flow[ChatResponse]:
    """Read to the end, and return the whole reply."""
    try:
        return (yield from self._stream.finish())
    finally:
        yield from self._stream.close()


def collect_text(self: _Reader) -> Flow[str]:
    """Read to the end, and return what a person should read: the `text` of all the events."""
    yield from collect(self)
    return self._stream.text


def collect_tool_calls(self: _Reader) -> Flow[list[ToolCall]]:
    """Read to the end, and return the calls for the client to run."""
    return (yield from collect(self)).tool_calls


def close(self: _Reader) -> Flow[None]:
    """Drop the connection, which stops the daemon's work on a reply that is not done."""
    return self._stream.close()


class StreamReader(_Reader):
    """One streamed reply. Reading raises `StreamError` if that fails or stops short."""

    _is_async = False

    collect = blocking(collect)
    collect_text = blocking(collect_text)
    collect_tool_calls = blocking(collect_tool_calls)
    close = blocking(close)

    def events(self) -> Generator[StreamEvent, None, None]:
        """Yield each event as it comes, `done` last. Leaving the loop closes the stream."""
        try:
            while event := run(self._stream.next_event()):
                yield event
        finally:
            self.close()

    __iter__ = events

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStreamReader(_Reader):
    """`StreamReader` for asyncio."""

    _is_async = True

    collect = awaiting(collect)
    collect_text = awaiting(collect_text)
    collect_tool_calls = awaiting(collect_tool_calls)
    close = aclose = awaiting(close)

    async def events(self) -> AsyncGenerator[StreamEvent, None]:
        """Yield each event as it comes, `done` last. Leaving the loop closes the stream."""
        try:
            while event := await arun(self._stream.next_event()):
                yield event
        finally:
            await self.close()

    __aiter__ = events

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class OpeningStream:
    """A stream that opens when it is awaited, or entered with `async with`."""

    def __init__(self, flow: Flow[Stream]) -> None:
        self._flow = flow
        self._reader: AsyncStreamReader | None = None

    def __await__(self) -> Generator[Any, None, AsyncStreamReader]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncStreamReader:
        self._reader = self._reader or AsyncStreamReader(await arun(self._flow))
        return self._reader

    async def __aexit__(self, *_: object) -> None:
        await (await self).close()


def blocking_stream(
    flow: Callable[Concatenate[Any, P], Flow[Stream]],
) -> Callable[Concatenate[Any, P], StreamReader]:
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> StreamReader:
        return StreamReader(run(flow(self, *args, **kwargs)))

    return described_as(flow, method, "StreamReader")


def awaiting_stream(
    flow: Callable[Concatenate[Any, P], Flow[Stream]],
) -> Callable[Concatenate[Any, P], OpeningStream]:
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> OpeningStream:
        return OpeningStream(flow(self, *args, **kwargs))

    return described_as(flow, method, "Awaitable[AsyncStreamReader]")
