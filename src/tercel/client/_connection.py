"""Requests to one daemon, sent again only where that cannot make it act twice.

A request that failed to connect, or got a 4xx, has done nothing. After any other failure the
daemon may have acted, and the request goes out again only if it is `repeatable`, or if it has an
idempotency key and the daemon's health says that it honours keys. Health is asked only then.
"""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from tercel._settings import require_count, require_type
from tercel.client._endpoint import announced_key
from tercel.client._errors import AuthenticationError, HawkAPIError, HawkConnectionError
from tercel.client._flow import Flow, either, sleep
from tercel.client._replies import Reply, read, receive
from tercel.client._retry import RetryConfig
from tercel.errors import TercelConfigError
from tercel.messages import well_formed
from tercel.wire import (
    CONNECT_SECONDS,
    DEFAULT_MAX_REPLY_BYTES,
    Address,
    open_client,
    require_seconds,
)
from tercel.wire.hawk import EXTENSIONS_HEADER, IDEMPOTENCY_HEADER, HealthResponse, WireModel

Transport = httpx2.BaseTransport | httpx2.AsyncBaseTransport

_UNREACHABLE, _TIMEOUT = "E_DAEMON_UNREACHABLE", "E_DAEMON_TIMEOUT"
_IN_PROGRESS, _INCOMPLETE = "idempotency_in_progress", "idempotency_incomplete"
# No cap, since each open stream holds a connection. An idle one is dropped well before the 5 s
# that many servers allow, or a chat could be written to a connection that is being closed.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)

_log = logging.getLogger("tercel.client")


@dataclass(frozen=True)
class Call:
    """One request.

    Attributes:
        repeatable: whether a second one does no harm; by default, all but a POST.
        stream: whether to ask for events, and leave their reply open.
        accepted: error statuses whose JSON is an answer on this route.
    """

    method: str
    path: str
    body: WireModel | None = None
    query: Mapping[str, str | int | None] = field(default_factory=dict)
    idempotency_key: str | None = None
    repeatable: bool = False
    stream: bool = False
    accepted: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "repeatable", self.repeatable or self.method != "POST")


_HEALTH = Call("GET", "/v1/health")


class Connection:
    """The pooled connections to one daemon. Every failure is a `HawkAPIError`.

    With no `api_key` the run file's is used, and `""` sends none.
    """

    def __init__(
        self,
        address: Address,
        *,
        is_async: bool,
        api_key: str | None,
        retry: RetryConfig,
        timeout: float | None,
        transport: Transport | None,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        self.address = address
        self.retry = retry
        self.max_reply_bytes = require_count("max_reply_bytes", max_reply_bytes)
        self._timeout = None if timeout is None else require_seconds("timeout", timeout)
        self._given_key = api_key
        self._key = announced_key(address) if api_key is None else api_key
        self._features: list[str] | None = None
        base = httpx2.AsyncBaseTransport if is_async else httpx2.BaseTransport
        require_type("transport", transport, base | None, f"an httpx2.{base.__name__}")
        connect_seconds = min(self._timeout or CONNECT_SECONDS, CONNECT_SECONDS)
        self._http: Any = open_client(
            httpx2.AsyncClient if is_async else httpx2.Client,
            address,
            transport=transport,
            limits=_LIMITS,
            timeout=httpx2.Timeout(self._timeout, connect=connect_seconds),
            headers={"User-Agent": "tercel", EXTENSIONS_HEADER: "1"},
        )
        if self._key and transport is None and address.scheme == "http" and not address.is_loopback:
            _log.warning("the key and the prompts go to %s unencrypted.", address.origin)

    def close(self) -> Flow[None]:
        yield from either(lambda: self._http.close(), lambda: self._http.aclose())

    def health(self, *, retrying: bool = True) -> Flow[HealthResponse]:
        reply = yield from (self.send(_HEALTH) if retrying else self._attempt(_HEALTH))
        health = read(HealthResponse, reply.json())
        self._features = health.features
        return health

    def send(self, call: Call) -> Flow[Reply]:
        doubt: HawkAPIError | None = None  # The first failure after which it may have acted.
        retries = 0
        while True:
            try:
                return (yield from self._authorized(call))
            except HawkAPIError as error:
                if doubt and call.method == "DELETE" and error.status_code == 404:
                    return Reply(httpx2.Response(204))
                if doubt and error.code == _INCOMPLETE and (doubt.status_code or 0) >= 500:
                    raise doubt from None  # It says why the run died, which the 409 does not.
                doubt = doubt or (error if _may_have_acted(error) else None)
                error.safe_to_repeat = call.repeatable or doubt is None
                if retries == self.retry.max_retries or not (yield from self._again(call, error)):
                    raise
                delay = self.retry.delay(retries, error.retry_after)
                _log.info("%s %s: %s; again in %.2f s", call.method, call.path, error.code, delay)
            yield from sleep(delay)
            retries += 1

    def _again(self, call: Call, error: HawkAPIError) -> Flow[bool]:
        if error.code == _IN_PROGRESS:
            return True
        if not self.retry._covers(error):
            return False
        if call.repeatable or not _may_have_acted(error):
            return True
        # Hanging up at the timeout has stopped the run, so there is no reply to come back for.
        if call.idempotency_key is None or error.code == _TIMEOUT:
            return False
        if self._features is None:
            with suppress(HawkAPIError):
                yield from self.health(retrying=False)
        return "idempotency" in (self._features or ())

    def _authorized(self, call: Call) -> Flow[Reply]:
        """One attempt, and one more if a restarted daemon has put a new key in its run file."""
        sent_key = self._key
        try:
            return (yield from self._attempt(call))
        except AuthenticationError as error:
            if self._given_key is None:
                self._key = announced_key(self.address) or self._key
            if self._key == sent_key:
                error.hint = (
                    "check api_key= and HAWK_API_KEY, which win over the run file's key."
                    if sent_key
                    else "pass api_key= or set HAWK_API_KEY. The run file's key is used only "
                    "for the very address in that file."
                )
                raise
        return (yield from self._attempt(call))

    def _attempt(self, call: Call) -> Flow[Reply]:
        if self._http.is_closed:
            raise TercelConfigError("the client is closed.", hint="use it inside its with block.")
        request = self._request(call)

        def send() -> Any:
            return self._http.send(request, stream=True)

        try:
            response: httpx2.Response = yield from either(send, send)
            limit = self.max_reply_bytes
            return (yield from receive(response, limit, stream=call.stream, accepted=call.accepted))
        except httpx2.RequestError as error:
            raise self._broken(error) from error

    def _request(self, call: Call) -> httpx2.Request:
        headers = {"Accept": "text/event-stream" if call.stream else "application/json"}
        if basic := self.address.basic_auth:  # For a proxy in front of the daemon.
            headers["Authorization"] = basic
            if self._key:
                headers["X-API-Key"] = self._key
        elif self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        if call.idempotency_key:
            headers[IDEMPOTENCY_HEADER] = call.idempotency_key
        if call.body is not None:
            headers["Content-Type"] = "application/json"
        _add_trace_context(headers)
        query = {name: value for name, value in call.query.items() if value is not None}
        try:
            request: httpx2.Request = self._http.build_request(
                call.method,
                f"{self.address}{call.path}",
                params=query or None,
                headers=headers,
                content=None if call.body is None else _encode(call.body),
            )
        except httpx2.InvalidURL as error:
            raise TercelConfigError(f"the request's URL cannot be written: {error}.") from None
        return request

    def _broken(self, error: httpx2.RequestError) -> HawkConnectionError:
        reason = str(error).rstrip(".") or type(error).__name__
        unsent = (
            httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout | httpx2.ProxyError
        )
        if isinstance(error, unsent):
            return HawkConnectionError(
                f"cannot reach {self.address}: {reason}.",
                hint='start a daemon with "tercel serve", or check the address.',
            )
        if isinstance(error, httpx2.TimeoutException):
            return HawkConnectionError(
                f"{self.address} did not answer in time.",
                code=_TIMEOUT,
                hint=f"raise the client's timeout, which is {self._timeout} s.",
            )
        return HawkConnectionError(
            f"the connection to {self.address} broke: {reason}.",
            code="E_DAEMON_DISCONNECTED",
            hint="read the daemon's log. It may have acted on the request.",
        )


def _may_have_acted(error: HawkAPIError) -> bool:
    if error.status_code is None:
        return error.code != _UNREACHABLE
    begun = (_IN_PROGRESS, _INCOMPLETE, "cancelled", "session_lost")
    return error.status_code >= 500 or error.code in begun


def _encode(body: WireModel) -> bytes:
    try:
        text = json.dumps(body.model_dump(), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise TercelConfigError(f"the request cannot be written as JSON: {error}.") from None
    return well_formed(text).encode()


def _add_trace_context(headers: dict[str, str]) -> None:
    # Whoever has a span has imported the API. Other programs need not have it installed.
    if sys.modules.get("opentelemetry.trace"):
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
