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
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

import anyio
import httpx2
from mcp import Client, MCPError, stdio_client, types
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
_KEEPER = str(Path(__file__).with_name("_keeper.py"))

_log = logging.getLogger("tercel.mcp")


class ServerError(Exception):
    """A call got no result."""


class ToolError(Exception):
    """The server says that the call failed."""


class Listing(NamedTuple):
    """A server's tools as it sent them, and the names of those that the protocol forbids."""

    entries: list[Any]
    forbidden: set[str]


class Connection:
    def __init__(self, spec: ServerSpec, timeout_seconds: float, start_seconds: float) -> None:
        self.spec = spec
        self.timeout_seconds = spec.timeout_seconds or timeout_seconds
        self.label = f"the MCP server {show(spec.name)}"
        self._start_seconds = start_seconds
        self._mode = "legacy" if isinstance(spec.place, Endpoint) and spec.place.is_sse else "auto"
        self._links: list[_Link] = []  # The present one is last.
        self._is_closed = False

    async def start(self) -> Listing | ErrorInfo:
        try:
            return (await self._ready(self._mode)).listing
        except TercelError as error:
            return error.info

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        deadline = anyio.current_time() + self.timeout_seconds
        try:
            link = await self._ready(self._mode)
        except TercelError as error:
            raise ServerError(f"{error.message} The call was not made.") from None
        link.calls += 1
        try:
            # Not `client.call_tool`, which sends a call again after some replies.
            result = await link.client.session.call_tool(name, arguments, allow_input_required=True)
        except asyncio.CancelledError:
            if link.check is None and not link.is_over:
                link.check = asyncio.create_task(self._check(link, deadline))
            raise
        except Exception as error:
            raise ServerError(self._explain_call(link, error)) from None
        finally:
            link.calls -= 1
            if link.is_over and not link.calls:
                link.end()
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
        await asyncio.gather(*(link.task for link in self._links))

    async def _ready(self, mode: str) -> _Link:
        """The present link, or a new one. A start outlasts a caller that gives up on it."""
        is_program = isinstance(self.spec.place, Program)
        if self._links and (check := self._links[-1].check):
            await asyncio.shield(check)
        if self._is_closed:
            raise self._unusable("its `with` block has ended")
        if not self._links or self._links[-1].is_over:
            live = [link for link in self._links if not link.task.done()]
            before = live if is_program else ()  # The last process may hold a port or a lock.
            self._links = [*live, _Link(self.spec.place, mode, self._start_seconds, before)]
        link = self._links[-1]
        if (failure := await asyncio.shield(link.started)) is None:
            self._mode = link.mode
            return link
        if is_program and isinstance(failure, ConnectionClosedError) and link.mode != "legacy":
            # Some older servers exit at the question of which protocol they speak.
            return await self._ready("legacy")
        raise self._explain_start(link, failure)

    async def _check(self, link: _Link, deadline: float) -> None:
        """After a call was given up, tell a slow tool from a server that is stuck for good."""
        try:
            with anyio.fail_after(max(deadline - anyio.current_time(), 0) + _PATIENCE_SECONDS):
                await link.client.session.list_tools()
        except Exception as error:
            if not link.is_over and type(error) is not MCPError:  # Even a refusal is an answer.
                _log.warning("%s no longer answers, and is given a new start.", self.label)
                link.end()
        finally:
            link.check = None

    def _explain_start(self, link: _Link, error: BaseException) -> TercelError:
        if isinstance(error, TercelError):
            return self._unusable(error.message, error.hint)
        if isinstance(error, TimeoutError):
            return self._unusable(f"it was not ready within {self._start_seconds:g} s")
        if link.status >= 300:
            return self._unusable(f"it answered HTTP {link.status}", _STATUS_HINTS.get(link.status))
        if isinstance(error.__cause__, httpx2.RequestError):
            error = error.__cause__
        if isinstance(error, ConnectionClosedError):
            return self._unusable("it exited" if isinstance(link.place, Program) else "it hung up")
        return self._unusable(self._quote(describe_exception(error)))

    def _unusable(self, reason: str, hint: str | None = None) -> TercelError:
        message = f"{self.label} cannot be used: {reason.rstrip('.')}."
        return TercelError(message, code="E_MCP_SERVER", hint=hint or _DISABLE)

    def _explain_call(self, link: _Link, error: Exception) -> str:
        is_lost = isinstance(error, ConnectionClosedError)
        # Servers that have forgotten a session do not all say so with the 404 that they should.
        if is_lost or isinstance(error, SessionNotFoundError) or link.status >= 400:
            link.is_over = True
        if is_lost and link.status < 400:
            return f"{self.label} was lost during the call, which may have had its effect."
        status = f" with HTTP {link.status}" if link.status >= 400 else ""
        said = error.message if isinstance(error, MCPError) else describe_exception(error)
        return f"{self.label} failed the call{status}: {self._quote(said)}"

    def _quote(self, text: str) -> str:
        return redact(text, self.spec.secrets) if self.spec.secrets else text


class _Link:
    """One life of a server, which starts once those `before` it have ended.

    Attributes:
        started: gives `None` once there are a `client` and a `listing`, or else the failure.
        is_over: it takes no more calls.
        status: the HTTP status of the latest message sent, which the SDK's errors leave out.
    """

    client: Client
    listing: Listing

    def __init__(
        self, place: Program | Endpoint, mode: str, seconds: float, before: Sequence[_Link]
    ) -> None:
        self.place, self.mode = place, mode
        self.is_over, self.calls, self.status = False, 0, 0
        self.check: asyncio.Task[None] | None = None
        self.started = asyncio.Future[BaseException | None]()
        self._scope = anyio.CancelScope()
        self.task: asyncio.Task[None] = asyncio.create_task(self._hold(seconds, before))

    def end(self) -> None:
        self.is_over = True
        self._scope.cancel()

    async def _hold(self, seconds: float, before: Sequence[_Link]) -> None:
        """The SDK's client must be entered and left by one task, so this one lasts as it does."""
        await asyncio.gather(*(link.task for link in before))
        failure: BaseException = ConnectionClosedError(types.CONNECTION_CLOSED, "closed")
        self._scope.deadline = deadline = anyio.current_time() + seconds
        try:
            with self._scope:
                async with Client(
                    self._streams(),
                    mode=self.mode,
                    client_info=types.Implementation(name="tercel", version=__version__),
                    middleware=[set_aside],
                    validate_tool_results=False,
                ) as client:
                    self.client, self.listing = client, await _list_tools(client)
                    self._scope.deadline = math.inf
                    self.started.set_result(None)
                    await anyio.sleep_forever()
            if anyio.current_time() >= deadline:
                failure = TimeoutError()
        except Exception as error:
            failure = error
            while isinstance(failure, BaseExceptionGroup):
                failure = failure.exceptions[0]
        finally:
            self.is_over = True
            if not self.started.done():
                self.started.set_result(failure)

    @asynccontextmanager
    async def _streams(self) -> AsyncIterator[tuple[Any, Any]]:
        """Ends the link when the server hangs up. The SDK would only fail the next call."""
        sender, receiver = anyio.create_memory_object_stream[Any]()

        async def forward(source: Any) -> None:
            with sender, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                async for message in source:
                    await sender.send(message)
            self.end()

        async with sender, receiver, AsyncExitStack() as stack:
            place = self.place
            opened = _stdio(place) if isinstance(place, Program) else await self._http(place, stack)
            async with opened as (source, sink), anyio.create_task_group() as tasks:
                tasks.start_soon(forward, source)
                yield receiver, sink
                tasks.cancel_scope.cancel()

    async def _http(self, endpoint: Endpoint, stack: AsyncExitStack) -> Any:
        async def note(response: httpx2.Response) -> None:
            if endpoint.is_sse or response.request.method == "POST":
                self.status = response.status_code
            if endpoint.is_sse and response.is_error:
                self.end()  # The SDK would leave the request waiting for ever.

        client = open_client(
            httpx2.AsyncClient,
            endpoint.address,
            headers=endpoint.headers,
            auth=endpoint.address.credentials,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            event_hooks={"response": [note]},
        )
        url = endpoint.address.origin + endpoint.target
        options: dict[str, Any] = {"max_sse_event_size": DEFAULT_MAX_REPLY_BYTES}
        if endpoint.is_sse:
            return sse_client(url, httpx_client_factory=lambda *_, **__: client, **options)
        options["http_client"] = await stack.enter_async_context(client)
        return streamable_http_client(url, keep_open_on_network_error=True, **options)


async def _list_tools(client: Client) -> Listing:
    listing, cursors = Listing([], set()), list[str | None]([None])
    while len(listing.entries) <= DEFAULT_LIMITS.max_tools:
        try:
            params = types.PaginatedRequestParams(cursor=cursors[-1])
            page = await client.session.list_tools(params=params)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND:  # It has only resources or prompts.
                return listing
            raise
        entries = as_list(original(page).get("tools"))
        listing.entries.extend(entries)
        listing.forbidden.update({*map(name_of, entries)} - {tool.name for tool in page.tools})
        if not (cursor := original(page).get("nextCursor")) or str(cursor) in cursors:
            return listing
        cursors.append(str(cursor))
    raise TercelError(f"it lists more than {DEFAULT_LIMITS.max_tools} tools")


def _stdio(program: Program) -> Any:
    command, folder = program.command, Path(program.cwd or ".")
    if not folder.is_dir():
        raise TercelConfigError(f'its "cwd", {folder}, is not a folder')
    if os.name == "posix":
        path = str(folder.absolute() / command) if os.sep in command else command
        if not shutil.which(path, path=(program.env or {}).get("PATH")):
            raise TercelConfigError(
                f'its "command", {show(command)}, is not a program that can be found',
                hint="install it, or give its full path.",
            )
        args = ["-I", "-S", _KEEPER, str(os.getpid()), command, *program.args]
        program = program.model_copy(update={"command": sys.executable, "args": args})
    # `None` is this process's own stderr. In a notebook, `sys.stderr` is not a file.
    return stdio_client(program, errlog=cast(TextIO, None))
