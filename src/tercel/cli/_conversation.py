"""A conversation at the terminal: showing each turn as it happens, and keeping its history."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import Any

from tercel._runtime import spawn
from tercel.agent import (
    AgentEvent,
    AgentResult,
    CallFinished,
    CallStarted,
    Progress,
    RunFinished,
    answers_for,
    is_vetoed,
    open_run,
    read_paused,
)
from tercel.cli._options import TurnOptions, require_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta, ToolCall
from tercel.routing import Explanation, format_call
from tercel.tools import render_result
from tercel.tracing import recording_to
from tercel.wire import unsaid

Events = Generator[AgentEvent, None, object]

_PREVIEW_CHARS = 200
_DETAILS = {
    "tercel.final_action": "{}",
    "tercel.decision.kind": "{}",
    "tercel.verdict.action": "{}",
    "tercel.verdict.reason": "({})",
    "tercel.confidence": "confidence {:.2f}",
    "gen_ai.usage.input_tokens": "{} tokens in",
    "gen_ai.usage.cache_read.input_tokens": "({} cached)",
    "gen_ai.usage.output_tokens": "{} out",
    "error.type": "failed: {}",
}


class Conversation(ABC):
    """Shows each turn in the same way, wherever it is taken.

    Calls go to stderr; the answer, or else the last results, to stdout.

    Attributes:
        paused: the run that waits for approval.
        session_id: what the conversation is stored as, if it is.
        was_blocked: a guard has stopped something, or a call was not approved, in any turn so far.
            A model may well go on to answer after that, so the last status does not tell.
        is_guarded: there are output orbitals, so calls are shown without their unchecked values.
    """

    def __init__(self, terminal: Terminal, options: TurnOptions, steps: int) -> None:
        self.terminal, self.options, self.steps = terminal, options, steps
        self.paused: dict[str, Any] | None = None
        self.session_id: str | None = None
        self.was_blocked = self.is_guarded = self._has_turn = False

    def prepare(self) -> None:  # noqa: B027 - a daemon is ready
        """Start to load what a turn will need, while the user types."""

    def forget(self) -> None:
        self.was_blocked |= bool(self.paused)
        self.paused, self.session_id, self._has_turn = None, None, False

    def say(self, request: str) -> AgentResult:
        """Take a turn. Calls that waited for approval are dropped."""
        self.was_blocked |= bool(self.paused)
        return self._take(self._start(request))

    def answer(self, approved: bool) -> AgentResult:
        return self._take(self._resume(self.paused or {}, approved))

    def mark(self, correction: str | None) -> None:
        """Store the last request as a case, with the calls that it made or the `correction`."""
        if not self._has_turn:
            raise TercelConfigError("there is no decision to mark.", hint="make a request first.")
        shown = "; ".join(map(self._format, self._mark(correction)))
        self.terminal.note(f"Saved as a case: {shown or 'no call'}")

    @abstractmethod
    def _mark(self, correction: str | None) -> list[ToolCall]: ...

    @abstractmethod
    def _start(self, request: str) -> Events: ...

    @abstractmethod
    def _resume(self, paused: dict[str, Any], approved: bool) -> Events: ...

    def _take(self, events: Events) -> AgentResult:
        self.paused, self._has_turn = None, False  # An approval must not be given twice.
        with showing_trace(self.terminal, self.options.trace), closing(events):
            result = self._show(events)
        self.paused, self._has_turn = result.paused, True
        self.was_blocked |= result.status == "blocked" or any(map(is_vetoed, result.calls))
        return result

    def _show(self, events: Events) -> AgentResult:
        terminal, previews, streamed = self.terminal, self.steps > 1, ""
        for event in events:
            match event:
                case TextDelta(text) if not terminal.json:
                    streamed += text
                    terminal.write(text)
                case CallStarted(call, vetoed=vetoed):
                    streamed, lead = "", "blocked:" if vetoed else ">"
                    terminal.note(f"{lead} {self._format(call)}", "yellow" if vetoed else "cyan")
                case CallFinished(call) if previews and not self.is_guarded:
                    terminal.note(f"  {' '.join(render_result(call, _PREVIEW_CHARS).split())}")
                case RunFinished():
                    result = event.result
        if terminal.json:
            terminal.print_json(result.to_dict())
            return result
        terminal.end_line()
        if self.options.explain:
            explain(terminal, result.explanations, result.confidence)
        if result.status == "approval":
            terminal.note(result.text, "yellow")
        elif unsaid(streamed, result.text):
            terminal.print(result.text)
        unseen = [] if previews or self.is_guarded else [call.error for call in result.calls]
        for error in dict.fromkeys(filter(None, [*unseen, result.error])):
            if error.code != "E_BLOCKED":
                terminal.fail(error)
        return result

    def _format(self, call: ToolCall) -> str:
        return f"{call.name}(…)" if self.is_guarded else format_call(call)


class LocalConversation(Conversation):
    def __init__(self, terminal: Terminal, options: TurnOptions) -> None:
        agent = options.open()
        require_runnable(agent.tools)
        super().__init__(terminal, options, agent.max_steps)
        self.is_guarded, self._agent = agent.engine.enforces("output"), agent
        self._history: list[Message] = []
        self._progress, self._first = Progress([]), 0  # The last turn, and where its request is.
        self._blocked: set[int] = set()  # Where in the history a guard stopped a turn.

    def prepare(self) -> None:
        # If it fails, so will the first turn, which says why.
        spawn(lambda: self._agent.router.prepare(self._agent.engine.tools))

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
        return mark_turn(turns, self._agent.tools, correction, guards_output=self.is_guarded)

    def _start(self, request: str) -> Events:
        self._progress, self._first = Progress([*self._history]), len(self._history)
        self._blocked.discard(self._first)
        return (yield from open_run(self._agent, self._progress, {}).begin(request))

    def _resume(self, paused: dict[str, Any], approved: bool) -> Events:
        # It needs no journal: `paused` never leaves this object, which answers it once.
        self._progress, saved = read_paused(paused, self._agent.tools)
        run = open_run(self._agent, self._progress, {}, saved)
        return (yield from run.resume(answers_for(paused, approved)))

    def _take(self, events: Events) -> AgentResult:
        """A turn that came to nothing is left out, so that it cannot spoil the next one."""
        try:
            result = super()._take(events)
        finally:
            if self._progress.calls:  # Also if it was stopped, or the next would make them again.
                self._history = self._progress.messages
        if result.status == "blocked":
            self._blocked.add(self._first)
        if result.text and not result.paused:
            self._history = result.messages
        return result


def explain(
    terminal: Terminal, explanations: Iterable[Explanation | None], confidence: float | None
) -> None:
    for explanation in filter(None, explanations):
        terminal.note(str(explanation))
    terminal.note(f"confidence: {'unknown' if confidence is None else f'{confidence:.2f}'}")


@contextmanager
def showing_trace(terminal: Terminal, wanted: bool) -> Iterator[None]:
    """Print the spans of the enclosed code when it ends. They stay in this process."""
    if not wanted:
        yield
        return
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    provider, exporter = TracerProvider(ALWAYS_ON, shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    try:
        with recording_to(provider):
            yield
    finally:
        spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time or 0)
        known, children = {span.context.span_id for span in spans}, defaultdict(list)
        for span in spans:
            parent = span.parent.span_id if span.parent else None
            children[parent if parent in known else None].append(span)

        def show(parent: int | None, indent: str) -> None:
            for span in children[parent]:
                ms = ((span.end_time or 0) - (span.start_time or 0)) / 1e6
                labels = span.attributes or {}
                told = (form.format(labels[key]) for key, form in _DETAILS.items() if key in labels)
                terminal.note(f"{ms:9.1f} ms  {indent}{span.name}  {' '.join(told)}".rstrip())
                show(span.context.span_id, indent + "  ")

        show(None, "")
