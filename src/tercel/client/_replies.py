"""From an HTTP response to a value or an error. One `except HawkAPIError` catches them all."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import httpx2
from pydantic import ValidationError

from tercel import errors
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, library_of, parse_retry_after, read_json
from tercel.wire.hawk import SESSION_HEADER, ChatResponse, PaginatedResponse, WireModel

M = TypeVar("M", bound=WireModel)

_MAX_MESSAGE_CHARS = 4096


class HawkAPIError(errors.TercelError):
    """A request failed.

    Attributes:
        status_code: the HTTP status, or `None` for a failure that has none.
        code: the daemon's own, such as `session_not_found`, or else one that starts with `E_`.
        retry_after: the seconds that the daemon asked the client to wait.
        safe_to_repeat: `False` if making the same call again might run a tool a second time.
    """

    code = "E_DAEMON_HTTP"
    status_code: int | None = None
    safe_to_repeat = True

    def __init__(
        self,
        message: str,
        status_code: int | None = None,
        *,
        code: str | None = None,
        details: str | None = None,
        retry_after: float | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(message, code=code, hint=hint)
        self.status_code = status_code or self.status_code
        self.details = details
        self.retry_after = retry_after

    def __str__(self) -> str:
        status = f" (HTTP {self.status_code})" if self.status_code else ""
        notes = {"details": self.details, "hint": self.hint}
        lines = (f"{name}: {text}" for name, text in notes.items() if text)
        return "\n".join([f"error[{self.code}]: {self.message}{status}", *lines])


class BadRequestError(HawkAPIError):
    status_code = 400


class AuthenticationError(HawkAPIError):
    status_code = 401


class ForbiddenError(HawkAPIError):
    status_code = 403


class NotFoundError(HawkAPIError, errors.NotFoundError):
    """Also a `tercel.NotFoundError`, so that one `except` serves a memory here and a daemon's."""

    status_code = 404


class RateLimitError(HawkAPIError):
    status_code = 429


class InternalServerError(HawkAPIError):
    status_code = 500


class ServiceUnavailableError(HawkAPIError):
    status_code = 503


class HawkConnectionError(HawkAPIError, ConnectionError):
    """No whole reply came. `code` says how far the request got."""

    code = "E_DAEMON_UNREACHABLE"


class StreamError(HawkAPIError):
    """A stream carried an `error` event, or stopped before `done`. `text` is what had come."""

    code = "E_DAEMON_STREAM"
    safe_to_repeat = False
    text = ""


class ToolLoopError(HawkAPIError):
    """The model still wanted tools in the last round. The calls of `response` were not run."""

    code = "E_LIMIT"
    safe_to_repeat = False
    response: ChatResponse


_BY_STATUS = {kind.status_code: kind for kind in HawkAPIError.__subclasses__()}


def malformed(
    what: str,
    code: str = "E_DAEMON_PROTOCOL",
    hint: str = "check that the address belongs to a daemon, and read its log.",
) -> HawkAPIError:
    """The error for a reply that cannot be used. `what` must not quote it: it may be private."""
    error = HawkAPIError(f"the daemon's reply {what}.", code=code, hint=hint)
    error.safe_to_repeat = False
    return error


def parse_error(response: httpx2.Response) -> HawkAPIError:
    """Return the error that a reply stands for. A body that is not JSON becomes its message."""
    body = b""
    with suppress(library_of(response).ResponseNotRead):
        body = response.content
    text = body.decode("utf-8-sig", "replace").strip()
    fields: dict[str, Any] = {}
    with suppress(ValueError):
        if isinstance(value := read_json(text), dict):
            # A gateway in front of the daemon may nest its error, as OpenAI does.
            fields = value["error"] if isinstance(value.get("error"), dict) else value
    status = response.status_code
    message = _field(fields, "error", "message", "detail") or text[:_MAX_MESSAGE_CHARS]
    return _BY_STATUS.get(status, HawkAPIError)(
        message or httpx2.codes.get_reason_phrase(status) or "the request failed",
        status,
        code=_field(fields, "code"),
        details=_field(fields, "details"),
        retry_after=parse_retry_after(response.headers.get("Retry-After")),
    )


def _field(fields: dict[str, Any], *names: str) -> str | None:
    for name in names:
        if value := fields.get(name):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return text[:_MAX_MESSAGE_CHARS]
    return None


class Reply:
    """A response of a blocking client or an async one. Its body is read in pieces, to bound it."""

    def __init__(
        self, response: httpx2.Response, is_async: bool, max_bytes: int = DEFAULT_MAX_REPLY_BYTES
    ) -> None:
        self.response, self.is_async, self.max_bytes = response, is_async, max_bytes
        headers = response.headers
        self.session_id = headers.get(SESSION_HEADER) or headers.get("X-Rho-Session-ID") or ""
        self.chunks = response.aiter_bytes() if is_async else _as_async(response.iter_bytes())
        self.is_read = False

    async def receive(self, *, stream: bool, accepted: int | None = None) -> None:
        """Read the body, or raise the error that it stands for. A broken one raises its library's.

        Args:
            stream: leave it unread if it holds events.
            accepted: an error status whose JSON is an answer.
        """
        response = self.response
        is_json = response.headers.get("Content-Type", "").lower().startswith("application/json")
        is_answer = response.is_success or (response.status_code == accepted and is_json)
        if self.is_read or (is_answer and stream and not is_json):
            return
        body = bytearray()
        try:
            async for chunk in self.chunks:
                body += chunk
                if len(body) > self.max_bytes:
                    break
        except library_of(response).RequestError:
            if is_answer:  # Otherwise the status says enough.
                raise
        finally:
            await self.close()
        headers, self.is_read = httpx2.Headers(response.headers.raw), True
        headers.pop("Content-Encoding", None)
        self.response = httpx2.Response(response.status_code, headers=headers, content=bytes(body))
        if not is_answer:
            raise parse_error(self.response)
        if len(body) > self.max_bytes:
            hint = "ask for less, or raise the client's max_reply_bytes."
            raise malformed(f"is larger than {self.max_bytes} bytes", "E_LIMIT", hint)

    async def close(self) -> None:
        # Left to the collector, the generator would be closed later, perhaps with no loop.
        if not getattr(self.chunks, "ag_running", False):
            await self.chunks.aclose()
        if not self.response.is_closed:
            await self.response.aclose() if self.is_async else self.response.close()

    def json(self) -> Any:
        data = parse_json(self.response.content)
        if isinstance(data, dict) and data.get("error") and "response" not in data:
            error = parse_error(self.response)
            error.safe_to_repeat = not self.response.is_success
            raise error
        return data

    def chat(self) -> ChatResponse:
        reply = read(ChatResponse, self.json())
        if not reply.model_fields_set & {"response", "tool_calls", "session_id"}:
            raise malformed('has no "response"')
        reply.session_id = reply.session_id or self.session_id
        return reply


async def _as_async(chunks: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    for chunk in chunks:
        yield chunk


def parse_json(text: str | bytes) -> Any:
    try:
        return read_json(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except ValueError:
        raise malformed("is not JSON") from None


def read(kind: type[M], data: Any) -> M:
    """A reply of the daemon's."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise malformed(f'has no valid "{place}"' if place else "is not a JSON object") from None


def read_page(kind: type[M], data: Any) -> PaginatedResponse[M]:
    """Read the envelope, or a bare array as its only page. Go writes an empty array as null."""
    if data is None or isinstance(data, list):
        data = {"data": data, "total": len(data or ())}
    elif isinstance(data, dict) and "data" not in data:
        raise malformed("is not a list")
    return read(PaginatedResponse[kind], data)  # type: ignore[valid-type]
