"""A turn that waits for approval, kept in the SDK's `RunState`.

It rides there as an input guardrail's result, which the SDK serialises and shows to no model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from agents import (
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailResult,
    RunResult,
    RunResultStreaming,
    RunState,
)

from tercel.connectors._shared import read_saved
from tercel.connectors.openai_agents._messages import as_items, read_messages
from tercel.connectors.openai_agents._tools import standing_answer
from tercel.connectors.openai_agents._turn import Proposal, Turn
from tercel.errors import TercelConfigError
from tercel.messages import Message, new_call_id

Result = RunResult | RunResultStreaming

_NAME = "tercel.paused"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Paused:
    turn: Mapping[str, Any]
    proposals: list[Proposal]
    reasons: dict[str, str]


def approval_reasons(run: Result | RunState[Any]) -> dict[str, str]:
    """Why each interruption of a guarded run asks, by its `call_id`."""
    paused = _read(run)
    return paused.reasons if paused else {}


def keep_pause(turn: Turn, result: Result) -> None:
    """Leave in `result` what the turn needs to go on, and only the calls that really ask."""
    reasons = turn.reasons
    result.interruptions = [item for item in result.interruptions if item.call_id in reasons]
    result.new_items = [
        item
        for item in result.new_items
        if item.type != "tool_approval_item" or item.call_id in reasons
    ]
    kept = [one for one in result.input_guardrail_results if one.guardrail.get_name() != _NAME]
    if result.interruptions:
        saved = asdict(Paused(turn.state.save(), turn.proposals, reasons))
        output = GuardrailFunctionOutput({"version": _FORMAT_VERSION, **saved}, False)
        kept.append(InputGuardrailResult(InputGuardrail(lambda *_: output, _NAME), output))
    result.input_guardrail_results = kept


def read_pause(state: RunState[Any]) -> tuple[Paused, dict[str, bool]]:
    """The pause and the person's answers. Raises, and leaves `state` as it is, if any lacks."""
    paused, waiting, context = _read(state), state.get_interruptions(), state._context
    if paused is None or context is None or {one.call_id for one in waiting} != set(paused.reasons):
        raise TercelConfigError(
            "this state is not that of a guarded run that waits for approval.",
            hint="start a new run; its session or to_input_list() has the history.",
        )
    if state.pending_input:
        raise TercelConfigError(
            "input added to a paused run would escape the input orbitals.",
            hint="call state.clear_pending_input(), and send it as the next turn.",
        )
    answers = {}
    for item in waiting:
        name, call_id = item.name or "", item.call_id or ""
        if context.is_tool_approved(name, new_call_id()) is not None:
            raise standing_answer(name)
        answer = context.get_approval_status(name, call_id, existing_pending=item)
        if answer is None:
            raise TercelConfigError(
                f'the call to "{name}" has no answer yet.',
                hint="approve or reject every interruption; no call runs until all are answered.",
            )
        answers[call_id] = answer
    return paused, answers


def history_before(paused: Paused, state: RunState[Any]) -> list[Message]:
    """The conversation up to the paused step."""
    made = [
        one.to_input_item() for one in state._generated_items if one.type != "tool_approval_item"
    ]
    items, step = as_items(state._original_input) + made, {one.id for one in paused.proposals}
    messages = read_messages(items)
    if messages and any(call.id in step for call in messages[-1].calls):
        messages.pop()
    return messages


def _read(run: Result | RunState[Any]) -> Paused | None:
    results = (
        run._input_guardrail_results if isinstance(run, RunState) else run.input_guardrail_results
    )
    saved = next((r.output.output_info for r in results if r.guardrail.get_name() == _NAME), None)
    return None if saved is None else read_saved("the paused run", saved, _FORMAT_VERSION, _load)


def _load(saved: Any) -> Paused:
    proposals = [Proposal(**one) for one in saved["proposals"]]
    return Paused(saved["turn"], proposals, dict(saved["reasons"]))
