"""What every request passes, whichever route serves it: access, the body's checks, and metrics.

A web page can send requests to loopback. Its browser names it in `Origin`, unless it has pointed
its own name at this machine (DNS rebinding); then that name is in `Host`. Such a page still lacks
the key, so a request that has it may name any `Host`.
"""

from __future__ import annotations

import hmac
import json
import re
import secrets
import time
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercel._settings import require_names, require_type
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ApiError, as_api_error, path_of
from tercel.daemon._web import WEB_FILES
from tercel.errors import TercelConfigError
from tercel.messages import well_formed
from tercel.routing import is_deeper
from tercel.wire import as_ip, is_loopback

_WITH_BODY = ("POST", "PUT", "PATCH")
_MAX_JSON_DEPTH = 150  # Past any schema within the limits, and well short of Python's stack.

OPEN_PATHS = frozenset({"/v1/health", "/v1/ready", "/openapi.json", *WEB_FILES})
"""All other paths need the key."""


class Middleware:
    """Routes behind it get JSON with no NaN and no lone surrogate, whatever its content type."""

    def __init__(self, app: ASGIApp, daemon: Daemon, access: Access) -> None:
        self._app, self._daemon, self._access = app, daemon, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, unread = time.perf_counter(), None, list[Message]()

        async def replaying() -> Message:
            return unread.pop() if unread else await receive()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._access.check(scope, headers)
            if scope["method"] in _WITH_BODY:
                limit = self._daemon.limits.max_request_bytes
                body = _clean_json(await _read_body(receive, headers, limit))
                unread.append({"type": "http.request", "body": body})
                MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._app(scope, replaying, noting_status)
        except Exception as error:
            refusal = as_api_error(error)
            if status is None:
                await refusal.response(scope)(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._daemon.metrics.request(route, status, time.perf_counter() - started)


async def _read_body(receive: Receive, headers: Headers, limit: int) -> bytes:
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


def _clean_json(body: bytes) -> bytes:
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


class Access:
    def __init__(self, api_key: str | None, *, keyless: bool, hosts: Iterable[str]) -> None:
        require_type("api_key", api_key, str | None, "text")
        require_type("keyless", keyless, bool, "True or False")
        if keyless and api_key is not None:
            raise TercelConfigError("a keyless daemon was given a key.", hint="choose one.")
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise TercelConfigError(
                "the API key must be visible ASCII characters, with no spaces.",
                hint="leave it out to have one generated.",
            )
        self.key = None if keyless else api_key or secrets.token_urlsafe(32)
        self._hosts = set(map(_host_name, require_names("allowed_hosts", hosts)))

    def check(self, scope: Scope, headers: Headers) -> None:
        """Raise `ApiError` for a request that must go no further."""
        self._check_origin(headers)
        # A real server puts its socket's address here, and a test client the name in its URL.
        local = (scope.get("server") or ("",))[0]
        if self.key is None:
            if as_ip(local) and not is_loopback(local):
                raise ApiError(403, "key_required", "a keyless daemon serves only loopback.")
            self._check_host(local, headers)
        elif not _has_key(headers, self.key):
            if path_of(scope) not in OPEN_PATHS:
                words = "the API key is wrong or missing.", 'send "Authorization: Bearer KEY".'
                raise ApiError(401, "unauthorized", *words, headers={"WWW-Authenticate": "Bearer"})
            if is_loopback(local):
                self._check_host(local, headers)

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or headers.get("sec-fetch-site") == "same-origin":
            return
        page = origin.lower().partition("://")[2]
        # A page cannot add X-Forwarded-Host without a preflight, and none is ever granted.
        own = {headers.get(name, "").lower() for name in ("host", "x-forwarded-host")}
        if not page or (page not in own and _host_name(page) not in self._hosts):
            raise ApiError(403, "origin_not_allowed", "pages of other sites cannot use the daemon.")

    def _check_host(self, local: str, headers: Headers) -> None:
        name = _host_name(headers.get("host", local))
        if not (name == local or name in self._hosts or is_loopback(name) or as_ip(name)):
            message = "without a key, the daemon does not answer to this Host."
            hint = "use a key, or allow the name with --allow-host."
            raise ApiError(403, "host_not_allowed", message, hint)


def _has_key(headers: Headers, key: str) -> bool:
    """In either header, since `Authorization` may hold the token of a proxy's own login."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return any(hmac.compare_digest(one.strip().encode(), key.encode()) for one in given)


def _host_name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority.strip().lower()).strip("[]")
