"""A streamed turn: its events, the reply that they add up to, and the readers of both."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Concatenate, ParamSpec, Self

import httpx2

from tercel._settings import require_type
from tercel.client._errors import HawkAPIError, StreamError
from tercel.client._flow import Flow, arun, awaiting, blocking, described_as, either, run
from tercel.client._replies import Reply, malformed, parse_json, read, receive
from tercel.client._tool_loop import ToolLoop
from tercel.errors import TercelConfigError
from tercel.messages import new_call_id
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, event_source, library_of, unsaid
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


class Stream:
    """Reads a turn. With a `loop`, that takes in the replies of all its rounds.

    Attributes:
        response: the whole reply, once it is done.
        on_done: told of each round's reply.
    """

    def __init__(
        self,
        reply: Reply,
        max_event_bytes: int = DEFAULT_MAX_REPLY_BYTES,
        loop: ToolLoop | None = None,
    ) -> None:
        self.session_id = reply.session_id
        self.response: ChatResponse | None = None
        self.on_done: Callable[[ChatResponse], None] = lambda _: None
        self._max_event_bytes = max_event_bytes
        self._loop = loop
        self._round = _Round(reply, max_event_bytes)
        self._texts: list[str] = []
        self._ready: deque[StreamEvent] = deque()
        self._failure: Exception | None = None

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def next_event(self) -> Flow[StreamEvent | None]:
        """The next event, or `None` after `done`. A stream that has failed fails again."""
        while not self._ready and self.response is None:
            if self._failure:
                raise self._failure
            try:
                yield from self._advance()
            except HawkAPIError as error:
                if isinstance(error, StreamError):
                    error.text = self.text
                self._failure = error
                raise
        return self._ready.popleft() if self._ready else None

    def finish(self) -> Flow[ChatResponse]:
        while (yield from self.next_event()) or self.response is None:
            pass
        return self.response

    def close(self) -> Flow[None]:
        self._failure = self._failure or TercelConfigError(
            "the stream was closed before its end.",
            hint="leaving a loop over its events closes it, and so does leaving its with block.",
        )
        return self._round.close()

    def _advance(self) -> Flow[None]:
        event = yield from self._round.next_event()
        if event.event != "done":
            self._emit(event)
            return
        yield from self._round.close()
        reply = self._round.outcome(event)
        self.session_id = reply.session_id = reply.session_id or self.session_id
        self.on_done(reply)
        said = "".join(self._round.texts)
        # Only tercel's daemon, which sends a status, streams part of what is to be read.
        rest = unsaid(said, reply.response) if reply.status or not said else ""
        if reply.status in _ANSWERS:  # A stored answer, say, comes whole.
            self._emit(StreamEvent("content", rest))
        else:
            event = replace(event, _rest=rest)
        if self._loop and (following := (yield from self._loop.answer(reply, stream=True))):
            self._round = _Round(following, self._max_event_bytes)
        else:
            self.response = reply
            self._emit(event)

    def _emit(self, event: StreamEvent) -> None:
        if event.text or event.event != "content":
            self._texts.append(event.text)
            self._ready.append(event)


@dataclass
class _PartialCall:
    name: str = ""
    fragments: list[str] = field(default_factory=list)


class _Round:
    """One HTTP reply."""

    def __init__(self, reply: Reply, max_event_bytes: int) -> None:
        self.texts: list[str] = []
        self._reply = reply
        self._max_event_bytes = max_event_bytes
        self._calls: dict[str, _PartialCall] = {}
        self._call_id = ""
        self._frames: Iterator[httpx2.ServerSentEvent] | None = None
        self._aframes: AsyncIterator[httpx2.ServerSentEvent] | None = None
        self._achunks: AsyncGenerator[bytes, None] | None = None

    def next_event(self) -> Flow[StreamEvent]:
        library = library_of(self._reply.response)
        try:
            frame = yield from self._receive_frame()
        except httpx2.SSEError as error:
            hint = "raise the client's max_reply_bytes."
            message = "an event of the stream is too large."
            raise StreamError(message, code="E_LIMIT", hint=hint) from error
        except library.TimeoutException as error:
            hint = "raise the client's timeout."
            message = "the stream was silent for too long."
            raise StreamError(message, code="E_DAEMON_TIMEOUT", hint=hint) from error
        except library.RequestError as error:
            message = f"the stream broke off ({type(error).__name__})."
            raise StreamError(message, hint=_LOG_HINT) from error
        except library.StreamError as error:
            raise TercelConfigError(
                "the response was closed, or read by something else.",
                hint="read it inside its with block, and only through the reader.",
            ) from error
        if frame is None:
            raise StreamError("the stream ended before its reply did.", hint=_LOG_HINT)
        name = _USUAL_NAMES.get(frame.event, frame.event)
        if name == "error":
            raise _reported(frame.data.strip())
        if name == "content" and frame.data:
            self.texts.append(frame.data)
        elif name in ("tool_call", "tool_call_delta"):
            self._add_to_call(parse_json(frame.data))
        elif name in _CALL_TYPES:
            return StreamEvent(
                name, frame.data, call=read(_CALL_TYPES[name], parse_json(frame.data))
            )
        return StreamEvent(name, frame.data)

    def outcome(self, done: StreamEvent) -> ChatResponse:
        """The reply in `done`, with what an older daemon leaves out taken from the events."""
        is_object = done.data.lstrip().startswith("{")
        reply = read(ChatResponse, parse_json(done.data) if is_object else {})
        reply.response = reply.response or "".join(self.texts)
        reply.tool_calls = reply.tool_calls or [
            read(ToolCall, {"id": id_, "name": call.name, "arguments": "".join(call.fragments)})
            for id_, call in self._calls.items()
        ]
        return reply

    def close(self) -> Flow[None]:
        if not self._reply.response.is_closed:
            yield from either(self._reply.response.close, self._aclose)

    def _add_to_call(self, part: Any) -> None:
        if not isinstance(part, dict):
            raise malformed("has a tool call that is not a JSON object")
        name, arguments = part.get("name"), part.get("arguments")
        # With no id, a name starts a call, and anything else continues the last one.
        self._call_id = str(part.get("id") or (not name and self._call_id) or new_call_id())
        call = self._calls.setdefault(self._call_id, _PartialCall())
        call.name = name or call.name
        if arguments:
            call.fragments.append(
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )

    def _receive_frame(self) -> Flow[httpx2.ServerSentEvent | None]:
        is_unread = self._frames is None and self._aframes is None
        if is_unread and self._reply.body is None:  # A caller's own response may be of any kind.
            response = self._reply.response
            self._reply = yield from receive(response, self._max_event_bytes, stream=True)
        if self._reply.body is not None:  # Asked for a stream, the daemon answered with JSON.
            return httpx2.ServerSentEvent("done", json.dumps(self._reply.chat().model_dump()))
        return (yield from either(self._next_frame, self._anext_frame))

    def _next_frame(self) -> httpx2.ServerSentEvent | None:
        if self._frames is None:
            chunks = self._reply.response.iter_bytes()
            self._frames = iter(event_source(chunks, self._max_event_bytes))
        return next(self._frames, None)

    async def _anext_frame(self) -> httpx2.ServerSentEvent | None:
        if self._aframes is None:
            self._achunks = self._reply.response.aiter_bytes()
            self._aframes = aiter(event_source(self._achunks, self._max_event_bytes))
        return await anext(self._aframes, None)

    async def _aclose(self) -> None:
        # Left to the collector, the generator would be closed later, perhaps with no loop.
        if self._achunks is not None and not getattr(self._achunks, "ag_running", False):
            await self._achunks.aclose()
        await self._reply.response.aclose()


def _reported(text: str) -> StreamError:
    """The data of an `error` event is plain text, in which tercel's daemon puts a code."""
    if coded := _CODED.fullmatch(text):
        return StreamError(coded[2], code=coded[1], hint=coded[3])
    return StreamError(text or "the daemon reported an error.")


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
