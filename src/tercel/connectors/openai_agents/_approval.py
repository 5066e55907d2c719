"""A turn's calls: their check, the pause for approval, and tools that do only what was decided.

A paused turn rides in the SDK's `RunState` as an input guardrail's result, which the SDK serialises
and shows to no model.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from agents import (
    FunctionTool,
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailResult,
    ItemHelpers,
    RunContextWrapper,
    RunState,
)
from agents.run_config import ToolExecutionConfig
from agents.tool_context import ToolContext

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import TOOL_ASKS, GuardedTurn
from tercel.connectors.openai_agents._internals import (
    Result,
    active_turn,
    context_of,
    guardrail_results,
    invoke,
    is_agent,
    items_of,
)
from tercel.connectors.openai_agents._messages import read_messages, read_text, signature_of
from tercel.errors import CallError, TercelConfigError
from tercel.guards import as_json, read_saved
from tercel.messages import Message, ToolCall, new_call_id
from tercel.tools import Signature, Tool, injected_values, jsonable

_NAME = "tercel.paused"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Proposal:
    """A call as the model wrote it. `arguments` need not be JSON."""

    id: str
    name: str
    arguments: str


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """What the runner, the model and the tools of a run share.

    Attributes:
        execution: the run's own copy of the SDK's settings for tools.
        context: the SDK's wrapper for the run, known from its first step on.
        proposals: the calls of the latest step.
    """

    agent: object
    execution: ToolExecutionConfig
    context: RunContextWrapper[Any] | None = None
    proposals: list[Proposal] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._concurrency = self.execution.max_function_tool_concurrency

    async def check_step(
        self, proposals: list[Proposal], tools: Iterable[Any], answers: Mapping[str, bool]
    ) -> None:
        """A call to a tool that is not among `tools` gets no decision, and the SDK reports it."""
        invokers: dict[str, Invoker] = {tool.name: tool.on_invoke_tool for tool in tools}

        def read(proposal: Proposal) -> ToolCall:
            arguments: Any = proposal.arguments  # If it is no JSON, the engine says so.
            with suppress(CallError, KeyError):  # Orbitals must see the defaults that it gets.
                signature = invokers[proposal.name].signature
                arguments = signature.complete(signature.tool.coerce(arguments))
            return ToolCall(proposal.name, arguments, proposal.id)

        def complete(call: ToolCall) -> ToolCall:
            signature, is_read = invokers[call.name].signature, isinstance(call.arguments, dict)
            return replace(call, arguments=signature.complete(call.arguments) if is_read else {})

        async def ask(call: ToolCall) -> str | None:
            answer: Any = (native := invokers[call.name].native) and native.needs_approval
            if callable(answer):
                answer = answer(self.context, jsonable(complete(call).arguments), call.id)
            return TOOL_ASKS if (await answer if inspect.isawaitable(answer) else answer) else None

        step = await self.check(
            list(map(read, proposals)),
            self.history,
            answers=answers,
            tools={name: one.signature.tool for name, one in invokers.items()},
            ask=ask,
            unusable=[one.id for one in proposals if one.name not in invokers],
        )
        for key, decision in step.decisions.items():
            step.decisions[key] = replace(decision, call=complete(decision.call))
        self.proposals = proposals
        self.execution.max_function_tool_concurrency = 1 if step.has_effects else self._concurrency


def current_turn(agent: object = None) -> Turn:
    """The turn that the runner opened, which must be that of `agent` if one is named."""
    turn: Turn | None = active_turn.get()
    if turn is None or (agent is not None and turn.agent is not agent):
        raise TercelConfigError(
            "a guarded agent or its tool was reached in a run that its guards did not start.",
            hint="pass the agent to Runner.run or use agent.as_tool(), not a handoff; and build "
            "it after any call of set_default_agent_runner.",
        )
    return turn


@dataclass(frozen=True, eq=False)
class Invoker:
    """The `on_invoke_tool` of a guarded tool. `native` is `None` for one of the atom's."""

    signature: Signature
    native: FunctionTool | None = None

    async def __call__(self, context: ToolContext[Any], _arguments: str) -> Any:
        turn, call_id = current_turn(context.agent), context.tool_call_id
        if call_id not in turn.step.decisions or turn.step.asked:
            raise standing_answer(context.tool_name)
        decision = await turn.start_call(call_id)
        if self.native is None or decision.kind == "skip":
            return (
                await turn.perform(call_id, injected([self.signature.tool], context.context))
            ).text
        value, has_failed = await invoke(self.native, context, as_json(decision.call.arguments))
        is_enforced, judged = turn.engine.enforces("result"), value
        assert context.tool_call is not None
        parts: Any = ItemHelpers.tool_call_output_item(context.tool_call, value)["output"]
        if not isinstance(parts, str):
            judged = read_text(parts, "result orbitals" if is_enforced else None)
        if has_failed:
            checked = await turn.result(call_id, failure=str(judged))
        else:
            checked = await turn.result(call_id, judged)
        # The SDK shows the model `str(value)`, which may hold more than the text that was judged.
        return checked.text if is_enforced else value


def standing_answer(name: str) -> TercelConfigError:
    return TercelConfigError(
        f'"{name}" has a standing answer, but a guarded call is approved only as it was shown.',
        hint="leave out always_approve and always_reject; the atom's approve= can answer by rule.",
    )


async def _needs_approval(_context: RunContextWrapper[Any], _arguments: Any, _id: str) -> bool:
    """True for every call of a step in which one asks: the SDK would run the others at once."""
    return bool(current_turn().step.asked)


def offer(tool: Tool) -> FunctionTool:
    """One of the atom's tools, for the SDK."""
    return FunctionTool(
        tool.name,
        tool.description,
        tool.to_dict()["parameters"],
        Invoker(Signature(tool)),
        strict_json_schema=False,
        needs_approval=_needs_approval,
    )


def guard(tool: object) -> FunctionTool:
    """A guarded copy of one of the SDK's tools; a guarded tool is returned as it is."""
    name = getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__)
    if not isinstance(tool, FunctionTool):
        raise refusals.unguardable(
            f'tool "{name}"',
            "it is not a FunctionTool",
            "hosted, shell and computer tools escape the orbitals; plain functions go in "
            "the atom's tools.",
        )
    if isinstance(tool.on_invoke_tool, Invoker):
        return tool
    if is_agent(tool):
        raise refusals.other_agent(f'tool "{name}"')
    for trait, is_present in {
        "it has a namespace or is deferred": tool.qualified_name != name or tool.defer_loading,
        "a guard's words would not fit its output schema": tool.output_json_schema is not None,
    }.items():
        if is_present:
            raise refusals.unguardable(f'tool "{name}"', trait)
    guarded = copy.copy(tool)
    guarded.on_invoke_tool = Invoker(signature_of(tool), tool)
    guarded.needs_approval = _needs_approval
    guarded.timeout_seconds = None  # The original keeps it; orbitals have their own.
    return guarded


def injected(tools: Iterable[Tool], context: object) -> dict[str, Any]:
    return injected_values(tools, context, how='context={"NAME": ...}')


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
    reasons = {one["id"]: one["reason"] for one in turn.step.pending}
    result.interruptions = [item for item in result.interruptions if item.call_id in reasons]
    result.new_items = [
        item
        for item in result.new_items
        if item.type != "tool_approval_item" or item.call_id in reasons
    ]
    kept = [one for one in result.input_guardrail_results if one.guardrail.get_name() != _NAME]
    if result.interruptions:
        saved = asdict(Paused(turn.save(), turn.proposals, reasons))
        output = GuardrailFunctionOutput({"version": _FORMAT_VERSION, **saved}, False)
        kept.append(InputGuardrailResult(InputGuardrail(lambda *_: output, _NAME), output))
    result.input_guardrail_results = kept


def read_pause(state: RunState[Any]) -> tuple[Paused, dict[str, bool]]:
    """The pause and the person's answers. Raises, and leaves `state` as it is, if any lacks."""
    paused, waiting, context = _read(state), state.get_interruptions(), context_of(state)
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
    step = {one.id for one in paused.proposals}
    items = items_of(state)
    while items and items[-1].get("call_id") in step:
        items.pop()
    return read_messages(items)


def _read(run: Result | RunState[Any]) -> Paused | None:
    results = guardrail_results(run)
    saved = next((r.output.output_info for r in results if r.guardrail.get_name() == _NAME), None)
    return None if saved is None else read_saved("the paused run", saved, _FORMAT_VERSION, _load)


def _load(saved: Any) -> Paused:
    proposals = [Proposal(**one) for one in saved["proposals"]]
    return Paused(saved["turn"], proposals, dict(saved["reasons"]))
