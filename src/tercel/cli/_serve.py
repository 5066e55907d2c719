"""`tercel serve`: the daemon."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Annotated
from urllib.parse import quote

import typer

from tercel.cli._memory import DatabaseUrl
from tercel.cli._options import AgentOptions, RouterOptions
from tercel.cli._terminal import Terminal

_STEPS = 4


def serve(
    *,
    terminal: Terminal,
    built: AgentOptions,
    options: RouterOptions,
    memory: Annotated[
        bool, typer.Option("--memory", help="Let the agent remember, recall and forget facts.")
    ] = False,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")
    ] = 4590,
    db: DatabaseUrl = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="By default HAWK_DAEMON_API_KEY, or else a new one."),
    ] = None,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="Let in every program on this machine.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name that a proxy serves it under. May be repeated."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="Turns that run at once.")
    ] = 4,
    max_queue: Annotated[
        int, typer.Option(min=0, metavar="N", help="Turns that may wait; more get a 429.")
    ] = 256,
    drain: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long turns may go on after SIGTERM.")
    ] = 30,
) -> None:
    """Keep the model warm, and serve an agent over HTTP."""
    built.check(memory, options.given)
    from tercel.daemon import create_app, listen, run
    from tercel.memory import Memory
    from tercel.storage import Database

    if api_key is None and not no_key:
        api_key = os.environ.get("HAWK_DAEMON_API_KEY", "").strip() or None
    with listen(host, port, keyless=no_key) as listener, ExitStack() as cleanup:
        database = cleanup.enter_context(Database(db)) if memory else db
        facts = Memory(database) if memory else None
        app = create_app(
            cleanup.enter_context(built.open(options, _STEPS, facts)),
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
