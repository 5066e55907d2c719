"""How far a run has come, and the same as plain JSON.

One format serves a pause (for approval, or for the results of a client's tools) and a checkpoint.
A checkpoint says what is true if the process dies now, so the one written before a side effect is a
pause that asks whether to run that call again. It leaves out the conversation's earlier turns.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar

from tercel.errors import ErrorInfo, TercelConfigError
from tercel.guards import TurnState, read_call, read_saved, write_call
from tercel.messages import CallResult, Message, ToolCall, as_messages
from tercel.routing import format_call
from tercel.tools import (
    UNKNOWN_EFFECT,
    Registry,
    defaults_of,
    is_same_call,
    jsonable,
    render_result,
    with_defaults,
)

Approved = bool | Collection[str]

INTERRUPTED = ErrorInfo(
    "E_INTERRUPTED", "the turn was stopped during this call, which may have had its effect."
)

_FORMAT_VERSION = 2
_MAY_HAVE_RUN = "it was started before, and may have had its effect"
_FOLLOWS = "it follows a call that may not have finished"


@dataclass(frozen=True)
class Question:
    """What a person is asked about `call`, and their answer once they have given it."""

    call: ToolCall
    reason: str | None
    approved: bool | None = None

    def to_dict(self) -> dict[str, Any]:
        return write_call(self.call) | {"reason": self.reason}


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        conversation: whose side effects wait for one that timed out; by default, the agent's.
        revision: how many checkpoints the run has recorded.
        step_start: where the current step begins in `calls`.
        made: the calls that were taken, as proposed and as run, for noticing a repeat.
        errors: the code of each of those that failed, by id, whatever result orbitals made of it.
        proposed: the calls of the current step, as the model made them, that are yet to be taken.
        postponed: those that the model left for a later step.
        doubts: the questions that a call with an unknown effect raises, by id. No guard and no
            `approve` function answers them.
        handed: the calls that the client is to run.
        handed_annotations: what the call orbitals said of those, for the result orbitals.
    """

    __pydantic_config__: ClassVar[Any] = {"hide_input_in_errors": True}

    messages: list[Message]
    conversation: str | None = None
    revision: int = 0
    step: int = 1
    step_start: int = 0
    calls: list[CallResult] = field(default_factory=list)
    made: list[ToolCall] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    proposed: list[ToolCall] = field(default_factory=list)
    postponed: list[ToolCall] = field(default_factory=list)
    doubts: dict[str, Question] = field(default_factory=dict)
    confidence: float | None = None
    handed: list[ToolCall] = field(default_factory=list)
    handed_annotations: dict[str, Any] = field(default_factory=dict)

    @property
    def history(self) -> list[Message]:
        """The conversation before this turn."""
        starts = [index for index, message in enumerate(self.messages) if message.role == "user"]
        return self.messages[: max(starts, default=0)]

    @property
    def step_results(self) -> list[CallResult]:
        """The current step's results, less those of calls that have been or will be taken again."""
        latest = {call.id: call for call in self.calls[self.step_start :]}
        waiting = {call.id for call in self.proposed}
        return [call for call in latest.values() if call.id not in waiting]

    @property
    def step_failures(self) -> list[CallResult]:
        """A veto is no failure."""
        return [c for c in self.step_results if self.errors.get(c.id, "E_BLOCKED") != "E_BLOCKED"]

    @property
    def questions(self) -> dict[str, Question]:
        """The doubts that have no answer yet."""
        return {key: one for key, one in self.doubts.items() if one.approved is None}

    def copy(self) -> Progress:
        return Progress(**{name: copy.copy(value) for name, value in vars(self).items()})

    def add(self, result: CallResult, text: str, *, untrusted: bool = False) -> None:
        """Add what came of a call, and the `text` that the model reads of it."""
        self.calls.append(result)
        self.messages.append(Message("tool", text, call_id=result.id, untrusted=untrusted))

    def add_error(self, call: ToolCall, error: ErrorInfo) -> None:
        result = CallResult(call.name, call.arguments, call.id, error=error)
        self.errors[call.id] = error.code
        self.add(result, render_result(result, None))

    def doubt(self, writes: Sequence[ToolCall], unknown: Collection[str]) -> None:
        """Of a step's `writes`, let none run unasked from the first whose effect is `unknown`."""
        for call in itertools.dropwhile(lambda call: call.id not in unknown, writes):
            self.doubts[call.id] = Question(call, _MAY_HAVE_RUN if call.id in unknown else _FOLLOWS)

    def doubt_again(self, tools: Registry) -> None:
        """Doubt each proposed side effect that was last tried in an interrupted turn."""
        text = render_result(CallResult("", error=INTERRUPTED), None)
        if not any(one.content == text for one in self.messages):
            return
        calls: dict[str | None, ToolCall] = {}
        unknown: list[ToolCall] = []
        for message in self.messages:
            calls |= {c.id: with_defaults(c, tools) for c in message.calls if tools.find(c.name)}
            if call := calls.get(message.call_id):
                if message.content == text:
                    unknown.append(call)
                elif not message.content.startswith("error: "):
                    unknown = [one for one in unknown if not is_same_call(one, call)]
        writes = [call for call in self.proposed if tools.get(call.name).side_effects]
        whole = [with_defaults(call, tools) for call in writes]
        self.doubt(writes, {c.id for c in whole if any(is_same_call(c, one) for one in unknown)})

    def propose_failures(self, tools: Registry) -> None:
        """Have the step take again each call that failed or was not made."""
        failures = [call for call in self.step_results if call.id in self.errors]
        if self.messages[-1].role == "assistant" and not self.messages[-1].calls:
            del self.messages[-1]  # The question or the refusal that the run ended on.
        as_proposed = {call.id: call for call in reversed(self.made)}
        self.proposed[:0] = [as_proposed.get(call.id, call) for call in failures]
        self.doubts = self.questions
        writes = [call for call in failures if tools.get(call.name).side_effects]
        self.doubt(writes, {call.id for call in writes if self.errors[call.id] in UNKNOWN_EFFECT})


def question_for(questions: Iterable[Question], tools: Registry) -> str:
    return "\n".join(
        f"Approve {format_call(_spelt_out(one.call, tools))}? ({one.reason})" for one in questions
    )


def _spelt_out(call: ToolCall, tools: Registry) -> ToolCall:
    """The person approves what the tool will get, so the defaults are shown too."""
    defaults = defaults_of(tools.get(call.name))
    absent = {k: v for k, v in defaults.items() if k not in call.arguments and v is not None}
    return replace(call, arguments=call.arguments | absent)


def write_paused(
    progress: Progress, turn: TurnState, asked: Iterable[Question], *, history: bool = True
) -> dict[str, Any]:
    messages = progress.messages[0 if history else len(progress.history) :]
    return {
        "version": _FORMAT_VERSION,
        **jsonable(replace(progress, messages=[], doubts={})),
        "messages": [message.to_dict() for message in messages],
        "doubts": [one.to_dict() | {"approved": one.approved} for one in progress.doubts.values()],
        "pending": [one.to_dict() for one in asked],
        "turn": turn.save(),
    }


def read_paused(
    paused: object, tools: Registry, history: Sequence[Message] = ()
) -> tuple[Progress, Mapping[str, Any]]:
    """The run's progress, and its saved turn. A checkpoint needs the `history` before it."""
    if not isinstance(paused, Mapping):
        raise TercelConfigError(
            f"the paused run must be a dict, not {type(paused).__name__}.",
            hint='pass the `paused` of a result whose status is "approval".',
        )
    is_old = paused.get("version") == 1
    progress, turn = read_saved(
        "the paused run",
        paused,
        1 if is_old else _FORMAT_VERSION,
        lambda saved: _read(_from_version_1(saved) if is_old else saved, tools),
    )
    progress.messages[:0] = history
    waiting = [*progress.proposed, *progress.handed]
    if missing := [call.name for call in waiting if not tools.find(call.name)]:
        raise TercelConfigError(f'the paused run calls "{missing[0]}", which this agent lacks.')
    return progress, turn


def _from_version_1(paused: Mapping[str, Any]) -> dict[str, Any]:
    calls = paused["calls"]
    errors = {call["id"]: call["error"]["code"] for call in calls if call["error"]}
    added = {"conversation": None, "revision": 0, "step_start": len(calls), "errors": errors}
    return {**paused, **added, "doubts": []}


@cache
def _reader() -> Callable[[object], Progress]:
    from pydantic import TypeAdapter

    return TypeAdapter(Progress).validate_python


def _read(paused: Mapping[str, Any], tools: Registry) -> tuple[Progress, Mapping[str, Any]]:
    stored = {one.name: {"postponed": [], **paused}[one.name] for one in fields(Progress)}
    doubts = {one["id"]: {**one, "call": one} for one in paused["doubts"]}
    progress = _reader()(stored | {"messages": as_messages(paused["messages"]), "doubts": doubts})
    progress.made = [call for call in progress.made if tools.find(call.name)]
    turn = dict(paused["turn"])
    asked = [*map(read_call, turn["asked"]), *map(read_call, paused["doubts"])]
    waiting = {call.id for call in progress.proposed}
    shown = map(read_call, paused["pending"])
    if not turn["turn_id"] or any(call not in asked or call.id not in waiting for call in shown):
        raise ValueError("its pending calls are not those that were asked about")
    return progress, turn


def answers_for(paused: Mapping[str, Any], approved: Approved) -> dict[str, bool]:
    """The answer for each pending call, by its id."""
    pending = [call["id"] for call in paused["pending"]]
    if isinstance(approved, bool):
        return dict.fromkeys(pending, approved)
    if not isinstance(approved, list | tuple | set | frozenset):
        raise TercelConfigError(
            f"approved must be True, False or a list of call ids, not {approved!r}."
        )
    if unknown := [key for key in approved if key not in pending]:
        raise TercelConfigError(f"no call with the id {unknown[0]!r} waits for approval.")
    return {key: key in approved for key in pending}
