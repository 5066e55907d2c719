"""`tercel chat`: a conversation, typed or piped."""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field

import typer

from tercel.agent import Agent
from tercel.cli._command import JsonFlag
from tercel.cli._options import Explain, RouterOptions, Steps, ToolFiles, load_registry
from tercel.cli._streams import read_stdin_lines
from tercel.cli._terminal import Terminal
from tercel.cli._turn import show_turn
from tercel.messages import Message

_HELP = "/clear forgets the conversation, Ctrl-C stops a turn, and Ctrl-D or /exit leaves."
_TOO_LONG = ("E_CONTEXT_OVERFLOW", "E_LIMIT")


def chat(
    *,
    terminal: Terminal,
    tools: ToolFiles = None,
    options: RouterOptions,
    steps: Steps = 1,
    explain: Explain = False,
    as_json: JsonFlag = False,
) -> None:
    """Hold a conversation, one request a line.

    /clear forgets the conversation, Ctrl-C stops a turn, and Ctrl-D or /exit leaves.
    """
    conversation = _Conversation(terminal, options.agent(load_registry(tools), steps), explain)
    typed = sys.stdin.isatty()
    if typed:
        terminal.note(_HELP)
    with closing(_typed_lines(terminal) if typed else read_stdin_lines()) as lines:
        for line in filter(None, map(str.strip, lines)):
            if line in ("/exit", "/quit"):
                break
            try:
                conversation.hear(line)
            except KeyboardInterrupt:
                if not typed:  # Whoever stops a script does not want the rest of it run.
                    raise
                terminal.note("Stopped.")
    if conversation.has_failed and not typed:
        raise typer.Exit(1)


@dataclass
class _Conversation:
    terminal: Terminal
    agent: Agent
    explain: bool
    history: list[Message] = field(default_factory=list)
    has_failed: bool = False

    def hear(self, line: str) -> None:
        if line == "/clear":
            self.history = []
            self.terminal.note("The conversation is forgotten.")
        elif line == "/help":
            self.terminal.note(_HELP)
        else:
            self._take_turn(line)

    def _take_turn(self, request: str) -> None:
        result = show_turn(self.terminal, self.agent, request, self.history, explain=self.explain)
        # A turn that came to nothing is left out, so that it cannot spoil the next one.
        if result.calls or result.text:
            self.history = result.messages
        if result.error:
            self.has_failed = True
            if result.error.code in _TOO_LONG and self.history:
                self.terminal.note("Type /clear to forget the conversation and go on.", "yellow")


def _typed_lines(terminal: Terminal) -> Generator[str, None, None]:
    with suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` editing and recall

    while True:
        try:
            yield input(">>> ")
        except KeyboardInterrupt:
            terminal.note("\nCtrl-D or /exit leaves.")
        except UnicodeError:
            terminal.note("That line is not in this terminal's encoding.", "yellow")
        except EOFError:
            terminal.note("")
            return
