"""Tools that do only what the engine has decided, and the checks that come before them."""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from agents import FunctionTool, ItemHelpers, RunContextWrapper
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext

from tercel.connectors._shared import (
    TOOL_ASKS,
    as_json,
    injected_values,
    perform,
    refusals,
    result_of,
)
from tercel.connectors.openai_agents._messages import read_text
from tercel.connectors.openai_agents._schemas import signature_of
from tercel.connectors.openai_agents._turn import Proposal, Turn, current_turn
from tercel.errors import CallError, TercelConfigError
from tercel.guards import CallDecision
from tercel.messages import CallResult, ToolCall
from tercel.tools import Tool, jsonable
from tercel.tools._strict import Signature


@dataclass(frozen=True, eq=False)
class Invoker:
    """The `on_invoke_tool` of a guarded tool. `native` is `None` for one of the atom's."""

    signature: Signature
    native: FunctionTool | None = None

    async def __call__(self, context: ToolContext[Any], _arguments: str) -> Any:
        turn = current_turn(context.agent)
        decision = turn.decisions.get(context.tool_call_id)
        if decision is None or turn.reasons:
            raise standing_answer(context.tool_name)
        if self.native is not None and decision.kind == "run":
            return await _run_native(turn, self.native, context, decision)
        values = injected([self.signature.tool], context.context)
        return (await perform(turn.engine, turn.state, decision, turn.history, values)).text


def standing_answer(name: str) -> TercelConfigError:
    return TercelConfigError(
        f'"{name}" has a standing answer, but a guarded call is approved only as it was shown.',
        hint="leave out always_approve and always_reject; the atom's approve= can answer by rule.",
    )


async def _needs_approval(_context: RunContextWrapper[Any], _arguments: Any, _id: str) -> bool:
    """True for every call of a step in which one asks: the SDK would run the others at once."""
    return bool(current_turn().reasons)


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
    if tool._is_agent_tool or tool._is_codex_tool:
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


async def check_step(
    turn: Turn, proposals: list[Proposal], tools: Iterable[Any], answers: Mapping[str, bool] | None
) -> None:
    """Decide on all calls of a step. `answers` are the person's, if the step was paused.

    A call to a tool that is not among `tools` gets no decision, and the SDK reports it.
    """
    invokers: dict[str, Invoker] = {tool.name: tool.on_invoke_tool for tool in tools}
    turn.proposals, turn.decisions = proposals, {}
    for proposal in proposals:
        if invoker := invokers.get(proposal.name):
            turn.decisions[proposal.id] = await _check(turn, proposal, invoker, answers)


async def _check(
    turn: Turn, proposal: Proposal, invoker: Invoker, answers: Mapping[str, bool] | None
) -> CallDecision:
    call, signature = ToolCall(proposal.name, {}, proposal.id), invoker.signature

    def complete(call: ToolCall) -> ToolCall:
        return replace(call, arguments=signature.complete(call.arguments))

    async def ask(call: ToolCall) -> str | None:
        is_asking = invoker.native and await _asks(turn, invoker.native, complete(call))
        return TOOL_ASKS if is_asking else None

    try:  # The text may be no JSON, and the orbitals must see the defaults that the tool gets.
        call = complete(replace(call, arguments=signature.tool.coerce(proposal.arguments)))
    except CallError as invalid:
        result = CallResult(call.name, call.arguments, call.id, error=invalid.info)
        return CallDecision("skip", call, result=result)
    decide = partial(
        turn.engine.run_call,
        turn.state,
        call=call,
        history=turn.history,
        tool=signature.tool,
        ask=ask,
    )
    decision = await decide(approved=(answers or {}).get(call.id))
    if decision.kind == "ask" and answers is not None:
        # It asks only now. The SDK cannot hold back the approved calls for a second pause.
        decision = await decide(approved=False)
    return replace(decision, call=complete(decision.call))


async def _asks(turn: Turn, tool: FunctionTool, call: ToolCall) -> bool:
    if not callable(tool.needs_approval):
        return bool(tool.needs_approval)
    assert turn.context is not None
    answer = tool.needs_approval(turn.context, jsonable(call.arguments), call.id)
    return bool(await answer if inspect.isawaitable(answer) else answer)


async def _run_native(
    turn: Turn, tool: FunctionTool, context: ToolContext[Any], cleared: CallDecision
) -> Any:
    call = cleared.call
    started = time.perf_counter()
    value = await invoke_function_tool(
        function_tool=tool, context=context, arguments=as_json(call.arguments)
    )
    is_enforced, judged = turn.engine.enforces("result"), value
    assert context.tool_call is not None
    parts: Any = ItemHelpers.tool_call_output_item(context.tool_call, value)["output"]
    if not isinstance(parts, str):
        judged = read_text(parts, "result orbitals" if is_enforced else None)
    result = result_of(call, started, judged)
    decision = await turn.engine.run_result(
        turn.state, result=result, history=turn.history, tool=cleared.tool
    )
    # The SDK shows the model `str(value)`, which may hold more than the text that was judged.
    return decision.text if is_enforced else value
