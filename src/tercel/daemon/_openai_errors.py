"""Errors in OpenAI's shape, for the paths that its clients use."""

from __future__ import annotations

from starlette.responses import Response
from starlette.types import Scope

from tercel.daemon._http import ApiError, Data, JsonReply

_PATHS = ("/v1/chat/completions/", "/v1/models/")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {"E_CONTEXT_OVERFLOW": "context_length_exceeded"}  # Frameworks trim on this very code.


def error_response(error: ApiError, scope: Scope) -> Response:
    """`error` as a client of the request's path expects it, even if no route was reached."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if not f"{path}/".startswith(_PATHS):
        return error.response()
    # Clients repeat any 5xx, and a greedy model would only make the same mistake again.
    is_final = error.status == 502 and not error.info.code.startswith("E_BACKEND")
    headers = error.headers | ({"X-Should-Retry": "false"} if is_final else {})
    return JsonReply(error_body(error), error.status, headers)


def error_body(error: ApiError) -> Data:
    info, usual = error.info, "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": f"{info.message} Hint: {info.hint}" if info.hint else info.message,
            "type": _TYPES.get(error.status, usual),
            "param": None,
            "code": _CODES.get(info.code, info.code),
        }
    }
