"""`tercel run`: one request."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from tercel.agent import Refusal
from tercel.cli._command import BLOCKED, JsonFlag
from tercel.cli._conversation import APPROVAL_PROMPT, Conversation, read_answer
from tercel.cli._daemon import DaemonOptions
from tercel.cli._display import show_explanations, showing_trace
from tercel.cli._options import RouterOptions
from tercel.cli._setup import Setup, TurnOptions
from tercel.cli._streams import read_stdin
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.routing import CUT_ANSWER, Decision, format_call

_UNANSWERED = ErrorInfo(
    "E_APPROVAL",
    "a call needs approval, and there is no terminal to ask at.",
    'run it at a terminal, or pipe the request and then "y" into "tercel chat".',
)


def run(
    *,
    terminal: Terminal,
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="TEXT", help='The request, in quotes. Without it, or as "-", stdin.'
        ),
    ] = None,
    turn: TurnOptions,
    options: RouterOptions,
    remote: DaemonOptions,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the calls, and run none of them.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn one request into calls, and run them."""
    setup = Setup(turn, options, remote)
    request = _read_request(text)
    if dry_run:
        with showing_trace(terminal, turn.trace):
            decision = setup.decide(request)
        if turn.explain and not terminal.json:
            show_explanations(terminal, [decision.explanation], decision.confidence)
        error, was_blocked = _show_decision(terminal, decision), isinstance(decision, Refusal)
    else:
        with setup.conversation(terminal) as conversation:
            error = _take_turn(conversation, request)
        was_blocked = conversation.was_blocked
    if error:
        raise typer.Exit(1)
    if was_blocked:
        raise typer.Exit(BLOCKED)


def _take_turn(conversation: Conversation, request: str) -> ErrorInfo | None:
    terminal, result = conversation.terminal, conversation.say(request)
    while conversation.is_paused:
        if terminal.json or not sys.stdin.isatty():
            if not terminal.json:
                terminal.fail(_UNANSWERED)
            return _UNANSWERED
        terminal.note(APPROVAL_PROMPT, "yellow")  # `input` would put it among the results.
        result = conversation.answer(read_answer(sys.stdin.readline()) is True)
    return result.error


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
        status = "error" if error else "blocked" if isinstance(decision, Refusal) else "dry_run"
        terminal.print_json({"status": status, **asdict(decision), "error": error})
        return error
    terminal.print("\n".join(map(format_call, decision.calls)) or decision.text)
    if error:
        terminal.fail(error)
    return error
