"""A run that waits, for approval or for the results of a client's tools, as plain JSON."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tercel.agent._results import read_result, write_result
from tercel.errors import TercelConfigError
from tercel.guards import CallDecision, TurnState, read_call, read_saved, write_call
from tercel.messages import CallResult, Message, ToolCall, as_messages
from tercel.routing._syntax import format_call
from tercel.tools import Registry, jsonable
from tercel.tools._repeats import defaults_of

Approved = bool | Collection[str]

_FORMAT_VERSION = 1


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        made: the calls of finished steps, as proposed and as run, for noticing a repeat.
        proposed: the calls of the paused step, as the model made them, that are yet to be taken.
        handed: the calls that the client is to run.
        handed_annotations: what the call orbitals said of those, for the result orbitals.
    """

    messages: list[Message]
    step: int = 1
    calls: list[CallResult] = field(default_factory=list)
    made: list[ToolCall] = field(default_factory=list)
    proposed: list[ToolCall] = field(default_factory=list)
    confidence: float | None = None
    handed: list[ToolCall] = field(default_factory=list)
    handed_annotations: dict[str, Any] = field(default_factory=dict)


def question_for(asked: Sequence[CallDecision]) -> str:
    return "\n".join(f"Approve {format_call(_spelt_out(one))}? ({one.reason})" for one in asked)


def _spelt_out(decision: CallDecision) -> ToolCall:
    """The person approves what the tool will get, so the defaults are shown too."""
    call, tool = decision.call, decision.tool
    defaults = defaults_of(tool) if tool else {}
    absent = {k: v for k, v in defaults.items() if k not in call.arguments and v is not None}
    return replace(call, arguments=call.arguments | absent)


def write_paused(
    progress: Progress, asked: Sequence[CallDecision], turn: TurnState
) -> dict[str, Any]:
    return {
        "version": _FORMAT_VERSION,
        "pending": [write_call(one.call) | {"reason": one.reason} for one in asked],
        "messages": [message.to_dict() for message in progress.messages],
        "step": progress.step,
        "calls": [write_result(call) for call in progress.calls],
        "made": [write_call(call) for call in progress.made],
        "proposed": [write_call(call) for call in progress.proposed],
        "confidence": progress.confidence,
        "handed": [write_call(call) for call in progress.handed],
        "handed_annotations": jsonable(progress.handed_annotations),
        "turn": turn.save(),
    }


def read_paused(paused: object, tools: Registry) -> tuple[Progress, Mapping[str, Any]]:
    """The run's progress, and its saved turn."""
    if not isinstance(paused, Mapping):
        raise TercelConfigError(
            f"the paused run must be a dict, not {type(paused).__name__}.",
            hint='pass the `paused` of a result whose status is "approval".',
        )
    progress, turn = read_saved("the paused run", paused, _FORMAT_VERSION, partial(_read, tools))
    waiting = [*progress.proposed, *progress.handed]
    if missing := [call.name for call in waiting if not tools.find(call.name)]:
        raise TercelConfigError(f'the paused run calls "{missing[0]}", which this agent lacks.')
    return progress, turn


def _read(tools: Registry, paused: Mapping[str, Any]) -> tuple[Progress, Mapping[str, Any]]:
    progress = Progress(
        as_messages(paused["messages"]),
        int(paused["step"]),
        [read_result(call) for call in paused["calls"]],
        [read_call(call) for call in paused["made"] if call["name"] in tools],
        [read_call(call) for call in paused["proposed"]],
        None if paused["confidence"] is None else float(paused["confidence"]),
        [read_call(call) for call in paused["handed"]],
        dict(paused["handed_annotations"]),
    )
    turn = dict(paused["turn"])
    shown, asked = (list(map(read_call, calls)) for calls in (paused["pending"], turn["asked"]))
    if not (progress.proposed or progress.handed) or any(call not in asked for call in shown):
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
