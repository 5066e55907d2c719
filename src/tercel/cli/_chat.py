"""`tercel chat`: a conversation, typed or piped."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Annotated

import typer

from tercel.agent import AgentResult
from tercel.cli._command import BLOCKED, JsonFlag
from tercel.cli._conversation import APPROVAL_PROMPT, Conversation, read_answer
from tercel.cli._daemon import DaemonOptions
from tercel.cli._options import RouterOptions
from tercel.cli._setup import Setup, TurnOptions
from tercel.cli._streams import read_stdin_lines
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError, TercelError

_LEAVING = f"{'Ctrl-Z and Enter' if sys.platform == 'win32' else 'Ctrl-D'} or /exit leaves."
_WRONG = '/wrong name(city="Oslo") or /wrong none'
_HELP = (
    f"/right saves the last decision as a case, and {_WRONG} corrects it.\n"
    f"/clear forgets the conversation, Ctrl-C stops a turn, and {_LEAVING}"
)
_TOO_LONG = ("E_CONTEXT_OVERFLOW", "E_LIMIT")


def chat(
    *,
    terminal: Terminal,
    turn: TurnOptions,
    options: RouterOptions,
    remote: DaemonOptions,
    session: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with a session that the daemon stores.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Hold a conversation, one request a line.

    /right and /wrong mark a decision, /clear forgets the conversation, and /exit leaves.
    """
    with Setup(turn, options, remote, session).conversation(terminal) as conversation:
        try:
            _converse(conversation)
        finally:
            if conversation.session_id:
                terminal.note(f"To go on from here, add --session {conversation.session_id}")


def _converse(conversation: Conversation) -> None:
    terminal = conversation.terminal
    typed, has_failed = sys.stdin.isatty(), False
    if typed:
        terminal.note(_HELP)
        conversation.prepare()
    with closing(_typed_lines(conversation) if typed else read_stdin_lines()) as lines:
        for line in map(str.strip, lines):
            if line in ("/exit", "/quit"):
                break
            if line.partition(" ")[0] in ("/right", "/wrong"):
                has_failed |= not _mark(conversation, line)
                continue
            try:
                result = _hear(conversation, line)
            except KeyboardInterrupt as stop:
                # Whoever stops a script does not want the rest of it run.
                if not typed or _cut_an_import(stop):
                    raise
                terminal.note("Stopped.")
                continue
            if result and result.error:
                has_failed = True
                if result.error.code in _TOO_LONG and len(result.messages) > 1:
                    terminal.note("Type /clear to forget the conversation and go on.", "yellow")
    if (has_failed or conversation.is_paused) and not typed:
        raise typer.Exit(1)
    if conversation.was_blocked and not typed:
        raise typer.Exit(BLOCKED)


def _cut_an_import(stop: KeyboardInterrupt) -> bool:
    """A package such as numpy cannot be imported again after that, so no later turn would work."""
    frames = traceback.walk_tb(stop.__traceback__)
    return any(frame.f_code.co_name == "<module>" for frame, _ in frames)


def _mark(conversation: Conversation, line: str) -> bool:
    command, _, correction = line.partition(" ")
    try:
        if (command == "/wrong") != bool(correction):
            raise TercelConfigError(f"write /right alone, {_WRONG}.", code="E_USAGE")
        conversation.mark(correction or None)
    except TercelError as error:
        conversation.terminal.fail(error.info)
        return False
    return True


def _hear(conversation: Conversation, line: str) -> AgentResult | None:
    terminal = conversation.terminal
    if conversation.is_paused and (approved := read_answer(line)) is not None:
        return conversation.answer(approved)
    if line == "/clear":
        conversation.forget()
        terminal.note("The conversation is forgotten.")
    elif line == "/help":
        terminal.note(_HELP)
    elif line:
        if conversation.is_paused:
            terminal.note("Not approved; taking that as a new request.", "yellow")
        return conversation.say(line)
    return None


def _typed_lines(conversation: Conversation) -> Generator[str, None, None]:
    terminal = conversation.terminal
    with suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` editing and recall

    while True:
        try:
            with terminal.prompting():
                line = input(APPROVAL_PROMPT if conversation.is_paused else ">>> ")
            yield line
        except KeyboardInterrupt:
            terminal.note(f"\n{_LEAVING}")
        except UnicodeError:
            terminal.note("That line is not in this terminal's encoding.", "yellow")
        except EOFError:
            terminal.note("")
            return
