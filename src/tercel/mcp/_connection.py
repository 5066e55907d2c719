"""One server, kept available. Everything here runs on the I/O loop.

A `_Link` is one life of the server: a process, or an HTTP session. A call is sent once, on one
link. If that link fails, so does the call, and the next call gets a new link.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from tercel import __version__
from tercel._redaction import redact
from tercel._settings import DEFAULT_LIMITS
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.mcp._config import Endpoint, Program, ServerSpec
from tercel.mcp._replies import as_list, name_of, original, read_result, set_aside
from tercel.tools import describe_exception, jsonable, show
from tercel.wire import CONNECT_SECONDS, DEFAULT_MAX_REPLY_BYTES, open_client

_PATIENCE_SECONDS = 5.0
_DISABLE = 'check its entry, or add "disabled": true to it.'
_STATUS_HINTS = {
    **dict.fromkeys((401, 403), 'check its "headers".'),
    **dict.fromkeys((404, 405), 'check its "url", and whether its "type" is "http" or "sse".'),
}

_log = logging.getLogger("tercel.mcp")
Streams = tuple[Any, Any]

_KEEPER = str(Path(__file__).with_name("_keeper.py"))


class ServerError(Exception):
    """A call got no result."""


class ToolError(Exception):
    """The server says that the call failed."""


@dataclass
class Listing:
    """A server's tools as it sent them, and the names of those that the protocol forbids."""

    entries: list[Any] = field(default_factory=list)
    forbidden: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Link:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    is_over: bool = False
    calls: int = 0
    status: int = 0
    check: asyncio.Task[None] | None = None

    def end(self) -> None:
        self.is_over = True
        self.scope.cancel()

    def retire(self) -> None:
        """Take no more calls, and end once those under way have."""
        self.is_over = True
        if not self.calls:
            self.end()


class Connection:
    def __init__(self, spec: ServerSpec, timeout_seconds: float, start_seconds: float) -> None:
        self.spec = spec
        self.timeout_seconds = spec.timeout_seconds or timeout_seconds
        self.label = f"the MCP server {show(spec.name)}"
        self._start_seconds = start_seconds
        self._mode = "legacy" if isinstance(spec.place, Endpoint) and spec.place.is_sse else "auto"
        self._starting: asyncio.Task[tuple[_Link, Client, Listing]] | None = None
        self._links: dict[_Link, asyncio.Task[None]] = {}
        self._is_closed = False

    async def start(self) -> Listing | ErrorInfo:
        try:
            return (await self._ready())[2]
        except TercelError as error:
            return error.info

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        deadline = anyio.current_time() + self.timeout_seconds
        try:
            link, client, _ = await self._ready()
        except TercelError as error:
            raise ServerError(f"{error.message} The call was not made.") from None
        link.calls += 1
        try:
            # Not `client.call_tool`, which sends a call again after some replies.
            result = await client.session.call_tool(name, arguments, allow_input_required=True)
        except asyncio.CancelledError:
            if link.check is None and not link.is_over:
                link.check = _spawn(self._check(link, client, deadline))
            raise
        except Exception as error:
            raise ServerError(self._explain_call(link, error)) from None
        finally:
            link.calls -= 1
            if link.is_over:
                link.retire()
        if not isinstance(result, types.CallToolResult):
            raise ServerError(f"{self.label} asked for input, which tercel cannot give.")
        reply = original(result)
        if reply.get("isError"):
            raise ToolError(self._quote(str(jsonable(read_result(reply)))) or "no reason was given")
        return read_result(reply)

    async def close(self) -> None:
        self._is_closed = True
        for link in self._links:
            link.end()
        if self._links:
            await asyncio.wait(self._links.values())

    async def _ready(self) -> tuple[_Link, Client, Listing]:
        """The present link, or a new one. A start outlasts a caller that gives up on it."""
        starting = self._starting
        if starting and starting.done():
            link = None if starting.exception() else starting.result()[0]
            if link and link.check:
                await asyncio.shield(link.check)
            if (link is None or link.is_over) and self._starting is starting:
                self._starting = None
        self._starting = self._starting or _spawn(self._connect())
        return await asyncio.shield(self._starting)

    async def _connect(self) -> tuple[_Link, Client, Listing]:
        is_program = isinstance(self.spec.place, Program)
        if is_program and self._links:  # The last process may hold a port or a lock.
            await asyncio.wait(self._links.values())
        link = _Link()
        try:
            try:
                return await self._open(link, self._mode)
            except ConnectionClosedError:
                if not is_program or self._mode == "legacy":
                    raise
            # Some older servers exit at the question of which protocol they speak.
            opened = await self._open(link := _Link(), "legacy")
            self._mode = "legacy"
            return opened
        except Exception as error:
            raise self._explain_start(link, error) from None

    async def _open(self, link: _Link, mode: str) -> tuple[_Link, Client, Listing]:
        if self._is_closed:
            raise TercelError("its `with` block has ended")
        ready: asyncio.Future[tuple[_Link, Client, Listing]] = asyncio.Future()
        self._links[link] = _spawn(self._hold(link, mode, ready))
        return await ready

    async def _hold(self, link: _Link, mode: str, ready: asyncio.Future[Any]) -> None:
        """The SDK's client must be entered and left by one task, so this one lasts as it does."""
        place = self.spec.place

        def note(status: int) -> None:
            link.status = status
            if status >= 400 and isinstance(place, Endpoint) and place.is_sse:
                link.end()  # The SDK would leave the request waiting for ever.

        failure: BaseException = ConnectionClosedError(types.CONNECTION_CLOSED, "closed")
        link.scope.deadline = deadline = anyio.current_time() + self._start_seconds
        try:
            with link.scope:
                async with Client(
                    _open_transport(place, link.end, note),
                    mode=mode,
                    client_info=types.Implementation(name="tercel", version=__version__),
                    middleware=[set_aside],
                    validate_tool_results=False,
                ) as client:
                    listing = await _list_tools(client)
                    link.scope.deadline = math.inf
                    ready.set_result((link, client, listing))
                    await anyio.sleep_forever()
            if anyio.current_time() >= deadline:
                failure = TimeoutError()
        except Exception as error:
            failure = error
            while isinstance(failure, BaseExceptionGroup):
                failure = failure.exceptions[0]
        finally:
            link.is_over = True
            del self._links[link]
            if not ready.done():
                ready.set_exception(failure)

    async def _check(self, link: _Link, client: Client, deadline: float) -> None:
        """After a call was given up, tell a slow tool from a server that is stuck for good."""
        try:
            with anyio.fail_after(max(deadline - anyio.current_time(), 0) + _PATIENCE_SECONDS):
                await client.session.list_tools()
        except Exception as error:
            if not link.is_over and type(error) is not MCPError:  # Even a refusal is an answer.
                _log.warning("%s no longer answers, and is given a new start.", self.label)
                link.end()
        finally:
            link.check = None

    def _explain_start(self, link: _Link, error: Exception) -> TercelError:
        hint = _DISABLE
        if isinstance(error, TercelError):
            reason, hint = error.message, error.hint or hint
        elif isinstance(error, TimeoutError):
            reason = f"it was not ready within {self._start_seconds:g} s"
        elif link.status >= 300:
            reason, hint = f"it answered HTTP {link.status}", _STATUS_HINTS.get(link.status, hint)
        elif isinstance(cause := error.__cause__, httpx2.RequestError):
            reason = self._quote(describe_exception(cause))
        elif isinstance(error, ConnectionClosedError):
            reason = "it exited" if isinstance(self.spec.place, Program) else "it hung up"
        else:
            reason = self._quote(describe_exception(error))
        message = f"{self.label} cannot be used: {reason.rstrip('.')}."
        return TercelError(message, code="E_MCP_SERVER", hint=hint)

    def _explain_call(self, link: _Link, error: Exception) -> str:
        is_lost = isinstance(error, ConnectionClosedError)
        # Servers that have forgotten a session do not all say so with the 404 that they should.
        if is_lost or isinstance(error, SessionNotFoundError) or link.status >= 400:
            link.retire()
        if is_lost and link.status < 400:
            return f"{self.label} was lost during the call, which may have had its effect."
        status = f" with HTTP {link.status}" if link.status >= 400 else ""
        said = error.message if isinstance(error, MCPError) else describe_exception(error)
        return f"{self.label} failed the call{status}: {self._quote(said)}"

    def _quote(self, text: str) -> str:
        secrets = self.spec.place.secrets
        return redact(text, secrets) if secrets else text


async def _list_tools(client: Client) -> Listing:
    listing, cursors = Listing(), list[str | None]([None])
    while len(listing.entries) <= DEFAULT_LIMITS.max_tools:
        try:
            params = types.PaginatedRequestParams(cursor=cursors[-1])
            page = await client.session.list_tools(params=params)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND:  # It has only resources or prompts.
                return listing
            raise
        entries = as_list(original(page).get("tools"))
        listing.entries += entries
        listing.forbidden |= {*map(name_of, entries)} - {tool.name for tool in page.tools}
        if not (cursor := original(page).get("nextCursor")) or str(cursor) in cursors:
            return listing
        cursors.append(str(cursor))
    raise TercelError(f"it lists more than {DEFAULT_LIMITS.max_tools} tools")


def _spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.create_task(work)
    # All who waited for it may have left, and asyncio logs a failure that nobody has looked at.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


@asynccontextmanager
async def _open_transport(
    place: Program | Endpoint, on_end: Callable[[], None], on_status: Callable[[int], None]
) -> AsyncIterator[Streams]:
    """Yield streams for the SDK's client.

    Args:
        on_end: called when the server hangs up. The SDK would tell only by failing the next call.
        on_status: given the HTTP status of each message sent, which the SDK's errors leave out.
    """
    opened = _stdio(place) if isinstance(place, Program) else _http(place, on_status)
    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def forward(source: Any) -> None:
        with sender, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            async for message in source:
                await sender.send(message)
        on_end()

    async with sender, receiver, opened as (source, sink), anyio.create_task_group() as tasks:
        tasks.start_soon(forward, source)
        yield receiver, sink
        tasks.cancel_scope.cancel()


def _stdio(program: Program) -> AbstractAsyncContextManager[Streams]:
    if program.cwd and not program.cwd.is_dir():
        raise TercelConfigError(f'its "cwd", {program.cwd}, is not a folder')
    command, args = program.command, list(program.args)
    if os.name == "posix":
        path = str((program.cwd or Path.cwd()) / command) if os.sep in command else command
        if not shutil.which(path, path=program.env.get("PATH")):
            raise TercelConfigError(
                f'its "command", {show(command)}, is not a program that can be found',
                hint="install it, or give its full path.",
            )
        command, args = sys.executable, ["-I", "-S", _KEEPER, str(os.getpid()), command, *args]
    parameters = StdioServerParameters(command=command, args=args, env=program.env, cwd=program.cwd)
    # `None` is this process's own stderr. In a notebook, `sys.stderr` is not a file.
    return stdio_client(parameters, errlog=cast(TextIO, None))


@asynccontextmanager
async def _http(endpoint: Endpoint, on_status: Callable[[int], None]) -> AsyncIterator[Streams]:
    address = endpoint.address
    url = address.origin + endpoint.target

    async def note(response: httpx2.Response) -> None:
        if endpoint.is_sse or response.request.method == "POST":
            on_status(response.status_code)

    def new_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
        return open_client(
            httpx2.AsyncClient,
            address,
            headers=endpoint.headers,
            auth=address.credentials,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            event_hooks={"response": [note]},
        )

    bound: dict[str, Any] = {"max_sse_event_size": DEFAULT_MAX_REPLY_BYTES}
    async with AsyncExitStack() as stack:
        if endpoint.is_sse:
            opened = sse_client(url, httpx_client_factory=new_client, **bound)
        else:
            client = await stack.enter_async_context(new_client())
            opened = streamable_http_client(
                url, http_client=client, keep_open_on_network_error=True, **bound
            )
        yield await stack.enter_async_context(opened)
