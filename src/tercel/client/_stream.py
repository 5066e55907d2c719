"""A streamed turn: its events, the reply that they add up to, and the readers of both."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Concatenate, Self, cast

import httpx2

from tercel._settings import require_type
from tercel.client._connection import P, blocking, run
from tercel.client._replies import HawkAPIError, Reply, StreamError, malformed, parse_json, read
from tercel.client._requests import ToolLoop
from tercel.errors import TercelConfigError
from tercel.messages import new_call_id
from tercel.wire import event_source, library_of, unsaid
from tercel.wire.hawk import CallRecord, ChatResponse, ToolCall

_USUAL_NAMES = {"message": "content", "delta": "content", "complete": "done"}
_CALL_TYPES = {"call_started": ToolCall, "call_finished": CallRecord}
_ANSWERS = (None, "final", "clarify")
_CODED = re.compile(r"error\[(\w+)\]: (.*?)(?:\nhint: (.*))?", re.DOTALL)
_LOG_HINT = "read the daemon's log. Tools may have run."


@dataclass(frozen=True)
class StreamEvent:
    """One event of a stream.

    Attributes:
        event: `content` for text, whichever name the daemon gave it; `call_started`,
            `call_finished`, `tool_call`, `tool_call_delta`, `done`, or a name of the daemon's own.
        data: the text of a `content` event, and JSON for the others.
        call: the `ToolCall` of `call_started`, or the `CallRecord` of `call_finished`.
    """

    event: str
    data: str = ""
    _: KW_ONLY
    call: ToolCall | None = None
    _rest: str = field(default="", repr=False, compare=False)

    @property
    def text(self) -> str:
        """What the event adds for a person to read.

        For `done`, that is a `response` that was no answer: results, or a request for approval.
        """
        return self.data if self.event == "content" else self._rest


async def _events_of(reply: Reply) -> AsyncIterator[StreamEvent]:
    """The events of one HTTP reply. Past the last, it raises: a reader stops at `done`."""
    library = library_of(reply.response)
    try:
        await reply.receive(stream=True)  # A caller's own response may be of any kind.
        if reply.is_read:  # Asked for a stream, the daemon answered with JSON.
            yield StreamEvent("done", json.dumps(reply.chat().model_dump()))
        async for frame in event_source(reply.chunks, reply.max_bytes):
            name = _USUAL_NAMES.get(frame.event, frame.event)
            if name == "error":  # Its data is plain text, in which tercel's daemon puts a code.
                if coded := _CODED.fullmatch(frame.data.strip()):
                    raise StreamError(coded[2], code=coded[1], hint=coded[3])
                raise StreamError(frame.data.strip() or "the daemon reported an error.")
            call = read(_CALL_TYPES[name], parse_json(frame.data)) if name in _CALL_TYPES else None
            yield StreamEvent(name, frame.data, call=call)
    except httpx2.SSEError as error:
        hint = "raise the client's max_reply_bytes."
        raise StreamError("an event is too large.", code="E_LIMIT", hint=hint) from error
    except library.TimeoutException as error:
        message, hint = "the stream was silent for too long.", "raise the client's timeout."
        raise StreamError(message, code="E_DAEMON_TIMEOUT", hint=hint) from error
    except library.RequestError as error:
        message = f"the stream broke off ({type(error).__name__})."
        raise StreamError(message, hint=_LOG_HINT) from error
    except library.StreamError as error:
        raise TercelConfigError(
            "the response was closed, or read by something else.",
            hint="read it inside its with block, and only through the reader.",
        ) from error
    raise StreamError("the stream ended before its reply did.", hint=_LOG_HINT)


def _joined_calls(events: list[StreamEvent]) -> list[ToolCall]:
    """The calls that an older daemon sends in parts, and leaves out of `done`."""
    calls: dict[str, dict[str, str]] = {}
    key = ""
    for part in [parse_json(e.data) for e in events if e.event in ("tool_call", "tool_call_delta")]:
        if not isinstance(part, dict):
            raise malformed("has a tool call that is not a JSON object")
        name, arguments = part.get("name"), part.get("arguments") or ""
        # With no id, a name starts a call, and anything else continues the last one.
        key = str(part.get("id") or (not name and key) or new_call_id())
        call = calls.setdefault(key, {"id": key, "name": "", "arguments": ""})
        call["name"] = name or call["name"]
        call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [read(ToolCall, call) for call in calls.values()]


class Reader:
    """One streamed turn. Reading raises `StreamError` if that fails or stops short.

    Attributes:
        session_id: known from the start, for `cancel`, unless the daemon is old.
        response: the whole reply, as `chat` would give it; `None` until the stream is done.
    """

    _is_async: ClassVar[bool]

    def __init__(self, response: httpx2.Response | Reply, _loop: ToolLoop | None = None) -> None:
        """`response` may be plain httpx's too. If it is a refusal, reading raises that error."""
        self._reply = response if isinstance(response, Reply) else self._adopt(response)
        self.session_id = self._reply.session_id or None
        self.response: ChatResponse | None = None
        self._source = self._read_rounds(_loop)
        self._texts: list[str] = []
        self._failure: Exception | None = None

    def _adopt(self, response: httpx2.Response) -> Reply:
        library = library_of(response)
        require_type("response", response, library.Response, "a response of httpx2 or httpx")
        wanted = library.AsyncByteStream if self._is_async else library.SyncByteStream
        if not (response.is_closed or isinstance(response.stream, wanted)):
            raise TercelConfigError(
                f"{type(self).__name__} cannot read this response.",
                hint="StreamReader reads a Client's, and AsyncStreamReader an AsyncClient's.",
            )
        return Reply(response, self._is_async)

    async def _read_rounds(self, loop: ToolLoop | None) -> AsyncIterator[StreamEvent]:
        while self.response is None:
            seen = []
            async for event in _events_of(self._reply):
                if event.event == "done":
                    break
                seen.append(event)
                yield event
            await self._reply.close()
            said = "".join(one.text for one in seen)
            is_object = event.data.lstrip().startswith("{")
            reply = read(ChatResponse, parse_json(event.data) if is_object else {})
            reply.response = reply.response or said
            reply.tool_calls = reply.tool_calls or _joined_calls(seen)
            self.session_id = reply.session_id or self.session_id
            reply.session_id = self.session_id or ""
            # Only tercel's daemon, which sends a status, streams part of what is to be read.
            rest = unsaid(said, reply.response) if reply.status or not said else ""
            if loop:
                loop.on_reply(reply)
            if reply.status in _ANSWERS:  # A stored answer, say, comes whole.
                yield StreamEvent("content", rest)
                rest = ""
            if loop and (following := await loop.answer(reply, stream=True)):
                self._reply = following
            else:
                self.response = reply
        yield replace(event, _rest=rest)

    async def _events(self) -> AsyncGenerator[StreamEvent, None]:
        """Go on reading. A stream that has failed fails again."""
        try:
            while self.response is None:
                if self._failure:
                    raise self._failure
                event = await anext(self._source)
                if event.text or event.event != "content":
                    self._texts.append(event.text)
                    yield event
        except HawkAPIError as error:
            if isinstance(error, StreamError):
                error.text = "".join(self._texts)
            self._failure = error
            raise
        finally:
            await self._close()

    async def _close(self) -> None:
        self._failure = self._failure or TercelConfigError(
            "the stream was closed before its end.",
            hint="leaving a loop over its events closes it, and so does leaving its with block.",
        )
        await self._reply.close()


class AsyncStreamReader(Reader):
    """A `Reader` for asyncio."""

    _is_async = True

    def events(self) -> AsyncGenerator[StreamEvent, None]:
        """Yield each event as it comes, `done` last. Leaving the loop closes the stream."""
        return self._events()

    async def collect(self) -> ChatResponse:
        """Read to the end, and return the whole reply."""
        async for _ in self._events():
            pass
        return cast(ChatResponse, self.response)

    async def collect_text(self) -> str:
        """Read to the end, and return what a person should read: the `text` of all the events."""
        await AsyncStreamReader.collect(self)
        return "".join(self._texts)

    async def collect_tool_calls(self) -> list[ToolCall]:
        """Read to the end, and return the calls for the client to run."""
        return (await AsyncStreamReader.collect(self)).tool_calls

    async def close(self) -> None:
        """Drop the connection, which stops the daemon's work on a reply that is not done."""
        await self._close()

    __aiter__, aclose = events, close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class StreamReader(Reader):
    """A `Reader` that blocks."""

    _is_async = False

    def events(self) -> Generator[StreamEvent, None, None]:
        """Yield each event as it comes, `done` last. Leaving the loop closes the stream."""
        events = self._events()
        try:
            while event := run(anext(events, None)):
                yield event
        finally:
            run(events.aclose())

    __iter__ = events
    collect = blocking(AsyncStreamReader.collect)
    collect_text = blocking(AsyncStreamReader.collect_text)
    collect_tool_calls = blocking(AsyncStreamReader.collect_tool_calls)
    close = blocking(AsyncStreamReader.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OpeningStream:
    """A stream that opens when it is awaited, or entered with `async with`."""

    def __init__(self, send: Callable[[], Awaitable[Reply]], loop: ToolLoop | None = None) -> None:
        self._send, self._loop = send, loop
        self._reader: Any = None

    def __await__(self) -> Generator[Any, None, AsyncStreamReader]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncStreamReader:
        if self._reader is None:
            reply = await self._send()
            kind = AsyncStreamReader if reply.is_async else StreamReader
            self._reader = kind(reply, self._loop)
        return cast(AsyncStreamReader, self._reader)

    async def __aexit__(self, *_: object) -> None:
        await self._reader.close()


def blocking_stream(
    twin: Callable[Concatenate[Any, P], OpeningStream],
) -> Callable[Concatenate[Any, P], StreamReader]:
    return blocking(cast(Any, twin))
