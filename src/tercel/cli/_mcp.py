"""`tercel mcp`: tools for MCP clients."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tercel import guards
from tercel.agent import Agent
from tercel.cli._command import from_variable
from tercel.cli._memory import Place
from tercel.cli._options import (
    AgentOptions,
    AgentSpec,
    Ask,
    ToolFiles,
    load_named,
    load_registry,
    require_runnable,
)
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.models import DEFAULT_MODEL
from tercel.tools import Registry

if TYPE_CHECKING:
    from mcp.server import Server
    from starlette.types import Receive, Scope, Send

_DRAIN_SECONDS = 5


def serve_mcp(
    *,
    terminal: Terminal,
    tools: ToolFiles = None,
    agent: AgentSpec = None,
    memory: Annotated[
        bool, typer.Option("--memory", help="Serve the tools of the memory in --db and --scope.")
    ] = False,
    place: Place,
    ask: Ask = False,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve HTTP on loopback; 0 is any port."),
    ] = None,
    api_key: Annotated[
        str | None, from_variable("--api-key", "KEY", "TERCEL_MCP_KEY", "For HTTP; by default new.")
    ] = None,
) -> None:
    """Serve tools to MCP clients, on stdin and stdout. No model is loaded."""
    from tercel.mcp import create_server, serve_stdio

    if place.scope is not None and not memory:
        raise TercelConfigError("--scope is of no use without --memory.")
    AgentOptions(tools, agent=agent, ask=ask).check(memory)
    if agent:
        if not isinstance(source := load_named(agent), Agent | guards.Atom):
            kind = type(source).__name__
            raise TercelConfigError(f'"{agent}" is a {kind}, not an Agent or an Atom.')
    elif tools or memory:
        remembering = place.open().tools(graph=True) if memory else []
        offered = require_runnable(Registry([*load_registry(tools), *remembering]))
        source = Agent(offered, model=DEFAULT_MODEL, call_orbitals=[guards.ask()] if ask else [])
    else:
        hint = "write tercel mcp --tools FILE.py, or --memory."
        raise TercelConfigError("no tools were given.", hint=hint)
    server = create_server(source)
    if port is not None:
        _serve_http(terminal, server, port, api_key)
        return
    if isinstance(wire := terminal.stdout, io.TextIOWrapper):
        wire.reconfigure(encoding="utf-8", newline="\n")
    serve_stdio(server, stdout=wire)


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
            await error.response(scope)(scope, receive, send)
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
