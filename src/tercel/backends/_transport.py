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
import re
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from itertools import chain

import httpx2
from httpx2 import AsyncClient, Response

from tercel._redaction import private_texts, redact
from tercel._runtime import check_cancelled, settle, submit, wait
from tercel.backends._replies import Hints, Json, Refusal, malformed, parse, refusal
from tercel.errors import BackendError
from tercel.messages import well_formed
from tercel.wire import CONNECT_SECONDS, Address, open_client, retry_delay

Framing = Callable[[Iterable[bytes]], Iterable[str | bytes]]  # Cuts bytes into JSON texts.

_LOADING = re.compile(rb"(?i)loading model|model is loading")
_LOADING_POLL_SECONDS = 0.1
# A connection can be used again only once its reply has been read to the end.
_DRAIN_SECONDS = 0.1
_MAX_RETRIES = 2
_MAX_ERROR_BYTES = 1 << 16
# The timeout of the call under way, and its end on the monotonic clock.
_deadline = ContextVar[tuple[float, float]]("deadline")


@dataclass
class _Exchange:
    """A POST if it has a `body`, otherwise a GET, and what the I/O loop has of the reply."""

    route: str
    body: Json | None
    prompt: str
    seconds: float
    end: float
    queue: asyncio.Queue[bytes | Exception | None] = field(default_factory=asyncio.Queue)
    response: Response | None = None
    complaint: bytes = b""


@dataclass(eq=False, repr=False)
class Transport:
    """The pooled connections to one server. Every failure is a `BackendError`."""

    address: Address
    hints: Hints
    authorization: str | None
    timeout_seconds: float
    max_reply_bytes: int

    def __post_init__(self) -> None:
        # By process: a forked child must not share sockets.
        self._clients: dict[int, AsyncClient] = {}
        self._lock = threading.Lock()

    def one_call(self, seconds: float | None = None) -> Context:
        """A context in which all requests share one timeout, which starts now."""
        self._client()  # Loading certificates is not the server's time.
        context, seconds = copy_context(), seconds or self.timeout_seconds
        context.run(_deadline.set, (seconds, time.monotonic() + seconds))
        return context

    def fetch(self, route: str, body: Json | None = None) -> Json:
        """Send a request, and return the object that answers it."""
        (reply,) = self.events(route, body, lambda chunks: [b"".join(chunks)])
        return reply

    def events(
        self, route: str, body: Json | None, framing: Framing, last: str = "", prompt: str = ""
    ) -> Generator[Json, None, None]:
        """Send a request, and yield each object of the reply. Closing this drops the connection.

        The reply ends at `[DONE]`, or with the object whose field `last` is true. No error repeats
        what is in `body`, or a `prompt` that was sent as tokens.
        """
        check_cancelled()
        exchange = _Exchange(route, body, prompt, *_deadline.get(self.one_call()[_deadline]))
        content = well_formed(json.dumps(body, ensure_ascii=False, default=dict)).encode()
        task = submit(self._run(self._client(), exchange, content if body else None), io=True)
        try:
            for text in self._texts(exchange, framing):
                if text == "[DONE]":
                    settle(task, _DRAIN_SECONDS)
                    return
                if (event := parse(text)) is None:
                    raise malformed("is not a JSON object in UTF-8")
                if event.get("error") not in (None, False) or event.get("object") == "error":
                    raise self._refusal(exchange, 200, event)
                if is_last := last and event.get(last) is True:
                    settle(task, _DRAIN_SECONDS)
                yield event
                if is_last:
                    return
        finally:
            task.cancel()

    def close(self) -> None:
        if client := self._clients.pop(os.getpid(), None):
            wait(client.aclose(), io=True)

    def _client(self) -> AsyncClient:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers |= {"Authorization": self.authorization} if self.authorization else {}
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        with self._lock:
            if (client := self._clients.get(os.getpid())) is None:
                client = open_client(AsyncClient, self.address, headers=headers, timeout=timeout)
                self._clients[os.getpid()] = client
                weakref.finalize(self, wait(_closer(client), io=True)).atexit = False
            return client

    def _texts(self, exchange: _Exchange, framing: Framing) -> Iterable[str | bytes]:
        """The JSON texts of a reply. A server may answer a request for a stream with one object."""
        chunks = self._receive(exchange)
        first = next(chunks, b"")
        kind = exchange.response.headers.get("Content-Type", "") if exchange.response else ""
        if not kind.lower().startswith("application/json"):
            return framing(chain([first], chunks))
        whole = b"".join([first, *chunks])
        return framing([whole]) if parse(whole) is None else [whole]

    def _receive(self, exchange: _Exchange) -> Iterator[bytes]:
        while isinstance(item := wait(exchange.queue.get(), io=True), bytes):
            yield item
        # Explained here, since the I/O loop has no time to search a prompt.
        if item is not None:
            raise self._explain(exchange, item)
        if exchange.response and not exchange.response.is_success:
            reply = parse(said := exchange.complaint) or {"error": said.decode(errors="replace")}
            raise self._refusal(exchange, exchange.response.status_code, reply)

    async def _run(self, client: AsyncClient, exchange: _Exchange, data: bytes | None) -> None:
        try:
            async with asyncio.timeout(exchange.end - time.monotonic()):
                await self._send(client, exchange, data)
        except Exception as error:
            exchange.queue.put_nowait(error)
        finally:
            exchange.queue.put_nowait(None)

    async def _send(self, client: AsyncClient, exchange: _Exchange, data: bytes | None) -> None:
        """Send the request until the server takes it. A generation is safe to repeat."""
        method, url = "POST" if data else "GET", f"{self.address}{exchange.route}"
        retries = 0
        while True:
            exchange.response = None
            try:
                async with client.stream(method, url, content=data) as response:
                    exchange.response, exchange.complaint = response, b""
                    if response.is_success:
                        return await self._relay(exchange, response)
                    await _read_complaint(exchange, response)
            except Exception as error:
                # llama-server offers to keep a connection after a stream, and then closes it.
                if exchange.response or retries == _MAX_RETRIES or not _was_dropped(error):
                    raise
                retries += 1
                continue
            if response.status_code == 503 and _LOADING.search(exchange.complaint):
                await asyncio.sleep(_LOADING_POLL_SECONDS)
                continue
            delay = retry_delay(response.headers.get("Retry-After"), retries)
            in_time = time.monotonic() + delay < exchange.end
            if response.status_code not in (429, 503) or retries == _MAX_RETRIES or not in_time:
                return None
            retries += 1
            await asyncio.sleep(delay)

    async def _relay(self, exchange: _Exchange, response: Response) -> None:
        declared, size = response.headers.get("Content-Length", ""), 0
        self._check_size(int(declared) if declared.isdecimal() else 0)
        async for chunk in response.aiter_bytes():
            self._check_size(size := size + len(chunk))
            exchange.queue.put_nowait(chunk)

    def _check_size(self, size: int) -> None:
        if size > self.max_reply_bytes:
            detail = f"the server's reply is larger than {self.max_reply_bytes} bytes."
            hint = "check the address, or raise the backend's max_reply_bytes."
            raise BackendError("E_LIMIT", detail, hint=hint)

    def _explain(self, exchange: _Exchange, error: Exception) -> BackendError:
        if isinstance(error, BackendError):
            return error
        if isinstance(error, TimeoutError):
            is_loading = _LOADING.search(exchange.complaint)
            state = "was still loading its model" if is_loading else "had not finished"
            detail = f"{self.address} {state} after {exchange.seconds:g} s."
            hint = "raise TERCEL_BACKEND_TIMEOUT (timeout= in Python), or use a smaller model."
            return BackendError("E_BACKEND_TIMEOUT", detail, hint=hint)
        # Once a request is out, an error may quote the reply, so it is not chained.
        if exchange.response:
            return malformed(f"broke off or could not be decoded ({type(error).__name__})")
        if isinstance(error, httpx2.RemoteProtocolError) and not _was_dropped(error):
            return malformed("is not HTTP")
        unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        reason = redact(str(error), () if unsent else self._private(exchange))
        detail = f"cannot reach {self.address}: {reason or type(error).__name__}"
        failure = BackendError("E_BACKEND_UNREACHABLE", detail, hint=self.hints.unreachable)
        failure.__cause__ = error if unsent else None
        return failure

    def _refusal(self, exchange: _Exchange, status: int, reply: Json) -> Refusal:
        return refusal(status, reply, self.hints, exchange.body or {}, self._private(exchange))

    def _private(self, exchange: _Exchange) -> list[str]:
        keys = [self.authorization or "", *(self.address.credentials or ())]
        return [*private_texts(exchange.body), exchange.prompt, *keys]


async def _closer(client: AsyncClient) -> Callable[[], object]:
    """Closes `client` from a finaliser, which may run anywhere and so must take no lock."""
    loop, pid = asyncio.get_running_loop(), os.getpid()
    return lambda: pid == os.getpid() and asyncio.run_coroutine_threadsafe(client.aclose(), loop)


async def _read_complaint(exchange: _Exchange, response: Response) -> None:
    with suppress(Exception):  # The status says enough.
        async for chunk in response.aiter_bytes():
            exchange.complaint = (exchange.complaint + chunk)[:_MAX_ERROR_BYTES]
            if len(exchange.complaint) == _MAX_ERROR_BYTES:
                break


def _was_dropped(error: Exception) -> bool:
    if isinstance(error, httpx2.RemoteProtocolError):
        return str(error).startswith("Server disconnected")
    return isinstance(error, httpx2.ReadError | httpx2.WriteError)
