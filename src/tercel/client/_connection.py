"""Requests to one daemon, sent again only where that cannot make it act twice.

A request that failed to connect, or got a 4xx, has done nothing. After any other failure the
daemon may have acted, and the request goes out again only if it is `repeatable`, or if it has an
idempotency key and the daemon's health says that it honours keys. Health is asked only then.

Logic is written once, as coroutines. A blocking client's do their I/O by blocking calls, so they
never suspend, and `run` takes one to its end with no event loop.
"""

from __future__ import annotations

import functools
import inspect
import json
import logging
import math
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar
from urllib.parse import unquote

import httpx2

from tercel import wire
from tercel._runtime import drain
from tercel._settings import is_number, require_count, require_type
from tercel.client._replies import HawkAPIError, HawkConnectionError, Reply, read
from tercel.errors import TercelConfigError
from tercel.messages import well_formed
from tercel.wire import CONNECT_SECONDS, Address, backoff, require_header
from tercel.wire.hawk import EXTENSIONS_HEADER, IDEMPOTENCY_HEADER, HealthResponse, WireModel

P = ParamSpec("P")
T = TypeVar("T")
Transport = httpx2.BaseTransport | httpx2.AsyncBaseTransport
Source = Literal["argument", "environment", "run_file", "port"]

PORT, _MAX_PORT = 4590, 65535
# A chat may queue behind others, and then take several passes of a model on a CPU.
_DEFAULT_TIMEOUT_SECONDS = 600.0
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_UNREACHABLE, _TIMEOUT = "E_DAEMON_UNREACHABLE", "E_DAEMON_TIMEOUT"
_IN_PROGRESS, _INCOMPLETE = "idempotency_in_progress", "idempotency_incomplete"
# No cap, since each open stream holds a connection. An idle one is dropped well before the 5 s
# that many servers allow, or a chat could be written to a connection that is being closed.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
_WRONG_KEY = "check api_key= and HAWK_API_KEY, which win over the run file's key."
_NO_KEY = "pass api_key= or set HAWK_API_KEY. The run file's key goes only to that file's address."

_log = logging.getLogger("tercel.client")


def run(work: Awaitable[T]) -> T:
    return drain(work.__await__())


def blocking(twin: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an async method, which may use only the base that both classes have."""

    @functools.wraps(twin)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(twin(self, *args, **kwargs))

    return method


async def sleep(seconds: float, is_async: bool) -> None:
    if is_async:
        import asyncio  # Slow to import, and a blocking program never needs it.

        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)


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


class Call(NamedTuple):
    """One request.

    Attributes:
        repeatable: whether a second POST does no harm, as a second of any other method does not.
        stream: whether to ask for events, and leave their reply open.
        accepted: an error status whose JSON is an answer on this route.
    """

    method: str
    path: str
    body: WireModel | None = None
    query: Mapping[str, object] | None = None
    idempotency_key: str | None = None
    repeatable: bool = False
    stream: bool = False
    accepted: int | None = None


class Connection:
    """The base of both clients: pooled connections to a daemon. A failure is a `HawkAPIError`."""

    _is_async: ClassVar[bool]

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        retry_config: RetryConfig | None = None,
        *,
        timeout: float | None = _DEFAULT_TIMEOUT_SECONDS,
        transport: Transport | None = None,
        max_reply_bytes: int = wire.DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        """Prepare a client. Nothing is sent until a method is called.

        Args:
            base_url: by default `HAWK_BASE_URL`, then the run file's, then port 4590 on loopback.
                The link that `tercel serve` prints gives both the address and the key.
            api_key: by default `HAWK_API_KEY`, then the run file's if the address is that file's.
            timeout: the seconds for which the daemon may be silent; `None` for no limit.
            transport: an httpx2 transport, to set certificates, use a Unix socket or play a daemon.
            max_reply_bytes: the size of the largest reply, or event of a stream.
        """
        require_type("retry_config", retry_config, RetryConfig | None, "a RetryConfig")
        base = httpx2.AsyncBaseTransport if self._is_async else httpx2.BaseTransport
        require_type("transport", transport, base | None, f"an httpx2.{base.__name__}")
        address, _ = find_address(base_url) or (loopback(), None)
        self._address, self.base_url = address, str(address)  # Less any credentials.
        self.retry_config = retry_config or RetryConfig()
        self._find_key = functools.partial(find_key, address, base_url, api_key)
        self._key = self._find_key()
        self._max_reply_bytes = require_count("max_reply_bytes", max_reply_bytes)
        timeout = None if timeout is None else wire.require_seconds("timeout", timeout)
        self._features: list[str] | None = None
        self._http: Any = wire.open_client(
            httpx2.AsyncClient if self._is_async else httpx2.Client,
            address,
            transport=transport,
            limits=_LIMITS,
            timeout=httpx2.Timeout(timeout, connect=min(timeout or math.inf, CONNECT_SECONDS)),
            headers={"User-Agent": "tercel", EXTENSIONS_HEADER: "1"},
        )
        if self._key and transport is None and address.scheme == "http" and not address.is_loopback:
            _log.warning("the key and the prompts go to %s unencrypted.", address.origin)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.base_url}>"

    async def _send(self, call: Call) -> Reply:
        doubt: HawkAPIError | None = None  # The first failure after which it may have acted.
        retries, is_harmless = 0, call.repeatable or call.method != "POST"
        while True:
            try:
                return await self._attempt(call)
            except HawkAPIError as error:
                if doubt and call.method == "DELETE" and error.status_code == 404:
                    return Reply(httpx2.Response(204), self._is_async)
                if doubt and error.code == _INCOMPLETE and (doubt.status_code or 0) >= 500:
                    raise doubt from None  # It says why the run died, which the 409 does not.
                doubt = doubt or (error if _may_have_acted(error) else None)
                error.safe_to_repeat = is_harmless or doubt is None
                is_last = retries == self.retry_config.max_retries
                if is_last or not await self._may_resend(call, error, is_harmless):
                    raise
                delay = self.retry_config.delay(retries, error.retry_after)
                _log.info("%s %s: %s; again in %.2f s", call.method, call.path, error.code, delay)
            await sleep(delay, self._is_async)
            retries += 1

    async def _may_resend(self, call: Call, error: HawkAPIError, is_harmless: bool) -> bool:
        if not self.retry_config._covers(error):
            return error.code == _IN_PROGRESS
        if is_harmless or not _may_have_acted(error):
            return True
        # Hanging up at the timeout has stopped the run, so there is no reply to come back for.
        if call.idempotency_key is None or error.code == _TIMEOUT:
            return False
        if self._features is None:
            with suppress(HawkAPIError):
                health = await self._attempt(Call("GET", "/v1/health"))
                self._features = read(HealthResponse, health.json()).features
        return "idempotency" in (self._features or ())

    async def _attempt(self, call: Call) -> Reply:
        if self._http.is_closed:
            raise TercelConfigError("the client is closed.", hint="use it inside its with block.")
        key, is_async = self._key, self._is_async
        try:
            sent = self._http.send(self._request(call), stream=True)
            reply = Reply(await sent if is_async else sent, is_async, self._max_reply_bytes)
            await reply.receive(stream=call.stream, accepted=call.accepted)
        except httpx2.InvalidURL as error:
            raise TercelConfigError(f"the request's URL cannot be written: {error}.") from None
        except httpx2.RequestError as error:
            raise self._broken(error) from error
        except HawkAPIError as error:
            if error.status_code == 401:  # A restarted daemon has a new key.
                self._key = self._find_key() or self._key
                if self._key != key:
                    return await self._attempt(call)
                error.hint = _WRONG_KEY if key else _NO_KEY
            raise
        return reply

    def _request(self, call: Call) -> Any:
        headers = {
            "Accept": "text/event-stream" if call.stream else "application/json",
            "Content-Type": call.body and "application/json",
            "Authorization": self._key and f"Bearer {self._key}",
            IDEMPOTENCY_HEADER: call.idempotency_key,
        }
        if basic := self._address.basic_auth:  # For a proxy in front of the daemon.
            headers |= {"Authorization": basic, "X-API-Key": self._key}
        # Whoever has a span has imported the API. Other programs need not have it installed.
        if sys.modules.get("opentelemetry.trace"):
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            TraceContextTextMapPropagator().inject(headers)
        return self._http.build_request(
            call.method,
            f"{self.base_url}{call.path}",
            params=call.query or None,
            headers={name: value for name, value in headers.items() if value},
            content=call.body and _encode(call.body),
        )

    def _broken(self, error: httpx2.RequestError) -> HawkConnectionError:
        reason = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, _UNSENT):
            return HawkConnectionError(
                f"cannot reach {self.base_url}: {reason}.",
                hint='start a daemon with "tercel serve", or check the address.',
            )
        if isinstance(error, httpx2.TimeoutException):
            return HawkConnectionError(
                f"{self.base_url} did not answer in time.",
                code=_TIMEOUT,
                hint=f"raise the client's timeout, which is {self._http.timeout.read} s.",
            )
        return HawkConnectionError(
            f"the connection to {self.base_url} broke: {reason}.",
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


def loopback(port: int = PORT) -> Address:
    if require_count("a port", port) > _MAX_PORT:
        raise TercelConfigError(f"a port must be at most {_MAX_PORT}, not {port}.")
    return Address("http", "127.0.0.1", port)


def find_address(base_url: str | None) -> tuple[Address, Source] | None:
    if base_url is not None:
        return _read_link("base_url", base_url)[0], "argument"
    if link := os.environ.get("HAWK_BASE_URL", "").strip():
        return _read_link("HAWK_BASE_URL", link)[0], "environment"
    return next(((address, "run_file") for address in _announced()), None)


def find_key(address: Address, base_url: str | None, api_key: str | None) -> str | None:
    """The user's key, where `""` sends none; or else the run file's, if this is its address."""
    if api_key is not None:
        return require_header("api_key", api_key)
    link = os.environ.get("HAWK_BASE_URL", "").strip() if base_url is None else base_url
    if link and (linked := _read_link("base_url", link))[0] == address and linked[1]:
        return linked[1]
    key = require_header("HAWK_API_KEY", os.environ.get("HAWK_API_KEY", ""))
    return key or _announced().get(address)


def _announced() -> dict[Address, str | None]:
    with suppress(TercelConfigError):  # A damaged file is no file.
        if file := wire.read_run_file():
            return {_read_link("addr", file.addr)[0]: require_header("key", file.key or "") or None}
    return {}


def _read_link(name: str, link: str) -> tuple[Address, str]:
    """An address, and the key after it in the link that `tercel serve` prints."""
    require_type(name, link, str, "text")
    url, _, key = link.strip().strip("\"'").partition("#key=")
    try:
        if not url.strip().rpartition("://")[2].partition("/")[0]:
            raise TercelConfigError("the address has no host.", hint="write http://HOST:PORT.")
        address = Address.parse(url, default_port=PORT, drop=("/v1",))
        return address, require_header("its key", unquote(key))
    except TercelConfigError as error:
        raise TercelConfigError(f"{name}: {error.message}", hint=error.hint) from None
