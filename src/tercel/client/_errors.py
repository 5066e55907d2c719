"""What can go wrong between a client and its daemon. One `except HawkAPIError` catches it all."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import httpx2

from tercel import errors
from tercel.errors import TercelError
from tercel.wire import library_of, parse_retry_after, read_json
from tercel.wire.hawk import ChatResponse

_MAX_MESSAGE_CHARS = 4096


class HawkAPIError(TercelError):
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
