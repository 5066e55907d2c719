"""The state of one turn, and every change to it. No other file writes to a `TurnState`.

    started -> checking -> open <-> checking -> settled -> closed

The input check opens a turn, or settles it with an orbital's reply. While it is open, calls and
results are checked. A draft's check settles it, or leaves it open for another draft. A paused turn
is saved and closed, and loads as an open one. An error closes a turn in any phase.

The engine has no state of its own, so it serves many turns at once.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any, Literal, TypeVar

from tercel.errors import TercelConfigError
from tercel.guards._orbital import Annotations, OrbitalContext, Side
from tercel.guards._results import (
    CallDecision,
    FinalAction,
    OrbitalResult,
    OutputAttempt,
    OutputKind,
    Recorder,
    TurnReport,
    read_call,
    write_call,
)
from tercel.messages import CallResult, Message, MessageLike, ToolCall, as_messages
from tercel.tools import Tool, is_same_call, jsonable
from tercel.tracing import Span

T = TypeVar("T")
Phase = Literal["started", "checking", "open", "settled", "closed"]
Ending = Literal["paused", "answered"]
History = Iterable[MessageLike]
Notes = dict[str, Annotations]

_FORMAT_VERSION = 1


def new_id() -> str:
    return secrets.token_hex(16)


class Transcript:
    """A history that is sorted as it grows, so that many checks need not each read it again.

    Attributes:
        steps: what the call and result orbitals are shown.
        words: what the input and output orbitals are shown.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.steps: list[Message] = []
        self.words: list[Message] = []
        self.extend(messages)

    def extend(self, messages: Iterable[Message]) -> None:
        steps = [one for one in messages if one.role != "system"]
        self.steps += steps
        self.words += [one for one in steps if one.role != "tool" and not one.calls]

    def __iter__(self) -> Iterator[Message]:
        return iter(self.steps)


@dataclass
class Approval:
    """A request for approval. Models reuse ids, so it holds the call that it is about.

    Attributes:
        proposed: the call as the model made it.
        shown: the same after rewrites, which is what an approval lets run.
        is_taken: a check has acted on `answer`. Only a resumed turn checks a call twice, so until
            then another of this id, even an equal one, is a new call.
    """

    proposed: ToolCall
    shown: ToolCall
    answer: bool | None = None
    is_taken: bool = False


@dataclass(eq=False)
class TurnState:
    """A connector passes this back to the engine, reads its attributes, and may `save` it.

    The other methods are the engine's.

    Attributes:
        guidance: all that the turn's next model call should be given.
        action: how the settled `reply` came about, as the report's `final_action` will say.
        is_refusing: the model is to write a refusal. Offer it no tools: every call is vetoed.
        is_tainted: the conversation has held an untrusted result. See `Engine.start_turn`.
        untrusted: the names of untrusted tools that the atom does not know.
        call_annotations: what the call orbitals said of each call, by its id.
        checks: every result so far, to which a chain adds each of its own at once.
        report: set once the turn has ended.
        span: the turn's, for those of its model calls to name as their parent.
    """

    turn_id: str
    conversation_id: str
    _: KW_ONLY
    guidance: tuple[str, ...] = ()
    reply: str | None = None
    action: FinalAction | None = None
    is_refusing: bool = False
    is_tainted: bool = False
    untrusted: frozenset[str] = frozenset()
    call_annotations: dict[str, Notes] = field(default_factory=dict)
    checks: list[OrbitalResult] = field(default_factory=list)
    report: TurnReport | None = None
    span: Span = field(default_factory=Span)
    _phase: Phase = "started"
    _started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    _started: float = field(default_factory=time.perf_counter)
    _message: str | None = None
    _has_veto: bool = False
    _annotations: Notes = field(default_factory=dict)
    _drafts: list[str] = field(default_factory=list)
    _decisions: list[OutputKind] = field(default_factory=list)
    _done: list[ToolCall] = field(default_factory=list)
    # These are keyed by a call's id. `_calls` are the step's that have no result yet, in order.
    _calls: dict[str, ToolCall] = field(default_factory=dict)
    _questions: dict[str, Approval] = field(default_factory=dict)
    _after_failure: dict[str, str] = field(default_factory=dict)

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for a person's answer."""
        return tuple(one.shown for one in self._questions.values() if one.answer is None)

    @property
    def is_settled(self) -> bool:
        """Whether the turn has its reply, from an input orbital or past the output orbitals."""
        return self._phase == "settled"

    @property
    def can_finish(self) -> bool:
        """Whether it has a reply or calls to end on, so that `finish_turn` needs no `ending`."""
        return self.is_settled or (self._phase == "open" and bool(self.call_annotations))

    @property
    def retries(self) -> int:
        return self._decisions.count("regenerate")

    def context(
        self,
        side: Side,
        text: str,
        history: History,
        call: ToolCall | None = None,
        tool: Tool | None = None,
    ) -> OrbitalContext:
        """What `side`'s orbitals are shown."""
        seen = history if isinstance(history, Transcript) else Transcript(as_messages(history))
        calls = list(self._calls.values())
        earlier = calls[: self._position(call.id)] if call else calls
        annotations = self.call_annotations.get(call.id) if call and side == "result" else None
        return OrbitalContext(
            side,
            text,
            history=tuple(seen.words if call is None else seen.steps),
            annotations=annotations or self._annotations,
            attempt=len(self._drafts) + 1 if side == "output" else 1,
            turn_id=self.turn_id,
            conversation_id=self.conversation_id,
            call=call,
            tool=tool,
            earlier_calls=(*self._done, *earlier),
        )

    def expect(self, step: str, *phases: Phase) -> None:
        if self._phase not in phases:
            raise RuntimeError(f"{step} was called out of order: the turn is {self._phase}.")

    def trace(self, span: Span) -> None:
        self.span = span

    def begin(self, ctx: OrbitalContext) -> None:
        if ctx.side == "input":
            self._phase, self._message = "checking", ctx.message
        elif ctx.side == "output":
            self._phase = "checking"
            self._drafts.append(ctx.message)
        elif ctx.side == "call" and ctx.call:  # It counts from now, for checks that run beside it.
            self._calls[ctx.call.id] = ctx.call

    def distrust(self, names: Iterable[str] = (), *, tainted: bool = False) -> None:
        self.untrusted = self.untrusted.union(names)
        self.is_tainted |= tainted

    # The user's message and the reply.

    def open(self, notes: Notes, guidance: Iterable[str] = (), *, refusing: bool = False) -> None:
        self._phase, self._annotations = "open", notes
        self.guidance, self.is_refusing = tuple(guidance), refusing

    def reject_draft(self, guidance: str) -> None:
        self._decisions.append("regenerate")
        self._phase, self.guidance = "open", (*self.guidance, guidance)

    def pass_text(self, text: str, kind: OutputKind, *, vetoed: bool) -> None:
        """The draft was not the model's. It replaces a settled reply, and settles no open turn."""
        self._has_veto |= vetoed
        if self.action:
            self.settle(text, "blocked" if vetoed else self.action, kind)
        else:
            self._phase = "open"
            self._decisions.append(kind)

    def settle(self, reply: str, action: FinalAction | None, kind: OutputKind = "accept") -> None:
        """With no `action`, `reply` is the model's."""
        if self._drafts:
            self._decisions.append(kind)
        self._phase, self.reply, self.action = "settled", reply, action or self._spoken()

    def reopen(self) -> None:
        self.expect("reopen_output", "settled")
        if not self._drafts:
            raise RuntimeError("reopen_output was called on a turn that its input settled.")
        self._phase, self.action, self.reply = "open", None, None

    # Calls and results.

    def take_answer(self, call: ToolCall, approved: bool | None) -> Approval | None:
        """The answered question about this very call. Any other under its id is dropped."""
        if (question := self._questions.get(call.id)) is None:
            return None
        if question.is_taken or not is_same_call(question.proposed, call):
            self.drop(call.id)
            return None
        if approved is not None:
            question.answer = approved is True and question.answer is not False
        if question.answer is None:
            del self._questions[call.id]
            return None
        question.is_taken = True
        return question

    def ask(self, proposed: ToolCall, shown: ToolCall, answer: bool | None = None) -> None:
        self._questions[shown.id] = Approval(proposed, shown, answer, is_taken=answer is not None)

    def decide(self, decision: CallDecision) -> None:
        call, error = decision.call, decision.result and decision.result.error
        self.call_annotations.setdefault(call.id, self._annotations)
        self._has_veto |= bool(error and error.code == "E_BLOCKED")
        if decision.kind == "skip":
            self._calls.pop(call.id, None)
        else:
            self._calls[call.id] = decision.call

    def annotate(self, notes: Mapping[str, Notes]) -> None:
        self.call_annotations.update(notes)

    def is_running(self, call: ToolCall) -> bool:
        """Whether `call` has been let through, and has no result yet."""
        return call.id in self._calls

    def fail(self, call: ToolCall, later: Iterable[str] | None = None) -> None:
        """Mark the calls that follow a failed one in its step, or those with the ids `later`."""
        for call_id in list(self._calls)[self._position(call.id) + 1 :] if later is None else later:
            self._after_failure.setdefault(call_id, call.name)

    def failure_before(self, call: ToolCall) -> str | None:
        """The name of an earlier call of its step that failed."""
        return self._after_failure.get(call.id)

    def finish_call(self, result: CallResult, *, vetoed: bool) -> None:
        self._has_veto |= vetoed
        self._done.append(result)
        self.drop(result.id)

    def end_step(self) -> None:
        """A call that has no result by now never ran, and its approval lapses."""
        self.drop(*self._calls, *self._questions, *self._after_failure)

    def drop(self, *call_ids: str) -> None:
        for call_id in call_ids:
            for by_id in (self._calls, self._questions, self._after_failure):
                by_id.pop(call_id, None)

    def _position(self, call_id: str) -> int:
        return [*self._calls, call_id].index(call_id)

    # The end.

    def close(
        self, atom_name: str, recorder: Recorder, ending: Ending | BaseException | None
    ) -> TurnReport:
        error = ending if isinstance(ending, BaseException) else None
        action, keep = self._final_action(ending), recorder.keep
        if error is not None:
            self.span.fail(type(error).__name__)
            self.reply = None

        def checks(*sides: Side, attempt: int = 1) -> tuple[OrbitalResult, ...]:
            return tuple(one for one in self.checks if one.side in sides and one.attempt == attempt)

        drafts = enumerate(zip_longest(self._drafts, self._decisions), 1)
        self._phase = "closed"
        self.report = TurnReport(
            turn_id=self.turn_id,
            conversation_id=self.conversation_id,
            atom_name=atom_name,
            started_at=self._started_at,
            duration_ms=(time.perf_counter() - self._started) * 1000,
            final_action=action,
            escalated=any(one.escalate for one in self.checks),
            input=checks("input"),
            output=tuple(
                OutputAttempt(keep(text), checks("output", attempt=number), decision)
                for number, (text, decision) in drafts
            ),
            calls=checks("call", "result"),
            user_message=keep(self._message),
            final_reply=keep(self.reply),
            error_type=None if error is None else type(error).__name__,
            error_message=None if error is None else keep(str(error)),
        )
        reply = self.reply if self.span.wants_content else None
        self.span.set({"tercel.final_action": action, "tercel.final_reply": reply})
        self.span.end()
        return self.report

    def _final_action(self, ending: Ending | BaseException | None) -> FinalAction:
        if isinstance(ending, BaseException):
            return "aborted"
        if ending == "paused" or self.pending:
            return "paused"
        if self.action or ending:
            return self.action or self._spoken()
        return "blocked" if self._has_veto else "answered"

    def _spoken(self) -> FinalAction:
        return "guided_refusal" if self.is_refusing else "answered"

    # A pause.

    def save(self, *, failures: bool = False) -> dict[str, Any]:
        """What `Engine.resume_turn` needs after a pause, as plain JSON.

        With `failures`, the calls that follow a failed one stay held back when the turn resumes.
        """
        questions = self._questions.values()
        return {
            "version": _FORMAT_VERSION,
            "turn_id": self.turn_id,
            "conversation_id": self.conversation_id,
            "guidance": list(self.guidance),
            "annotations": jsonable(self._annotations),
            "refusing": self.is_refusing,
            "tainted": self.is_tainted,
            "done": [write_call(call) for call in self._done],
            "calls": [write_call(call) for call in self._calls.values()],
            "proposed": [write_call(one.proposed) for one in questions],
            "asked": [write_call(one.shown) for one in questions],
            "answers": [one.answer for one in questions],
        } | ({"after_failure": dict(self._after_failure)} if failures else {})

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> TurnState:
        return read_saved("the paused turn", saved, _FORMAT_VERSION, cls._read)

    @classmethod
    def _read(cls, saved: Mapping[str, Any]) -> TurnState:
        rows = zip(saved["proposed"], saved["asked"], saved["answers"], strict=True)
        questions = [
            Approval(read_call(made), read_call(shown), None if answer is None else answer is True)
            for made, shown, answer in rows
        ]
        return cls(
            str(saved["turn_id"]),
            str(saved["conversation_id"]),
            guidance=tuple(map(str, saved["guidance"])),
            _phase="open",
            _annotations=dict(saved["annotations"]),
            is_refusing=bool(saved["refusing"]),
            is_tainted=bool(saved["tainted"]),
            _done=list(map(read_call, saved["done"])),
            _calls={call.id: call for call in map(read_call, saved["calls"])},
            _questions={one.shown.id: one for one in questions},
            _after_failure=dict(saved.get("after_failure", {})),
        )

    def aside(self, verdicts: list[OrbitalResult]) -> TurnState:
        """An open turn for part of this one's history. It adds to `verdicts`, and has no report."""
        return TurnState(self.turn_id, self.conversation_id, _phase="open", checks=verdicts)


def read_saved(what: str, saved: Any, version: int, read: Callable[[Any], T]) -> T:
    """`read(saved)`, or an error that says whether `what` is damaged or in another format."""
    try:
        if (found := saved["version"]) == version:
            return read(saved)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TercelConfigError(f"{what} is damaged: {error!r}.") from error
    raise TercelConfigError(f"{what} is in format {found!r}.", hint="upgrade tercel.")
