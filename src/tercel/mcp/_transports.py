"""The SDK's transports, set up for one server."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tercel.errors import TercelConfigError
from tercel.mcp._config import Endpoint, Program
from tercel.tools import show

Streams = tuple[Any, Any]

_KEEPER = str(Path(__file__).with_name("_keeper.py"))
_CONNECT_SECONDS = 10
_MAX_REPLY_BYTES = 32 << 20


@asynccontextmanager
async def open_transport(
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
        # Given a transport, the client ignores the proxy variables.
        direct = address.is_loopback and httpx2.AsyncHTTPTransport(verify=address.scheme == "https")
        return httpx2.AsyncClient(
            headers=endpoint.headers,
            auth=address.credentials,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            transport=direct or None,
            event_hooks={"response": [note]},
        )

    if endpoint.is_sse:
        async with sse_client(
            url, httpx_client_factory=new_client, max_sse_event_size=_MAX_REPLY_BYTES
        ) as streams:
            yield streams
        return
    async with (
        new_client() as client,
        streamable_http_client(
            url,
            http_client=client,
            max_sse_event_size=_MAX_REPLY_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams
