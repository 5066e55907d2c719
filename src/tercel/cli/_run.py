"""`tercel run`: one request."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from tercel.cli._command import JsonFlag
from tercel.cli._options import Explain, RouterOptions, Steps, ToolFiles, load_registry
from tercel.cli._streams import read_stdin
from tercel.cli._terminal import Terminal
from tercel.cli._turn import show_explanations, show_turn
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.routing import Decision
from tercel.routing._decision import CUT_ANSWER
from tercel.routing._syntax import format_call


def run(
    *,
    terminal: Terminal,
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="TEXT", help='The request, in quotes. Without it, or as "-", stdin.'
        ),
    ] = None,
    tools: ToolFiles = None,
    options: RouterOptions,
    steps: Steps = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the calls, and run none of them.")
    ] = False,
    explain: Explain = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn one request into calls, and run them."""
    request = _read_request(text)
    registry = load_registry(tools)
    if dry_run:
        decision = options.router().decide(request, registry, chain=steps > 1)
        if explain and not terminal.json:
            show_explanations(terminal, [decision.explanation], decision.confidence)
        error = _show_decision(terminal, decision)
    else:
        error = show_turn(terminal, options.agent(registry, steps), request, explain=explain).error
    if error:
        raise typer.Exit(1)


def _read_request(text: str | None) -> str:
    if text == "-" or (text is None and not sys.stdin.isatty()):
        text = read_stdin()
    if not text or not text.strip():
        raise TercelConfigError(
            "the request is empty.",
            hint='write tercel run "your request" --tools FILE.py, or pipe the request in.',
        )
    with suppress(UnicodeError):  # Under an ASCII locale, a UTF-8 argument arrives as escapes.
        text = text.encode(errors="surrogateescape").decode()
    return text.strip()


def _show_decision(terminal: Terminal, decision: Decision) -> ErrorInfo | None:
    error = CUT_ANSWER if decision.truncated else None
    if terminal.json:
        status = "error" if error else "dry_run"
        terminal.print_json({"status": status, **asdict(decision), "error": error})
        return error
    terminal.print("\n".join(map(format_call, decision.calls)) or decision.text)
    if error:
        terminal.fail(error)
    return error
