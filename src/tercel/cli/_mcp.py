"""`tercel mcp`: tools for MCP clients."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tercel.agent import Agent
from tercel.cli._command import unless_blank
from tercel.cli._memory import Place
from tercel.cli._options import Ask, RouterOptions, ToolFiles, load_registry
from tercel.cli._own_agent import load_named, refuse_settings
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.guards import Atom
from tercel.models import DEFAULT_MODEL
from tercel.tools import Registry, Tool

if TYPE_CHECKING:
    from mcp.server import Server
    from starlette.types import Receive, Scope, Send

_DRAIN_SECONDS = 5


def serve_mcp(
    *,
    terminal: Terminal,
    tools: ToolFiles = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="Serve this Agent's or Atom's tools and guards."),
    ] = None,
    memory: Annotated[
        bool, typer.Option("--memory", help="Serve the tools of the memory in --db and --scope.")
    ] = False,
    place: Place,
    ask: Ask = False,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help="Serve HTTP on loopback. 0 takes any free port."
        ),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="TERCEL_MCP_KEY",
            callback=unless_blank,
            help="The key for HTTP; by default a new one.",
        ),
    ] = None,
) -> None:
    """Serve tools to MCP clients, on stdin and stdout. No model is loaded."""
    from tercel.mcp import create_server, serve_stdio

    if place.scope is not None and not memory:
        raise TercelConfigError("--scope is of no use without --memory.")
    remembering = place.open().tools(graph=True) if memory else []
    server = create_server(_choose(tools, remembering, agent, ask))
    if port is not None:
        _serve_http(terminal, server, port, api_key)
        return
    if isinstance(wire := terminal.stdout, io.TextIOWrapper):
        wire.reconfigure(encoding="utf-8", newline="\n")
    serve_stdio(server, stdout=wire)


def _choose(tools: ToolFiles, more: list[Tool], spec: str | None, ask: bool) -> Agent | Atom[Any]:
    if not spec:
        if not (tools or more):
            raise TercelConfigError(
                "no tools were given.", hint="write tercel mcp --tools FILE.py, or --memory."
            )
        registry = Registry([*load_registry(tools), *more])
        return RouterOptions(model=DEFAULT_MODEL).agent(registry, ask=ask)
    refuse_settings(tools, more, ask)
    if not isinstance(found := load_named(spec), Agent | Atom):
        raise TercelConfigError(f'"{spec}" is a {type(found).__name__}, not an Agent or an Atom.')
    return found


def _serve_http(terminal: Terminal, server: Server[Any], port: int, api_key: str | None) -> None:
    import uvicorn
    from starlette.datastructures import Headers

    from tercel.daemon import Access, ApiError, listen, stopping_on_signals

    access, app = Access(api_key, keyless=False, hosts=()), server.streamable_http_app()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                access.check(scope, Headers(scope=scope))
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await app(scope, receive, send)

    http = uvicorn.Server(
        uvicorn.Config(
            guarded, log_config=None, ws="none", timeout_graceful_shutdown=_DRAIN_SECONDS
        )
    )
    with listen("127.0.0.1", port) as listener, stopping_on_signals(http):
        entry = {
            "type": "http",
            "url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp",
            "headers": {"Authorization": f"Bearer {access.key}"},
        }
        terminal.print_json({"mcpServers": {"tercel": entry}})
        http.run([listener])
