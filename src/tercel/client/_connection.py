"""Requests to one daemon, sent again only where that cannot make it act twice.

A request that failed to connect, or got a 4xx, has done nothing. After any other failure the
daemon may have acted, and the request goes out again only if it is `repeatable`, or if it has an
idempotency key and the daemon's health says that it honours keys. Health is asked only then.
"""

from __future__ import annotations

import inspect
import json
import logging
import math
import random
import sys
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

import httpx2

from tercel._settings import is_number, require_count, require_type
from tercel.client._errors import AuthenticationError, HawkAPIError, HawkConnectionError
from tercel.client._replies import Reply, read
from tercel.client._twins import run, sleep
from tercel.errors import TercelConfigError
from tercel.messages import well_formed
from tercel.wire import CONNECT_SECONDS, Address, backoff, open_client, require_seconds
from tercel.wire.hawk import EXTENSIONS_HEADER, IDEMPOTENCY_HEADER, HealthResponse, WireModel

T = TypeVar("T")
Transport = httpx2.BaseTransport | httpx2.AsyncBaseTransport

_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_UNREACHABLE, _TIMEOUT = "E_DAEMON_UNREACHABLE", "E_DAEMON_TIMEOUT"
_IN_PROGRESS, _INCOMPLETE = "idempotency_in_progress", "idempotency_incomplete"
# No cap, since each open stream holds a connection. An idle one is dropped well before the 5 s
# that many servers allow, or a chat could be written to a connection that is being closed.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)

_log = logging.getLogger("tercel.client")


@dataclass(frozen=True)
class RetryConfig:
    """How often a request is sent again, with backoffs in seconds. `max_retries=0` means never."""

    max_retries: int = 3
    _: KW_ONLY
    initial_backoff: float = 1.0
    max_backoff: float = 30.0
    backoff_multiplier: float = 2.0
    retryable_statuses: Collection[int] = frozenset({429, 500, 502, 503, 504})

    def __post_init__(self) -> None:
        require_count("max_retries", self.max_retries, 0)
        for name, least in (("initial_backoff", 0), ("max_backoff", 0), ("backoff_multiplier", 1)):
            value = getattr(self, name)
            if not is_number(value) or not least <= value < math.inf:
                raise TercelConfigError(f"{name} must be a number from {least}, not {value!r}.")
        require_type("retryable_statuses", self.retryable_statuses, Iterable, "a list of statuses")
        statuses = frozenset(require_count("a status", one, 100) for one in self.retryable_statuses)
        object.__setattr__(self, "retryable_statuses", statuses)

    def delay(self, retries: int, retry_after: float | None = None) -> float:
        """The seconds to wait after `retries` earlier retries, at most `max_backoff`.

        That is `retry_after` if the daemon gave one, and otherwise a random share of the backoff,
        so that clients who failed together do not return together.
        """
        if retry_after is not None:
            return max(0.0, min(retry_after, self.max_backoff))
        longest = backoff(retries, self.initial_backoff, self.max_backoff, self.backoff_multiplier)
        return random.uniform(0, longest)

    def _covers(self, error: HawkAPIError) -> bool:
        is_network = isinstance(error, HawkConnectionError)
        return is_network or error.status_code in self.retryable_statuses


def with_retry_sync(function: Callable[[], T], config: RetryConfig | None = None) -> T:
    """Call `function` until it succeeds, and raise its last error if it never does.

    Only a `HawkAPIError` is retried: one that is `safe_to_repeat`, and has one of the
    `retryable_statuses` or comes from the network.
    """
    result: T = run(_retrying(function, config, is_async=False))
    if inspect.iscoroutine(result):
        result.close()
        raise TercelConfigError("the function is async.", hint="await with_retry(function).")
    return result


async def with_retry(function: Callable[[], Awaitable[T]], config: RetryConfig | None = None) -> T:
    """As `with_retry_sync`, for a function whose result must be awaited."""
    result: T = await _retrying(function, config, is_async=True)
    return result


async def _retrying(function: Callable[[], Any], config: RetryConfig | None, is_async: bool) -> Any:
    if not callable(function):
        raise TercelConfigError(
            f"a {type(function).__name__} cannot be called again.",
            hint="pass the function, not its result: lambda: client.stats().",
        )
    require_type("config", config, RetryConfig | None, "a RetryConfig")
    config = config or RetryConfig()
    for retries in range(config.max_retries):
        try:
            return await function() if is_async else function()
        except HawkAPIError as error:
            if not (error.safe_to_repeat and config._covers(error)):
                raise
            await sleep(config.delay(retries, error.retry_after), is_async)
    return await function() if is_async else function()


@dataclass(frozen=True)
class Call:
    """One request.

    Attributes:
        repeatable: whether a second POST does no harm, as a second of any other method does not.
        stream: whether to ask for events, and leave their reply open.
        accepted: an error status whose JSON is an answer on this route.
    """

    method: str
    path: str
    body: WireModel | None = None
    query: Mapping[str, object] = field(default_factory=dict)
    idempotency_key: str | None = None
    repeatable: bool = False
    stream: bool = False
    accepted: int | None = None


class Connection:
    """The pooled connections to one daemon. Every failure is a `HawkAPIError`.

    `find_key` is asked again after a 401, since a restarted daemon has a new key.
    """

    def __init__(
        self,
        address: Address,
        find_key: Callable[[], str | None],
        retry: RetryConfig,
        timeout: float | None,
        transport: Transport | None,
        max_reply_bytes: int,
        is_async: bool,
    ) -> None:
        self.address, self.retry, self.is_async = address, retry, is_async
        self._find_key, self._key = find_key, find_key()
        self._max_reply_bytes = require_count("max_reply_bytes", max_reply_bytes)
        self._timeout = None if timeout is None else require_seconds("timeout", timeout)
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

    async def close(self) -> None:
        await self._http.aclose() if self.is_async else self._http.close()

    async def health(self, *, retrying: bool = True) -> HealthResponse:
        reply = await (self.send if retrying else self._attempt)(Call("GET", "/v1/health"))
        health = read(HealthResponse, reply.json())
        self._features = health.features
        return health

    async def send(self, call: Call) -> Reply:
        doubt: HawkAPIError | None = None  # The first failure after which it may have acted.
        retries, is_harmless = 0, call.repeatable or call.method != "POST"
        while True:
            try:
                return await self._authorized(call)
            except HawkAPIError as error:
                if doubt and call.method == "DELETE" and error.status_code == 404:
                    return Reply(httpx2.Response(204), self.is_async)
                if doubt and error.code == _INCOMPLETE and (doubt.status_code or 0) >= 500:
                    raise doubt from None  # It says why the run died, which the 409 does not.
                doubt = doubt or (error if _may_have_acted(error) else None)
                error.safe_to_repeat = is_harmless or doubt is None
                is_last = retries == self.retry.max_retries
                if is_last or not await self._may_resend(call, error, is_harmless):
                    raise
                delay = self.retry.delay(retries, error.retry_after)
                _log.info("%s %s: %s; again in %.2f s", call.method, call.path, error.code, delay)
            await sleep(delay, self.is_async)
            retries += 1

    async def _may_resend(self, call: Call, error: HawkAPIError, is_harmless: bool) -> bool:
        if not self.retry._covers(error):
            return error.code == _IN_PROGRESS
        if is_harmless or not _may_have_acted(error):
            return True
        # Hanging up at the timeout has stopped the run, so there is no reply to come back for.
        if call.idempotency_key is None or error.code == _TIMEOUT:
            return False
        if self._features is None:
            with suppress(HawkAPIError):
                await self.health(retrying=False)
        return "idempotency" in (self._features or ())

    async def _authorized(self, call: Call) -> Reply:
        sent_key = self._key
        try:
            return await self._attempt(call)
        except AuthenticationError as error:
            self._key = self._find_key() or self._key
            if self._key == sent_key:
                error.hint = (
                    "check api_key= and HAWK_API_KEY, which win over the run file's key."
                    if sent_key
                    else "pass api_key= or set HAWK_API_KEY. The run file's key is used only "
                    "for the very address in that file."
                )
                raise
        return await self._attempt(call)

    async def _attempt(self, call: Call) -> Reply:
        if self._http.is_closed:
            raise TercelConfigError("the client is closed.", hint="use it inside its with block.")
        try:
            sent = self._http.send(self._request(call), stream=True)
            reply = Reply(
                await sent if self.is_async else sent, self.is_async, self._max_reply_bytes
            )
            await reply.receive(stream=call.stream, accepted=call.accepted)
        except httpx2.InvalidURL as error:
            raise TercelConfigError(f"the request's URL cannot be written: {error}.") from None
        except httpx2.RequestError as error:
            raise self._broken(error) from error
        return reply

    def _request(self, call: Call) -> Any:
        headers = {
            "Accept": "text/event-stream" if call.stream else "application/json",
            "Content-Type": call.body and "application/json",
            "Authorization": self._key and f"Bearer {self._key}",
            IDEMPOTENCY_HEADER: call.idempotency_key,
        }
        if basic := self.address.basic_auth:  # For a proxy in front of the daemon.
            headers |= {"Authorization": basic, "X-API-Key": self._key}
        # Whoever has a span has imported the API. Other programs need not have it installed.
        if sys.modules.get("opentelemetry.trace"):
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            TraceContextTextMapPropagator().inject(headers)
        return self._http.build_request(
            call.method,
            f"{self.address}{call.path}",
            params=call.query or None,
            headers={name: value for name, value in headers.items() if value},
            content=call.body and _encode(call.body),
        )

    def _broken(self, error: httpx2.RequestError) -> HawkConnectionError:
        reason = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, _UNSENT):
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
