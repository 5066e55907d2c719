"""A conversation at the terminal: its history, and the question that waits for an answer."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from tercel.agent import Agent, AgentEvent, AgentResult
from tercel.cli._terminal import Terminal
from tercel.cli._trace import showing_trace
from tercel.cli._turn import show_turn
from tercel.messages import Message

APPROVAL_PROMPT = "[y/N] "

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": False}


def read_answer(line: str) -> bool | None:
    """Whether `line` approves; `None` if it is neither a yes nor a no."""
    return _ANSWERS.get(line.strip().lower())


@dataclass
class Conversation:
    terminal: Terminal
    agent: Agent
    explain: bool = False
    trace: bool = False
    _history: list[Message] = field(default_factory=list)
    _paused: dict[str, Any] | None = None

    @property
    def is_paused(self) -> bool:
        return self._paused is not None

    def forget(self) -> None:
        self._history, self._paused = [], None

    def say(self, request: str) -> AgentResult:
        """Take a turn. Calls that waited for approval are dropped."""
        return self._show(self.agent.stream(request, history=self._history))

    def answer(self, approved: bool) -> AgentResult:
        return self._show(self.agent._resume(self._paused or {}, approved, None))

    def _show(self, events: Generator[AgentEvent, None, object]) -> AgentResult:
        self._paused = None  # An approval that is interrupted must not be given twice.
        previews = self.agent.max_steps > 1
        with showing_trace(self.terminal, self.trace):
            result = show_turn(self.terminal, events, previews=previews, explain=self.explain)
        self._paused = result.paused
        # A turn that came to nothing is left out, so that it cannot spoil the next one.
        if result.calls or (result.text and not result.paused):
            self._history = result.messages
        return result
