"""A turn's calls. All those of a step are decided before ADK starts any of them."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event
from google.adk.flows.llm_flows.functions import (
    REQUEST_EUC_FUNCTION_CALL_NAME,
    generate_client_function_call_id,
    handle_function_calls_async,
)
from google.adk.sessions import Session
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext

from tercel.connectors._shared import distinct_ids, perform, refusals
from tercel.connectors.adk._messages import (
    CONFIRMATION,
    Response,
    parts_of,
    read_history,
    read_result,
    require_text,
    to_call,
    write_result,
)
from tercel.connectors.adk._paused import Paused, calls_event, request_event
from tercel.connectors.adk._refusals import check_tools
from tercel.connectors.adk._tools import describe, injected
from tercel.guards import CallDecision, Engine, TurnState
from tercel.messages import ToolCall
from tercel.tools import jsonable


class Steps:
    """Holds the current step, from the model's calls to their results.

    Attributes:
        tools: those that the step may call, by name.
    """

    def __init__(self, engine: Engine, turn: TurnState, session: Session) -> None:
        self._engine, self._turn, self._session = engine, turn, session
        self._made: Sequence[ToolCall] = ()
        self._decisions: dict[str | None, CallDecision] = {}
        self._passed: dict[str | None, Response] = {}
        self._started: dict[str | None, float] = {}
        self.tools: dict[str, BaseTool] = {}
        self.is_paused = False

    async def follow(self, ctx: InvocationContext, event: Event) -> list[Event]:
        """What goes out for one event of ADK's flow. Once `is_paused`, the flow must stop."""
        if event.partial:
            return [event]
        if event.actions.transfer_to_agent:
            raise refusals.other_agent("transfer_to_agent")
        if event.actions.requested_auth_configs or _asks_for_credentials(event):
            raise refusals.unguardable(
                "a request for credentials",
                "ADK would run the call again by itself",
                "give the tool its credentials before the run.",
            )
        if event.get_function_responses():
            return await self._after_results(ctx, event)
        calls = event.get_function_calls()
        if not calls:
            return [event]
        if event.long_running_tool_ids and calls[0].name == CONFIRMATION:
            return []  # A native tool asks. Its response follows, and the pause is made from that.
        ids = distinct_ids((call.id for call in calls), new=generate_client_function_call_id)
        for call, call_id in zip(calls, ids, strict=True):
            call.id = call_id
        request = await self._decide(ctx, [to_call(call) for call in calls], {})
        for call in calls:  # ADK runs the calls from this very event.
            call.args = jsonable(self._decisions[call.id].call.arguments)
        return [event, request] if request else [event]

    async def resume(
        self,
        ctx: InvocationContext,
        agent: LlmAgent,
        pause: Paused,
        answers: dict[str, ToolConfirmation],
    ) -> AsyncGenerator[Event, None]:
        """Take the paused step. ADK would run only the calls that asked, and drop the others."""
        tools = await agent.canonical_tools(ReadonlyContext(ctx))
        check_tools(self._engine, tools)
        self.tools = {tool.name: tool for tool in tools}
        approvals = {} if pause.by_tools else {key: one.confirmed for key, one in answers.items()}
        if request := await self._decide(ctx, pause.calls, approvals):
            yield request
            return
        results = await handle_function_calls_async(
            ctx,
            calls_event(agent.name, [one.call for one in self._decisions.values()]),
            self.tools,
            tool_confirmation_dict=answers if pause.by_tools else None,
        )
        assert results is not None  # Only a long-running tool gives none.
        for event in await self.follow(ctx, results):
            yield event

    def veto(self, tool_context: ToolContext) -> Response | None:
        """What stands in for the call's result, if it is not to run."""
        self._started[tool_context.function_call_id] = time.perf_counter()
        result = self._decision(tool_context.function_call_id).result
        return self._pass(result.id, write_result(result)) if result else None

    def check_arguments(self, arguments: Mapping[str, Any], tool_context: ToolContext) -> None:
        call = self._decision(tool_context.function_call_id).call
        if jsonable(arguments) != jsonable(call.arguments):
            raise refusals.changed_call(call.name)

    async def carry_out(self, tool_context: ToolContext) -> Response:
        """Run one of the atom's tools."""
        decision = self._decision(tool_context.function_call_id)
        values = injected(self._engine.tools.get(decision.call.name), tool_context)
        history = read_history(self._session.events)
        outcome = await perform(self._engine, self._turn, decision, history, values)
        return self._pass(decision.call.id, write_result(outcome.result))

    async def after_tool(self, result: object, tool_context: ToolContext) -> Response | None:
        """Check a result before ADK's callbacks and spans see it; `None` leaves it as it is."""
        key = tool_context.function_call_id
        if self._decision(key).kind == "skip":
            return self._passed[key]
        if key in tool_context.actions.requested_tool_confirmations:
            return {"error": "The call waits for approval."}
        if key in self._passed:
            return None
        return await self._check(key, result if isinstance(result, dict) else {"result": result})

    async def _decide(
        self, ctx: InvocationContext, calls: Sequence[ToolCall], approvals: Mapping[str, bool]
    ) -> Event | None:
        """Check a step's calls, and return the request for approval, if one asks."""
        history = read_history(self._session.events)
        self._made, self._decisions, self._passed = calls, {}, {}
        for call in calls:
            tool = self.tools.get(call.name)
            declared = tool._get_declaration() if tool else None
            self._decisions[call.id] = await self._engine.run_call(
                self._turn,
                call=call,
                history=history,
                approved=approvals.get(call.id),
                tool=describe(tool, declared) if declared else None,
            )
        asked = [one for one in self._decisions.values() if one.kind == "ask"]
        questions = {one.call.id: ToolConfirmation(hint=one.reason or "") for one in asked}
        return self._pause(ctx, calls, questions, by_tools=False) if asked else None

    async def _after_results(self, ctx: InvocationContext, event: Event) -> list[Event]:
        questions = event.actions.requested_tool_confirmations
        kept, is_enforced = [], self._engine.enforces("result")
        for part in parts_of(event.content):
            if (one := part.function_response) is None or one.id in questions:
                continue
            if is_enforced:
                require_text("result orbitals", [part])
            # A later callback may have replaced the result, and an unknown tool's meets none.
            is_changed = jsonable(one.response) != self._passed.get(one.id)
            if one.id not in self._passed or (is_changed and is_enforced):
                one.response = await self._check(one.id, one.response or {}) or one.response
            kept.append(part)
        if not questions:
            return [event]
        assert event.content is not None
        event.content = event.content.model_copy(update={"parts": kept}) if kept else None
        event.actions.requested_tool_confirmations, event.actions.skip_summarization = {}, None
        waiting = [call for call in self._made if call.id in questions]
        return [event, self._pause(ctx, waiting, questions, by_tools=True)]

    async def _check(self, key: str | None, response: Response) -> Response | None:
        cleared, started = self._decision(key), self._started.pop(key, time.perf_counter())
        decision = await self._engine.run_result(
            self._turn,
            result=read_result(cleared.call, response, started),
            history=read_history(self._session.events),
            tool=cleared.tool,
        )
        if decision.kind == "replace":
            return self._pass(key, write_result(decision.result))
        self._pass(key, response)
        return None

    def _pass(self, key: str | None, response: Response) -> Response:
        self._passed[key] = jsonable(response)  # A copy, since callbacks may change it in place.
        return response

    def _pause(
        self,
        ctx: InvocationContext,
        calls: Sequence[ToolCall],
        questions: dict[str, ToolConfirmation],
        *,
        by_tools: bool,
    ) -> Event:
        self.is_paused = ctx.end_invocation = True
        shown = [self._decisions[key].call for key in questions]
        return request_event(ctx, Paused(self._turn.save(), calls, by_tools), shown, questions)

    def _decision(self, key: str | None) -> CallDecision:
        decision = self._decisions.get(key)
        if decision is None or decision.kind == "ask":
            raise refusals.unguardable(
                f'the call "{key}"', "it was started before the orbitals passed it"
            )
        return decision


def _asks_for_credentials(event: Event) -> bool:
    names = [call.name for call in event.get_function_calls()]
    return bool(event.long_running_tool_ids) and REQUEST_EUC_FUNCTION_CALL_NAME in names
