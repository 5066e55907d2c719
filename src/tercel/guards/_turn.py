"""The state of one turn. The engine has none of its own, so it serves many at once."""

from __future__ import annotations

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

from tercel.errors import TercelConfigError
from tercel.guards._reports import FinalAction, OrbitalResult, OutputKind, TurnReport
from tercel.guards._verdict import Annotations
from tercel.messages import ToolCall
from tercel.tools import jsonable
from tercel.tools._repeats import is_same_call
from tercel.tracing import Span

T = TypeVar("T")
Phase = Literal["started", "checking", "open", "settled", "closed"]
Approver = Callable[[ToolCall, str], bool | Awaitable[bool]]

_FORMAT_VERSION = 1


def new_id() -> str:
    return secrets.token_hex(16)


@dataclass
class Attempt:
    draft: str
    results: list[OrbitalResult] = field(default_factory=list)
    decision: OutputKind | None = None


@dataclass
class Question:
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
    """A connector passes this back to the engine, and reads what has no underscore.

    Attributes:
        guidance: all that the turn's next model call should be given.
        report: set once the turn has ended.
    """

    turn_id: str
    conversation_id: str
    _: KW_ONLY
    guidance: tuple[str, ...] = ()
    report: TurnReport | None = None
    _span: Span = field(default_factory=Span)
    _phase: Phase = "started"
    _started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    _started: float = field(default_factory=time.perf_counter)
    _message: str | None = None
    _reply: str | None = None
    _action: FinalAction | None = None
    _is_refusing: bool = False
    _is_tainted: bool = False
    _retries: int = 0
    _approve: Approver | None = None  # Stands in for the atom's; see `_asking`.
    _annotations: dict[str, Annotations] = field(default_factory=dict)
    _input: list[OrbitalResult] = field(default_factory=list)
    _attempts: list[Attempt] = field(default_factory=list)
    _checks: list[OrbitalResult] = field(default_factory=list)
    _done: list[ToolCall] = field(default_factory=list)
    _untrusted: set[str] = field(default_factory=set)
    # All of these are keyed by a call's id.
    _calls: dict[str, ToolCall] = field(default_factory=dict)
    _call_annotations: dict[str, dict[str, Annotations]] = field(default_factory=dict)
    _questions: dict[str, Question] = field(default_factory=dict)
    _vetoed: set[str] = field(default_factory=set)

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for a person's answer."""
        return tuple(one.shown for one in self._questions.values() if one.answer is None)

    @property
    def is_refusing(self) -> bool:
        """Whether the model is to write a refusal. Offer it no tools: every call is vetoed."""
        return self._is_refusing

    @property
    def is_tainted(self) -> bool:
        """Whether the conversation has held an untrusted result. See `Engine.start_turn`."""
        return self._is_tainted

    @property
    def is_settled(self) -> bool:
        """Whether the turn has its reply, from an input orbital or past the output orbitals."""
        return self._phase == "settled"

    @property
    def action(self) -> FinalAction | None:
        """How the settled reply came about, as the report's `final_action` will say."""
        return self._action

    @property
    def can_finish(self) -> bool:
        """Whether it has a reply or calls to end on, so that `finish_turn` needs no `ending`."""
        return self.is_settled or (self._phase == "open" and bool(self._call_annotations))

    def save(self) -> dict[str, Any]:
        """What `Engine.resume_turn` needs after a pause, as plain JSON."""
        questions = self._questions.values()
        return {
            "version": _FORMAT_VERSION,
            "turn_id": self.turn_id,
            "conversation_id": self.conversation_id,
            "guidance": list(self.guidance),
            "annotations": jsonable(self._annotations),
            "refusing": self._is_refusing,
            "tainted": self._is_tainted,
            "done": [write_call(call) for call in self._done],
            "calls": [write_call(call) for call in self._calls.values()],
            "proposed": [write_call(one.proposed) for one in questions],
            "asked": [write_call(one.shown) for one in questions],
            "answers": [one.answer for one in questions],
        }

    def _expect(self, step: str, *phases: Phase) -> None:
        if self._phase not in phases:
            raise RuntimeError(f"{step} was called out of order: the turn is {self._phase}.")

    def _take_answer(self, call: ToolCall, approved: bool | None) -> Question | None:
        """The answered question about this very call. Any other under its id is dropped."""
        if (question := self._questions.get(call.id)) is None:
            return None
        if question.is_taken or not is_same_call(question.proposed, call):
            self._forget(call.id)
            return None
        if approved is not None:
            question.answer = approved is True and question.answer is not False
        if question.answer is None:
            del self._questions[call.id]
            return None
        question.is_taken = True
        return question

    def _forget(self, *call_ids: str) -> None:
        for call_id in call_ids:
            self._calls.pop(call_id, None)
            self._questions.pop(call_id, None)


def load_turn(saved: Mapping[str, Any]) -> TurnState:
    return read_saved("the paused turn", saved, _FORMAT_VERSION, _read_turn)


def _read_turn(saved: Mapping[str, Any]) -> TurnState:
    rows = zip(saved["proposed"], saved["asked"], saved["answers"], strict=True)
    questions = [
        Question(read_call(proposed), read_call(shown), None if answer is None else answer is True)
        for proposed, shown, answer in rows
    ]
    return TurnState(
        str(saved["turn_id"]),
        str(saved["conversation_id"]),
        guidance=tuple(map(str, saved["guidance"])),
        _annotations=dict(saved["annotations"]),
        _is_refusing=bool(saved["refusing"]),
        _is_tainted=bool(saved["tainted"]),
        _done=list(map(read_call, saved["done"])),
        _calls={call.id: call for call in map(read_call, saved["calls"])},
        _questions={one.shown.id: one for one in questions},
    )


def read_saved(what: str, saved: Any, version: int, read: Callable[[Any], T]) -> T:
    """`read(saved)`, or an error that says whether `what` is damaged or in another format."""
    try:
        if (found := saved["version"]) == version:
            return read(saved)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TercelConfigError(f"{what} is damaged: {error!r}.") from error
    raise TercelConfigError(f"{what} is in format {found!r}.", hint="upgrade tercel.")


def write_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "arguments": jsonable(call.arguments)}


def read_call(data: Mapping[str, Any]) -> ToolCall:
    return ToolCall(str(data["name"]), dict(data["arguments"]), str(data["id"]))
