"""JSON over HTTP for every server backend.

A blocking HTTP client can bound each read, but not their sum, and cannot be interrupted. So each
exchange is one task on the I/O loop, under one deadline, and hands what it receives to the calling
thread through a queue. Cancelling that task closes the connection, which is how a server is told
to stop. The task does not wait for the reader, so a slow reader never causes a timeout.
"""

from __future__ import annotations

import asyncio
import json
import os
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from tercel._redaction import private_texts, redact
from tercel._runtime import check_cancelled, settle, submit, wait
from tercel.backends._framing import Framing, Json, malformed, parse
from tercel.backends._refusals import Hints, Refusal, holds_error, is_loading, refusal
from tercel.errors import BackendError
from tercel.messages import well_formed
from tercel.wire import CONNECT_SECONDS, Address, open_client, retry_delay

if TYPE_CHECKING:
    from concurrent.futures import Future

    import httpx2

_LOADING_POLL_SECONDS = 0.1
# A connection can be used again only once its reply has been read to the end.
_DRAIN_SECONDS = 0.1
_MAX_RETRIES = 2
_MAX_ERROR_BYTES = 1 << 16
_END_OF_EVENTS = "[DONE]"


@dataclass(frozen=True)
class Deadline:
    seconds: float
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds_left(self) -> float:
        return self.started + self.seconds - time.monotonic()


@dataclass(frozen=True)
class Call:
    """One request: a POST if it has a `body`, otherwise a GET.

    Attributes:
        deadline: from `Transport.deadline`; all the requests of one generation share one.
        private: text that errors must not repeat, beyond what is in `body`.
    """

    route: str
    body: Json | None
    deadline: Deadline
    private: Sequence[str] = ()


class _Exchange:
    """A reply on its way from the I/O loop to the caller."""

    task: Future[None]

    def __init__(self) -> None:
        self.queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        self.content_type = ""
        self.loading = False

    def __iter__(self) -> Iterator[bytes]:
        while (item := wait(self.queue.get(), io=True)) is not None:
            if isinstance(item, Exception):
                raise item
            yield item


class Transport:
    """The pooled connections to one server. Every failure is a `BackendError`."""

    def __init__(
        self,
        address: Address,
        hints: Hints,
        *,
        api_key: str | None,
        timeout_seconds: float,
        max_reply_bytes: int,
    ) -> None:
        self.address = address
        self.timeout_seconds = timeout_seconds
        self._hints = hints
        self._api_key = api_key
        self._max_reply_bytes = max_reply_bytes
        self._pools: dict[int, _Pool] = {}  # By process: a forked child must not share sockets.
        self._lock = threading.Lock()

    def deadline(self, seconds: float | None = None) -> Deadline:
        self._pool()  # Loading the HTTP library is not the server's time.
        return Deadline(seconds or self.timeout_seconds)

    def fetch(self, call: Call) -> Json:
        """Send `call`, and return the object that answers it."""
        with self._exchange(call) as exchange:
            return self._read(call, b"".join(exchange))

    def events(
        self, call: Call, framing: Framing, is_last: Callable[[Json], bool] = lambda _: False
    ) -> Generator[Json, None, None]:
        """Send `call`, and yield each object of the reply. Closing this drops the connection."""
        with self._exchange(call) as exchange:
            for text in _texts(exchange, framing):
                event = None if text == _END_OF_EVENTS else self._read(call, text)
                if last := event is None or is_last(event):
                    settle(exchange.task, _DRAIN_SECONDS)
                if event is not None:
                    yield event
                if last:
                    return

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            wait(pool.client.aclose(), io=True)

    def _read(self, call: Call, text: str | bytes) -> Json:
        if (event := parse(text)) is None:
            raise malformed("is not a JSON object in UTF-8")
        if holds_error(event):
            raise self._refusal(call, 200, event)
        return event

    def _refusal(self, call: Call, status: int, reply: Json | bytes) -> Refusal:
        return refusal(status, reply, self._hints, call.body or (), self._private(call))

    def _private(self, call: Call) -> list[str]:
        keys = [self._authorization() or "", *(self.address.credentials or ())]
        return [*private_texts(call.body), *call.private, *keys]

    def _authorization(self) -> str | None:
        return f"Bearer {self._api_key}" if self._api_key else self.address.basic_auth

    def _pool(self) -> _Pool:
        with self._lock:
            if (pool := self._pools.get(os.getpid())) is None:
                pool = self._pools[os.getpid()] = _Pool(self.address, self._authorization())
            return pool

    @contextmanager
    def _exchange(self, call: Call) -> Iterator[_Exchange]:
        check_cancelled()
        content = None
        if call.body is not None:
            content = well_formed(json.dumps(call.body, ensure_ascii=False, default=dict)).encode()
        exchange = _Exchange()
        exchange.task = submit(self._run(self._pool(), call, content, exchange), io=True)
        try:
            yield exchange
        except _Refused as refused:
            raise self._refusal(call, refused.status, refused.body) from None
        finally:
            exchange.task.cancel()

    async def _run(
        self, pool: _Pool, call: Call, content: bytes | None, exchange: _Exchange
    ) -> None:
        response = None
        try:
            async with asyncio.timeout(call.deadline.seconds_left):
                response = await self._open(pool.client, call, content, exchange)
                exchange.content_type = response.headers.get("Content-Type", "").lower()
                if _declared_bytes(response) > self._max_reply_bytes:
                    await response.aclose()
                    raise self._too_large()
                size = 0
                async with aclosing(_body(response)) as chunks:
                    async for chunk in chunks:
                        if (size := size + len(chunk)) > self._max_reply_bytes:
                            raise self._too_large()
                        exchange.queue.put_nowait(chunk)
        except (BackendError, _Refused) as error:
            exchange.queue.put_nowait(error)
        except TimeoutError:
            exchange.queue.put_nowait(self._too_slow(call.deadline, exchange.loading))
        except Exception as error:
            exchange.queue.put_nowait(self._broken(call, error, answered=response is not None))
        finally:
            exchange.queue.put_nowait(None)

    async def _open(
        self, client: httpx2.AsyncClient, call: Call, content: bytes | None, exchange: _Exchange
    ) -> httpx2.Response:
        """Send the request until the server takes it. A generation is safe to repeat."""
        method, url = "GET" if content is None else "POST", f"{self.address}{call.route}"
        retries = 0
        while True:
            try:
                request = client.build_request(method, url, content=content)
                response = await client.send(request, stream=True)
            except Exception as error:
                # llama-server offers to keep a connection after a stream, and then closes it.
                if retries == _MAX_RETRIES or not _was_dropped(error):
                    raise
                retries += 1
                continue
            if response.is_success:
                exchange.loading = False
                return response
            body = await _error_body(response)
            exchange.loading = is_loading(response.status_code, body)
            if exchange.loading:
                await asyncio.sleep(_LOADING_POLL_SECONDS)
                continue
            delay = retry_delay(response.headers.get("Retry-After"), retries)
            in_time = delay < call.deadline.seconds_left
            if response.status_code not in (429, 503) or retries == _MAX_RETRIES or not in_time:
                raise _Refused(response.status_code, body)
            retries += 1
            await asyncio.sleep(delay)

    def _too_large(self) -> BackendError:
        return BackendError(
            "E_LIMIT",
            f"the server's reply is larger than {self._max_reply_bytes} bytes.",
            hint="check the address, or raise the backend's max_reply_bytes.",
        )

    def _too_slow(self, deadline: Deadline, loading: bool) -> BackendError:
        state = "was still loading its model after" if loading else "did not finish within"
        return BackendError(
            "E_BACKEND_TIMEOUT",
            f"{self.address} {state} {deadline.seconds:g} s.",
            hint="raise TERCEL_BACKEND_TIMEOUT (timeout= in Python), or use a smaller model.",
        )

    def _broken(self, call: Call, error: Exception, *, answered: bool) -> BackendError:
        import httpx2

        # Once a request is out, an error may quote the reply, so it is not chained.
        if answered:
            return malformed(f"broke off or could not be decoded ({type(error).__name__})")
        if isinstance(error, httpx2.RemoteProtocolError) and not _was_dropped(error):
            return malformed("is not HTTP")
        unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        reason = redact(str(error), () if unsent else self._private(call)) or type(error).__name__
        failure = BackendError(
            "E_BACKEND_UNREACHABLE",
            f"cannot reach {self.address}: {reason}",
            hint=self._hints.unreachable,
        )
        failure.__cause__ = error if unsent else None
        return failure


class _Refused(Exception):
    """An error status, on its way to the calling thread, which has the time to explain it."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.body = body


class _Pool:
    """An HTTP client that closes its connections when its last user lets go."""

    def __init__(self, address: Address, authorization: str | None) -> None:
        import httpx2

        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if authorization:
            headers["Authorization"] = authorization
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        self.client = open_client(httpx2.AsyncClient, address, headers=headers, timeout=timeout)
        loop = wait(_running_loop(), io=True)
        weakref.finalize(self, _close_later, self.client, loop, os.getpid()).atexit = False


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _close_later(client: httpx2.AsyncClient, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    if pid == os.getpid() and not client.is_closed:
        asyncio.run_coroutine_threadsafe(client.aclose(), loop)


def _declared_bytes(response: httpx2.Response) -> int:
    with suppress(ValueError):
        return int(response.headers.get("Content-Length", 0))
    return 0


async def _body(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    try:
        async for chunk in response.aiter_bytes():
            yield chunk
    finally:
        await response.aclose()


async def _error_body(response: httpx2.Response) -> bytes:
    import httpx2

    body = b""
    with suppress(httpx2.HTTPError):  # The status says enough.
        async with aclosing(_body(response)) as chunks:
            async for chunk in chunks:
                if len(body := body + chunk) >= _MAX_ERROR_BYTES:
                    break
    return body[:_MAX_ERROR_BYTES]


def _was_dropped(error: Exception) -> bool:
    import httpx2

    if isinstance(error, httpx2.RemoteProtocolError):
        return str(error).startswith("Server disconnected")
    return isinstance(error, httpx2.ReadError | httpx2.WriteError)


def _texts(exchange: _Exchange, framing: Framing) -> Iterator[str | bytes]:
    """The JSON texts of a reply. A server may answer a request for a stream with one object."""
    chunks = iter(exchange)
    first = next(chunks, b"")
    if not exchange.content_type.startswith("application/json"):
        return framing(chain([first], chunks))
    whole = b"".join([first, *chunks])
    return iter([whole]) if parse(whole) is not None else framing([whole])
