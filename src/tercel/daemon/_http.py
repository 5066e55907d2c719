"""Replies and errors on the wire. A route raises, and `as_api_error` picks the status."""

from __future__ import annotations

import asyncio
import json
import logging
import traceback
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from itertools import takewhile
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.messages import well_formed
from tercel.wire.hawk import ErrorResponse, WireModel

Data = dict[str, Any]

# FastAPI makes pydantic warn about a body whose type, like the wire's, is built on first use.
_bodies = WireModel.__subclasses__()
for _body in _bodies:
    _body.model_config["defer_build"] = False
    _bodies += _body.__subclasses__()

ERRORS: dict[int | str, Data] = {
    "4XX": {"model": ErrorResponse, "description": "The request is refused."},
    "5XX": {"model": ErrorResponse, "description": "The model or the database failed."},
}
RETRY_SOON = {"Retry-After": "1"}

_MAX_TEXT_BYTES = 900  # Go's client reads 4,096 bytes of an error, escapes included.
_HINTS = {"tools": "offer fewer.", "results": "send one for each of the last reply's calls."}
_STATUSES = {
    "E_CONTEXT_OVERFLOW": 400,
    "E_NOT_FOUND": 404,
    "E_CYCLE": 409,
    "E_LIMIT": 413,
    "E_BACKEND_UNREACHABLE": 503,
    "E_MODEL_LOAD": 503,
    "E_STORAGE": 503,
    "E_BACKEND_TIMEOUT": 504,
}

log = logging.getLogger("tercel.daemon")

_OPENAI_PATHS = ("/v1/chat/completions/", "/v1/models/", "/v1/responses/")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Frameworks trim on this very code.
_CODES = {"E_CONTEXT_OVERFLOW": "context_length_exceeded"}


class ApiError(Exception):
    """A request that ends in an error reply.

    `hint` goes out as `details`. `param` is the field at fault, for OpenAI's shape of an error.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        hint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(code)
        self.status = status
        self.info = ErrorInfo(code, _brief(message), hint and _brief(hint))
        self.headers = dict(headers or {})
        self.param = _brief(param) if param else None

    @classmethod
    def of(cls, info: ErrorInfo, otherwise: int = 502, *, param: str | None = None) -> ApiError:
        status = _STATUSES.get(info.code, otherwise)
        return cls(status, info.code, info.message, info.hint, param=param)

    def response(self, scope: Scope) -> Response:
        """As a client of the request's path expects it, even if no route was reached."""
        info = self.info
        if not f"{path_of(scope)}/".startswith(_OPENAI_PATHS):
            details = {"details": info.hint} if info.hint else {}
            body = {"error": info.message, "code": info.code, **details}
            return JsonReply(body, self.status, self.headers)
        # Clients repeat any 5xx, and a greedy model would only make the same mistake again.
        is_final = self.status == 502 and not info.code.startswith("E_BACKEND")
        headers = self.headers | ({"X-Should-Retry": "false"} if is_final else {})
        return JsonReply({"error": self.for_openai()}, self.status, headers)

    def for_openai(self) -> Data:
        info, usual = self.info, "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "message": f"{info.message} Hint: {info.hint}" if info.hint else info.message,
            "type": _OPENAI_TYPES.get(self.status, usual),
            "param": self.param,
            "code": _CODES.get(info.code, info.code),
        }


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def invalid_chat(message: str, hint: str | None = None, *, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_chat_request", message, hint, param=param)


def check_count(name: str, items: Sized, kind: str, most: int) -> None:
    """Raise `E_LIMIT` for the field `name`, before any time is spent on its `items`."""
    if len(items) > most:
        message = f'"{name}" has {len(items)} {kind}, and the limit is {most}.'
        raise ApiError(413, "E_LIMIT", message, _HINTS.get(kind, "leave out the oldest turns."))


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case asyncio.CancelledError():
            return ApiError(409, "cancelled", "the turn was cancelled.")
        case TercelError():
            if error.code == "E_STORAGE":
                log.warning("%s", error)
            return ApiError.of(error.info, 400 if isinstance(error, TercelConfigError) else 502)
        case RequestValidationError():
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"][1:] or fault["loc"]))
            message = f'"{field}" is not valid: {fault["msg"]}.'
            return ApiError(400, "invalid_request", message, param=_as_param(fault["loc"][1:]))
        case HTTPException(status_code=status):
            code = {404: "not_found", 405: "method_not_allowed"}.get(status, "invalid_request")
            return ApiError(status, code, str(error.detail), headers=error.headers)
    # The exception's own message is left out, since it may quote a prompt.
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed with %s:\n%s", kind, frames.rstrip())
    return ApiError(500, "internal_error", f"the daemon failed with {kind}.", "see its log.")


def _as_param(location: Sequence[str | int]) -> str:
    """As OpenAI names a field: `tools[0].name`. pydantic also names a union's member."""
    own = takewhile(lambda part: part != "str" and "[" not in str(part), location)
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in own)[1:]


def to_json(value: object) -> str:
    """Not by pydantic, which refuses a lone surrogate: a tool may return one."""
    return well_formed(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain))


def _plain(value: WireModel | datetime) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return value.model_dump()


def path_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _brief(text: str) -> str:
    data = well_formed(text).encode()
    return data[:_MAX_TEXT_BYTES].decode(errors="ignore") + "…" * (len(data) > _MAX_TEXT_BYTES)
