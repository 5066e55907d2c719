"""A conversation at the terminal: its history, and the question that waits for an answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import partial
from itertools import pairwise
from typing import Any

from tercel._runtime import spawn
from tercel.agent import (
    Agent,
    AgentEvent,
    AgentResult,
    Progress,
    answers_for,
    is_vetoed,
    open_run,
    read_paused,
)
from tercel.cli._display import show_turn, showing_trace
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall
from tercel.routing import format_call

APPROVAL_PROMPT = "[y/N] "

Events = Generator[AgentEvent, None, object]

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": False}


def read_answer(line: str) -> bool | None:
    """Whether `line` approves; `None` if it is neither a yes nor a no."""
    return _ANSWERS.get(line.strip().lower())


class Conversation(ABC):
    """Shows each turn in the same way, wherever it is taken.

    Attributes:
        was_blocked: a guard has stopped something, or a call was not approved, in any turn so far.
            A model may well go on to answer after that, so the last status does not tell.
    """

    def __init__(
        self, terminal: Terminal, steps: int, *, explain: bool = False, trace: bool = False
    ) -> None:
        self.terminal = terminal
        self.was_blocked = False
        self._previews = steps > 1
        self._is_guarded = False
        self._explain = explain
        self._trace = trace
        self._paused: dict[str, Any] | None = None
        self._has_turn = False

    @property
    def is_paused(self) -> bool:
        return self._paused is not None

    @property
    def session_id(self) -> str | None:
        """What the conversation is stored as, if it is."""
        return None

    def prepare(self) -> None:  # noqa: B027 - a daemon is ready
        """Start to load what a turn will need, while the user types."""

    def forget(self) -> None:
        self.was_blocked |= self.is_paused
        self._paused, self._has_turn = None, False

    def say(self, request: str) -> AgentResult:
        """Take a turn. Calls that waited for approval are dropped."""
        self.was_blocked |= self.is_paused
        return self._show(self._start(request))

    def answer(self, approved: bool) -> AgentResult:
        return self._show(self._resume(self._paused or {}, approved))

    def mark(self, correction: str | None) -> None:
        """Store the last request as a case, with the calls that it made or the `correction`."""
        if not self._has_turn:
            raise TercelConfigError("there is no decision to mark.", hint="make a request first.")
        calls = self._mark(correction)
        shown = [f"{one.name}(…)" if self._is_guarded else format_call(one) for one in calls]
        self.terminal.note(f"Saved as a case: {'; '.join(shown) or 'no call'}")

    @abstractmethod
    def _mark(self, correction: str | None) -> list[ToolCall]: ...

    @abstractmethod
    def _start(self, request: str) -> Events: ...

    @abstractmethod
    def _resume(self, paused: dict[str, Any], approved: bool) -> Events: ...

    def _show(self, events: Events) -> AgentResult:
        self._paused = None  # An approval that is interrupted must not be given twice.
        self._has_turn = False
        with showing_trace(self.terminal, self._trace):
            result = show_turn(
                self.terminal,
                events,
                previews=self._previews,
                is_guarded=self._is_guarded,
                explain=self._explain,
            )
        self._paused, self._has_turn = result.paused, True
        self.was_blocked |= result.status == "blocked" or any(map(is_vetoed, result.calls))
        return result


class LocalConversation(Conversation):
    def __init__(self, terminal: Terminal, agent: Agent, *, explain: bool, trace: bool) -> None:
        super().__init__(terminal, agent.max_steps, explain=explain, trace=trace)
        self._is_guarded = agent.engine.enforces("output")
        self._agent = agent
        self._history: list[Message] = []
        self._progress, self._first = Progress([]), 0  # The last turn, and where its request is.
        self._blocked: set[int] = set()  # Where in the history a guard stopped a turn.

    def prepare(self) -> None:
        # If it fails, so will the first turn, which says why.
        spawn(partial(self._agent.router.prepare, self._agent.engine.tools))

    def forget(self) -> None:
        super().forget()
        self._history, self._blocked = [], set()

    def _mark(self, correction: str | None) -> list[ToolCall]:
        from tercel.evals import PastTurn, mark_turn

        messages = self._progress.messages
        starts = [at for at, message in enumerate(messages) if message.role == "user"]
        if len(messages) == self._first:
            raise TercelConfigError("the last request failed before it was read.")
        spans = pairwise([*starts, len(messages)])
        turns = [PastTurn(messages[start:end], start in self._blocked) for start, end in spans]
        return mark_turn(turns, self._agent.tools, correction, guards_output=self._is_guarded)

    def _start(self, request: str) -> Events:
        self._progress, self._first = Progress([*self._history]), len(self._history)
        self._blocked.discard(self._first)
        return (yield from open_run(self._agent, self._progress, {}).begin(request))

    def _resume(self, paused: dict[str, Any], approved: bool) -> Events:
        # It needs no journal: `paused` never leaves this object, which answers it once.
        self._progress, saved = read_paused(paused, self._agent.tools)
        run = open_run(self._agent, self._progress, {}, saved)
        return (yield from run.resume(answers_for(paused, approved)))

    def _show(self, events: Events) -> AgentResult:
        """A turn that came to nothing is left out, so that it cannot spoil the next one."""
        try:
            result = super()._show(events)
        finally:
            if self._progress.calls:  # Also if it was stopped, or the next would make them again.
                self._history = self._progress.messages
        if result.status == "blocked":
            self._blocked.add(self._first)
        if result.text and not result.paused:
            self._history = result.messages
        return result
