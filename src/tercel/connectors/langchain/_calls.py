"""Carrying out a call that was cleared, so that only its guarded result is seen."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.tools import StructuredTool
from langgraph.types import Command

from tercel.connectors._shared import read_call, refusals, result_of
from tercel.connectors.langchain._approval import recheck, result_message
from tercel.connectors.langchain._messages import (
    from_call,
    read_messages,
    require_text,
    text_of,
    to_call,
)
from tercel.connectors.langchain._run import SAVED_KEY, Run, muted
from tercel.messages import ToolCall
from tercel.tools import Registry

Outcome = ToolMessage | Command[Any]
Handler = Callable[[ToolCallRequest], Outcome]


def is_hidden(run: Run, request: ToolCallRequest) -> bool:
    """Whether callbacks hear of the call from a stand-in, and not from the tool.

    A tool tells them its raw result, and streams the text of any model that it calls.
    """
    engine = run.engine
    is_guarded = engine.enforces("result") or engine.enforces("output")
    return is_guarded or engine.tools.find(request.tool_call["name"]) is not None


def stand_in(
    request: ToolCallRequest,
    function: Callable[..., Outcome] | None = None,
    coroutine: Callable[..., Awaitable[Outcome]] | None = None,
) -> StructuredTool:
    name = request.tool_call["name"]
    return StructuredTool(name=name, args_schema={}, func=function, coroutine=coroutine)


def carry_out_hidden(
    run: Run, request: ToolCallRequest, handler: Handler, natives: Registry
) -> Outcome:
    # `ToolNode` gives the tool this very dict, whatever request it is handed.
    request.runtime.config["callbacks"] = []
    with muted():
        return carry_out(run, request, handler, natives)


def carry_out(run: Run, request: ToolCallRequest, handler: Handler, natives: Registry) -> Outcome:
    """Pass a cleared call to the other middleware and the tool, and check what comes back."""
    call, history = to_call(request.tool_call), read_messages(request.state["messages"])
    if call.id not in run.cleared:  # The run that cleared it was paused, or failed.
        saved = request.state.get(SAVED_KEY) or {}
        if call not in map(read_call, saved.get("cleared", ())):
            raise refusals.changed_call(call.name)
        proposed = next(one for one in map(read_call, saved["proposed"]) if one.id == call.id)
        decision = recheck(run, proposed, history, natives)
        if decision.result:
            return result_message(decision.result)
        run.cleared[call.id] = decision
    cleared, started = run.cleared[call.id], time.perf_counter()
    call = cleared.call
    outcome = handler(request.override(tool_call=from_call(call)))
    if call.id in run.performed:
        return outcome
    message = _message_in(outcome, call)
    if run.engine.enforces("result"):
        require_text("result orbitals", [message])
    if message.status == "error":
        result = result_of(call, started, failure=text_of(message))
    else:
        result = result_of(call, started, text_of(message))
    checked = run.turn.result(result, history, tool=cleared.tool)
    # An artifact, or the rest of a command's update, may be another copy of the original.
    return outcome if checked.kind == "accept" else result_message(checked.result)


def require_cleared(run: Run, request: ToolCallRequest) -> None:
    call = to_call(request.tool_call)
    if call.id not in run.cleared or run.cleared[call.id].call != call:
        raise refusals.changed_call(call.name)


def perform(run: Run, request: ToolCallRequest) -> ToolMessage:
    """Run one of the atom's tools: once, however often other middleware asks."""
    call = to_call(request.tool_call)
    if call.id not in run.performed:
        history, context = read_messages(request.state["messages"]), request.runtime.context
        decision = run.turn.perform(run.cleared[call.id], history, run.injected(context))
        run.performed[call.id] = decision.result
    return result_message(run.performed[call.id])


def _message_in(outcome: object, call: ToolCall) -> ToolMessage:
    match outcome:
        case ToolMessage():
            return outcome
        case Command(graph=None, goto=() | [], update={"messages": [one]}):
            (message,) = convert_to_messages([one])
            if isinstance(message, ToolMessage):
                return message
    raise refusals.unguardable(
        f'tool "{call.name}"',
        "it returned a handoff or further messages",
        "return a value, or a Command whose update has one ToolMessage.",
    )
