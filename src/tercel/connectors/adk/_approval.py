"""A turn's calls: their check, the pause for approval, and their results.

A pause is kept on ADK's own request for confirmation, in the event's `custom_metadata`, which every
session service stores and no model reads. Session state would not do: instructions can quote it,
and a client can write to it.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.example_tool import ExampleTool
from google.adk.tools.preload_memory_tool import PreloadMemoryTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext
from google.adk.workflow import BaseNode
from google.genai import types

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import GuardedTurn, distinct_ids
from tercel.connectors.adk._internals import (
    CONFIRMATION,
    CREDENTIALS,
    NodeTool,
    confirmation_event,
    declaration_of,
    get_active_events,
    new_adk_call_id,
    run_calls,
)
from tercel.connectors.adk._messages import (
    AtomTool,
    Response,
    call_part,
    describe,
    injected,
    parts_of,
    read_history,
    read_result,
    require_text,
    to_call,
    write_result,
)
from tercel.errors import TercelConfigError
from tercel.guards import CallDecision, Engine, read_call, read_saved, write_call
from tercel.messages import ToolCall
from tercel.tools import Tool, jsonable, peel

_KEY = "tercel_paused"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Paused:
    """What a step needs in order to go on.

    Attributes:
        turn: from `TurnState.save`.
        calls: all of the step that is yet to run, as the model made it.
        by_tools: native tools asked, and not the engine, so the answers are for them.
    """

    turn: Mapping[str, Any]
    calls: Sequence[ToolCall]
    by_tools: bool


def calls_event(author: str, calls: Sequence[ToolCall]) -> Event:
    content = types.Content(role="model", parts=[call_part(call) for call in calls])
    return Event(author=author, content=content)


def request_event(
    ctx: InvocationContext,
    pause: Paused,
    shown: Sequence[ToolCall],
    questions: dict[str, ToolConfirmation],
) -> Event:
    """Ask `questions`, which are keyed by the ids of calls in `shown`."""
    actions = EventActions(requested_tool_confirmations=questions)
    event = confirmation_event(ctx, calls_event("", shown), Event(actions=actions))
    assert event is not None
    event.actions = actions
    event.custom_metadata = {
        _KEY: {
            "version": _FORMAT_VERSION,
            "turn": pause.turn,
            "calls": [write_call(call) for call in pause.calls],
            "by_tools": pause.by_tools,
        }
    }
    return event


def read_answers(
    events: Sequence[Event], message: types.Content
) -> tuple[Paused, dict[str, ToolConfirmation]] | None:
    """The pause that `message` answers, and the answers by call; `None` while some are missing.

    Each question is answered once, and only before the conversation moves on, so that no approval
    can run a call twice.
    """
    given = [part.function_response for part in parts_of(message)]
    if not all(one and one.name == CONFIRMATION for one in given):
        raise TercelConfigError(
            f"a message with a function response may hold only answers to {CONFIRMATION}.",
            hint="a result that the caller supplies would pass by the orbitals.",
        )
    request, earlier = _open_request(events)
    asked = {
        call.id: (call.args or {})["originalFunctionCall"]["id"]
        for call in (request.get_function_calls() if request else ())
    }
    answers: dict[str, ToolConfirmation] = {}
    for one in filter(None, [*earlier, *given]):
        if one.id not in asked or asked[one.id] in answers:
            raise TercelConfigError(
                f'the request for approval "{one.id}" is not open.',
                hint="it has its answer already, or the conversation has moved on.",
            )
        answers[asked[one.id]] = _read_answer(one)
    assert request is not None and request.custom_metadata
    pause = read_saved(
        "the paused run", request.custom_metadata[_KEY], _FORMAT_VERSION, _read_pause
    )
    return (pause, answers) if len(answers) == len(asked) else None


def _open_request(events: Sequence[Event]) -> tuple[Event | None, list[types.FunctionResponse]]:
    answers: list[types.FunctionResponse] = []
    for event in reversed(get_active_events(list(events))):
        if event.author != "user" and _KEY in (event.custom_metadata or {}):
            return event, answers
        responses = event.get_function_responses()
        if parts_of(event.content) and not (event.author == "user" and responses):
            break
        answers += responses
    return None, []


def _read_answer(answer: types.FunctionResponse) -> ToolConfirmation:
    try:
        return ToolConfirmation.from_response_dict(answer.response or {})
    except ValueError as error:
        raise TercelConfigError(
            f'the answer to "{answer.id}" is not a confirmation.',
            hint='send {"confirmed": True} or {"confirmed": False}.',
        ) from error


def _read_pause(saved: Any) -> Paused:
    calls = [read_call(call) for call in saved["calls"]]
    return Paused(saved["turn"], calls, saved["by_tools"] is True)


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """One turn, from the plugin's check of the message to the agent's last event.

    Attributes:
        tools: those that the step may call, by name.
        resumed: the step to take first, and the answers for it.
        passed_text: the latest that the output orbitals let out, and whether it was a piece.
        is_delivered: the runner has taken an event that ends the turn.
    """

    session: Session
    tools: dict[str, BaseTool] = field(default_factory=dict)
    resumed: tuple[Paused, dict[str, ToolConfirmation]] | None = None
    passed_text: tuple[bool, str] | None = None
    is_paused: bool = False
    is_delivered: bool = False
    _passed: dict[str | None, Response] = field(default_factory=dict)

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
        ids = distinct_ids((call.id for call in calls), new=new_adk_call_id)
        for call, call_id in zip(calls, ids, strict=True):
            call.id = call_id
        request = await self._decide(ctx, [to_call(call) for call in calls], {})
        for call in calls:  # ADK runs the calls from this very event.
            call.args = jsonable(self.step.decisions[call.id or ""].call.arguments)
        return [event, request] if request else [event]

    async def take_up(
        self,
        ctx: InvocationContext,
        agent: LlmAgent,
        pause: Paused,
        answers: dict[str, ToolConfirmation],
    ) -> AsyncGenerator[Event, None]:
        """Take the paused step. ADK would run only the calls that asked, and drop the others."""
        tools = await agent.canonical_tools(ReadonlyContext(ctx))
        check_tools(self.engine, tools)
        self.tools = {tool.name: tool for tool in tools}
        approvals = {} if pause.by_tools else {key: one.confirmed for key, one in answers.items()}
        if request := await self._decide(ctx, pause.calls, approvals):
            yield request
            return
        results = await run_calls(
            ctx,
            calls_event(agent.name, [one.call for one in self.step.decisions.values()]),
            self.tools,
            tool_confirmation_dict=answers if pause.by_tools else None,
        )
        assert results is not None  # Only a long-running tool gives none.
        for event in await self.follow(ctx, results):
            yield event

    async def before_tool(self, tool_context: ToolContext) -> Response | None:
        """Wait for the call's place, and return what stands in for its result if it is not to run.

        ADK starts all calls at once, each in a task of its own, which ends when the call has.
        """
        call, task = self._decision(tool_context.function_call_id).call, asyncio.current_task()
        assert task is not None
        stack = ExitStack()

        def end(_: object) -> None:
            with stack:
                if call.id not in self._passed and not self._asks(tool_context):
                    self.state.fail(call)

        task.add_done_callback(end)
        for earlier in stack.enter_context(self.step.queued(call.id)):
            await asyncio.wrap_future(earlier)
        result = (await self.start_call(call.id)).result
        return self._pass(result.id, write_result(result)) if result else None

    def check_arguments(self, arguments: Mapping[str, Any], tool_context: ToolContext) -> None:
        call = self._decision(tool_context.function_call_id).call
        if jsonable(arguments) != jsonable(call.arguments):
            raise refusals.changed_call(call.name)

    async def carry_out(self, tool_context: ToolContext) -> Response:
        """Run one of the atom's tools."""
        call = self._decision(tool_context.function_call_id).call
        outcome = await self.perform(
            call.id, injected(self.engine.tools.get(call.name), tool_context)
        )
        return self._pass(call.id, write_result(outcome.result))

    async def after_tool(self, result: object, tool_context: ToolContext) -> Response | None:
        """Check a result before ADK's callbacks and spans see it; `None` leaves it as it is."""
        key = tool_context.function_call_id
        if self._decision(key).kind == "skip":
            return self._passed[key]
        if self._asks(tool_context):
            return {"error": "The call waits for approval."}
        if key in self._passed:
            return None
        return await self._check(key, result if isinstance(result, dict) else {"result": result})

    @staticmethod
    def _asks(tool_context: ToolContext) -> bool:
        return tool_context.function_call_id in tool_context.actions.requested_tool_confirmations

    async def _decide(
        self, ctx: InvocationContext, calls: Sequence[ToolCall], answers: Mapping[str, bool]
    ) -> Event | None:
        """Check a step's calls, and return the request for approval, if one asks."""
        called = filter(None, (self.tools.get(call.name) for call in calls))
        tools = {one.name: describe(one, known) for one in called if (known := declaration_of(one))}
        self._passed = {}
        step = await self.check(
            calls, read_history(self.session.events), answers=answers, tools=tools
        )
        questions = {one.call.id: ToolConfirmation(hint=one.reason or "") for one in step.asked}
        return self._request(ctx, calls, questions, by_tools=False) if questions else None

    async def _after_results(self, ctx: InvocationContext, event: Event) -> list[Event]:
        questions = event.actions.requested_tool_confirmations
        kept, is_enforced = [], self.engine.enforces("result")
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
            if self.engine.enforces("output"):  # The result would be a reply that no orbital saw.
                event.actions.skip_summarization = None
            return [event]
        assert event.content is not None
        event.content = event.content.model_copy(update={"parts": kept}) if kept else None
        event.actions.requested_tool_confirmations, event.actions.skip_summarization = {}, None
        waiting = [call for call in self.step.calls if call.id in questions]
        return [event, self._request(ctx, waiting, questions, by_tools=True)]

    async def _check(self, key: str | None, response: Response) -> Response | None:
        value, failure = read_result(response)
        decision = await self.result(self._decision(key).call.id, value, failure=failure)
        if decision.kind == "replace":
            return self._pass(key, write_result(decision.result))
        self._pass(key, response)
        return None

    def _pass(self, key: str | None, response: Response) -> Response:
        self._passed[key] = jsonable(response)  # A copy, since callbacks may change it in place.
        return response

    def _request(
        self,
        ctx: InvocationContext,
        calls: Sequence[ToolCall],
        questions: dict[str, ToolConfirmation],
        *,
        by_tools: bool,
    ) -> Event:
        self.is_paused = ctx.end_invocation = True
        shown = [self.step.decisions[key].call for key in questions]
        return request_event(ctx, Paused(self.save(), calls, by_tools), shown, questions)

    def _decision(self, key: str | None) -> CallDecision:
        decision = self.step.decisions.get(key or "")
        if decision is None or decision.kind == "ask":
            raise refusals.unguardable(
                f'the call "{key}"', "it was started before the orbitals passed it"
            )
        return decision


def _asks_for_credentials(event: Event) -> bool:
    names = [call.name for call in event.get_function_calls()]
    return bool(event.long_running_tool_ids) and CREDENTIALS in names


def check_tools(engine: Engine, tools: Iterable[Any]) -> None:
    """Check native tools. Those of a toolset are known only once a request is made."""
    for tool in tools:
        if isinstance(tool, AtomTool):
            continue
        name = name_of(tool)
        if isinstance(tool, AgentTool | NodeTool | BaseNode):
            raise refusals.other_agent(f'tool "{name}"')
        if why := _why_not(tool):
            raise refusals.unguardable(f'tool "{name}"', why)
        if _is_hosted(tool):
            raise refusals.hosted_tool(name)
        if engine.tools.find(name):
            raise TercelConfigError(f'a toolset has a tool named "{name}", and so has the atom.')


def name_of(tool: object) -> str:
    return getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__)


def _is_hosted(tool: object) -> bool:
    if not isinstance(tool, BaseTool) or isinstance(tool, ExampleTool | PreloadMemoryTool):
        return False  # Those two only add to the prompt.
    return type(tool).run_async is BaseTool.run_async


def _why_not(tool: Any) -> str | None:
    if isinstance(tool, BaseTool) and tool.is_long_running:
        return "its result would come from the caller, past the orbitals"
    function = getattr(tool, "func", tool) if isinstance(tool, BaseTool) else tool
    if not callable(function):
        return None
    peeled = peel(function)
    if isinstance(function, Tool) or peeled.mark:
        return "ADK would ignore its tercel options, so it belongs in the atom's tools"
    if inspect.isgeneratorfunction(peeled.core) or inspect.isasyncgenfunction(peeled.core):
        return "ADK sends what a generator yields straight to the caller"
    return None
