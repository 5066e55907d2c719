"""A step's calls are all checked before any runs, and wait together for a person's answer.

The request and the answer have the form of LangChain's `HumanInTheLoopMiddleware`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from langchain.agents.middleware.human_in_the_loop import HITLRequest
from langchain_core.messages import ToolMessage
from langgraph.types import interrupt
from pydantic import BaseModel, Field, create_model

from tercel.connectors._shared import read_call, refusals, write_call
from tercel.connectors.langchain._messages import from_call, last_step, read_messages, to_call
from tercel.connectors.langchain._run import SAVED_KEY, UNTRUSTED_KEY, Run, muted
from tercel.guards import CallDecision
from tercel.messages import CallResult, Message, ToolCall
from tercel.tools import Registry, render_result

State = Mapping[str, Any]


class Answer(BaseModel):
    type: Literal["approve", "reject"]
    message: str | None = None


def check_step(run: Run, state: State, natives: Registry) -> dict[str, Any] | None:
    """Clear the calls, or store them for `answer_step`: a node that pauses stores nothing."""
    made, results = last_step(state["messages"])
    answered = {result.tool_call_id for result in results}
    calls = [to_call(call) for call in made.tool_calls if call["id"] not in answered]
    if not calls:
        return None
    history = read_messages(state["messages"])
    decisions = [_check(run, call, history, natives) for call in calls]
    if not (asked := [decision for decision in decisions if decision.kind == "ask"]):
        return _clear(run, state, calls, decisions)
    if not run.has_checkpointer:
        name = asked[0].call.name
        raise refusals.cannot_pause(name, "it has no checkpointer", "give the connector one")
    pending = [write_call(one.call) | {"reason": one.reason} for one in asked]
    return run.save(proposed=list(map(write_call, calls)), pending=pending)


def answer_step(run: Run, state: State, natives: Registry) -> dict[str, Any] | None:
    """Pause if a call waits for approval. LangGraph runs this again once there is an answer."""
    saved = state.get(SAVED_KEY) or {}
    if not (pending := saved.get("pending")):
        return None
    answers = dict(zip((call["id"] for call in pending), _ask(pending), strict=True))
    calls, history = list(map(read_call, saved["proposed"])), read_messages(state["messages"])
    decisions = [recheck(run, call, history, natives, answers.get(call.id)) for call in calls]
    return _clear(run, state, calls, decisions)


def recheck(
    run: Run,
    call: ToolCall,
    history: Sequence[Message],
    natives: Registry,
    answer: Answer | None = None,
) -> CallDecision:
    """Check a call after a pause. One that asks only now was shown to nobody, so it is denied."""
    approved = None if answer is None else answer.type == "approve"
    decision = _check(run, call, history, natives, approved)
    if decision.kind == "ask":
        return _check(run, call, history, natives, False)
    if answer and answer.message and (result := decision.result) and result.error:
        error = replace(result.error, message=f"{result.error.message} {answer.message}")
        return replace(decision, result=replace(result, error=error))
    return decision


def result_message(result: CallResult) -> ToolMessage:
    return ToolMessage(
        render_result(result, None),
        name=result.name,
        tool_call_id=result.id,
        status="error" if result.error else "success",
    )


def _check(
    run: Run,
    call: ToolCall,
    history: Sequence[Message],
    natives: Registry,
    approved: bool | None = None,
) -> CallDecision:
    with muted():
        return run.turn.call(call, history, approved=approved, tool=natives.find(call.name))


def _ask(pending: Sequence[Mapping[str, Any]]) -> list[Answer]:
    request = HITLRequest(
        action_requests=[
            {"name": call["name"], "args": call["arguments"], "description": call["reason"]}
            for call in pending
        ],
        review_configs=[
            {"action_name": call["name"], "allowed_decisions": ["approve", "reject"]}
            for call in pending
        ],
    )
    # LangGraph keeps only an answer that fits the schema, so a wrong one can be given again.
    one_each = Annotated[list[Answer], Field(min_length=len(pending), max_length=len(pending))]
    schema: Any = create_model("Answers", decisions=(one_each, ...))
    return list(interrupt(request, response_schema=schema).decisions)


def _clear(
    run: Run, state: State, calls: Sequence[ToolCall], decisions: Sequence[CallDecision]
) -> dict[str, Any]:
    """Write the calls as they will run. Those that will not are answered here, for good."""
    run.cleared = {one.call.id: one for one in decisions if one.kind == "run"}
    run.performed = {}
    made, _ = last_step(state["messages"])
    checked = {one.call.id: from_call(one.call) for one in decisions}
    final = [checked.get(call["id"] or "", call) for call in made.tool_calls]
    rewritten = [] if final == made.tool_calls else [made.model_copy(update={"tool_calls": final})]
    update = run.save(
        proposed=list(map(write_call, calls)),
        cleared=[write_call(one.call) for one in run.cleared.values()],
    )
    if any(one.tool and one.tool.untrusted for one in run.cleared.values()):
        update[UNTRUSTED_KEY] = True
    skipped = [result_message(one.result) for one in decisions if one.result]
    return update | {"messages": [*rewritten, *skipped]}
