"""`tercel serve`, the daemon, and `tercel mcp`, which serves tools to MCP clients."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from tercel import guards
from tercel.agent import Agent
from tercel.cli._app import flag, from_variable, option
from tercel.cli._memory import DATABASE, Place
from tercel.cli._options import (
    AGENT,
    ASK,
    TOOLS,
    AgentOptions,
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

_STEPS = 4
_MCP_DRAIN_SECONDS = 5


def serve(
    terminal: Terminal,
    built: AgentOptions,
    memory: bool = flag("--memory", "Let the agent remember, recall and forget facts."),
    host: str = option("ADDRESS", "Where to listen.", default="127.0.0.1"),
    port: int = option("N", "0 takes any free port.", default=4590, min=0, max=65535),
    db: str | None = DATABASE,
    api_key: str | None = option("KEY", "By default HAWK_DAEMON_API_KEY, or else a new one."),
    no_key: bool = flag("--no-key", "Let in every program on this machine."),
    allow_host: list[str] | None = option(
        "NAME", "A name that a proxy serves it under. May be repeated."
    ),
    concurrency: int = option("N", "Turns that run at once.", default=4, min=1),
    max_queue: int = option("N", "Turns that may wait; more get a 429.", default=256, min=0),
    drain: int = option("SECONDS", "How long turns may go on after SIGTERM.", default=30, min=0),
) -> None:
    """Keep the model warm, and serve an agent over HTTP."""
    from tercel.daemon import create_app, listen, run
    from tercel.memory import Memory
    from tercel.storage import Database

    if api_key is None and not no_key:
        api_key = os.environ.get("HAWK_DAEMON_API_KEY", "").strip() or None
    with listen(host, port, keyless=no_key) as listener:
        database = built.resources.enter_context(Database(db)) if memory else db
        app = create_app(
            built.open(_STEPS, Memory(database) if memory else None),
            database=database,
            api_key=api_key,
            keyless=no_key,
            allowed_hosts=allow_host or (),
            concurrency=concurrency,
            max_queue=max_queue,
        )

        def announce(url: str) -> None:
            daemon, key = app.state.daemon, app.state.api_key
            terminal.note(f"Serving {daemon.model}, with sessions in {daemon.database.name}")
            # A browser sends no fragment, so the key reaches no proxy's log.
            terminal.print(f"{url}/#key={quote(key, safe='')}" if key else f"{url}/")

        run(app, listener, drain, announce)


def serve_mcp(
    terminal: Terminal,
    place: Place,
    tools: list[Path] | None = TOOLS,
    agent: str | None = AGENT,
    memory: bool = flag("--memory", "Serve the tools of the memory in --db and --scope."),
    ask: bool = ASK,
    port: int | None = option("N", "Serve HTTP on loopback; 0 is any port.", min=0, max=65535),
    api_key: str | None = from_variable("TERCEL_MCP_KEY", "KEY", "For HTTP; by default new."),
) -> None:
    """Serve tools to MCP clients, on stdin and stdout. No model is loaded."""
    from tercel.mcp import create_server, serve_stdio

    if place.scope is not None and not memory:
        raise TercelConfigError("--scope is of no use without --memory.")
    if agent:
        if not isinstance(source := load_named(agent, tools, ask, memory), Agent | guards.Atom):
            kind = type(source).__name__
            raise TercelConfigError(f'"{agent}" is a {kind}, not an Agent or an Atom.')
    elif tools or memory:
        remembering = place.memory.tools(graph=True) if memory else []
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
            guarded, log_config=None, ws="none", timeout_graceful_shutdown=_MCP_DRAIN_SECONDS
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
