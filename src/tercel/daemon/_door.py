"""What every request passes, whichever router serves it: access, the body's checks, and metrics."""

from __future__ import annotations

import json
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ApiError, as_api_error
from tercel.daemon._openai_errors import error_response
from tercel.messages import well_formed
from tercel.routing._checking import is_deeper

_WITH_BODY = ("POST", "PUT", "PATCH")
_MAX_JSON_DEPTH = 150  # Past any schema within the limits, and well short of Python's stack.


class Door:
    """Routes behind it get JSON with no NaN and no lone surrogate, whatever its content type."""

    def __init__(self, app: ASGIApp, daemon: Daemon) -> None:
        self._app = app
        self._daemon = daemon

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), None

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._daemon.access.check(scope, headers)
            if scope["method"] in _WITH_BODY:
                limit = self._daemon.limits.max_request_bytes
                receive = _replaying(_clean(await _read(receive, headers, limit)), receive)
                MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._app(scope, receive, noting_status)
        except Exception as error:
            refusal = as_api_error(error)
            if status is None:
                await error_response(refusal, scope)(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._daemon.metrics.request(route, status, time.perf_counter() - started)


async def _read(receive: Receive, headers: Headers, limit: int) -> bytes:
    declared, body, has_more = headers.get("content-length", ""), bytearray(), True
    size = int(declared) if declared.isdecimal() else 0
    while has_more and max(size, len(body)) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            raise ApiError(400, "invalid_json", "the body ended early.")
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
    if has_more or len(body) > limit:
        raise ApiError(413, "E_LIMIT", f"the body is over the limit of {limit} bytes.")
    return bytes(body)


def _clean(body: bytes) -> bytes:
    try:
        value = json.loads(body if body.strip() else b"{}")
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        if is_deeper(value, _MAX_JSON_DEPTH):
            raise RecursionError
        return well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False)).encode()
    except RecursionError:
        raise ApiError(413, "E_LIMIT", "the body is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"the body is not valid JSON: {error}.") from None


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
