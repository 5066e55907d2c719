"""One turn in ADK: its calls, the pause for approval, and its replies.

A pause is kept on ADK's own request for confirmation, in the event's `custom_metadata`, which every
session service stores and no model reads. Session state would not do: instructions can quote it,
and a client can write to it.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session, State
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.example_tool import ExampleTool
from google.adk.tools.preload_memory_tool import PreloadMemoryTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext
from google.adk.workflow import BaseNode
from google.genai import types

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import Draft, Drafting, GuardedTurn, Saved, distinct_ids, with_guidance
from tercel.connectors.adk import _internals as internals
from tercel.connectors.adk._model import (
    AtomTool,
    Response,
    call_part,
    describe,
    hosted_tool_in,
    is_words,
    parts_of,
    read_history,
    read_result,
    reply_text,
    require_text,
    saying,
    system_text,
    to_call,
    write_result,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import CallDecision, Engine
from tercel.messages import ToolCall
from tercel.tools import Tool, injected_values, jsonable, peel

Questions = dict[str, ToolConfirmation]  # With their answers, if any, by the id of a call.

_KEY = "tercel_paused"
_Usage = types.GenerateContentResponseUsageMetadata
_TEXTLESS = ("model_version", "finish_reason", "usage_metadata", "cache_metadata")


@dataclass(frozen=True)
class Paused(Saved):
    """What a step needs in order to go on.

    Attributes:
        turn: from `TurnState.save`.
        calls: all of the step that is yet to run, as the model made it.
        by_tools: native tools asked, and not the engine, so the answers are for them.
    """

    turn: dict[str, Any]
    calls: Sequence[ToolCall]
    by_tools: bool


def calls_event(author: str, calls: Sequence[ToolCall]) -> Event:
    content = types.Content(role="model", parts=[call_part(call) for call in calls])
    return Event(author=author, content=content)


def read_answers(
    events: Sequence[Event], message: types.Content
) -> tuple[Paused, Questions] | None:
    """The pause that `message` answers, and the answers by call; `None` while some are missing.

    Each question is answered once, and only before the conversation moves on, so that no approval
    can run a call twice.
    """
    given = [part.function_response for part in parts_of(message)]
    if not all(one and one.name == internals.CONFIRMATION for one in given):
        raise TercelConfigError(
            "a message with a function response may hold only answers to "
            f"{internals.CONFIRMATION}.",
            hint="a result that the caller supplies would pass by the orbitals.",
        )
    request, earlier = _open_request(events)
    asked = {
        call.id: (call.args or {})["originalFunctionCall"]["id"]
        for call in (request.get_function_calls() if request else ())
    }
    answers: Questions = {}
    for one in filter(None, [*earlier, *given]):
        if one.id not in asked or asked[one.id] in answers:
            raise TercelConfigError(
                f'the request for approval "{one.id}" is not open.',
                hint="it has its answer already, or the conversation has moved on.",
            )
        answers[asked[one.id]] = _read_answer(one)
    assert request is not None and request.custom_metadata
    pause = Paused.load(request.custom_metadata[_KEY])
    return (pause, answers) if len(answers) == len(asked) else None


def _open_request(events: Sequence[Event]) -> tuple[Event | None, list[types.FunctionResponse]]:
    answers: list[types.FunctionResponse] = []
    for event in reversed(internals.get_active_events(list(events))):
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
    resumed: tuple[Paused, Questions] | None = None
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
        calls = event.get_function_calls()
        requests = [call.name for call in calls] if event.long_running_tool_ids else []
        if event.actions.requested_auth_configs or internals.CREDENTIALS in requests:
            raise refusals.unguardable(
                "a request for credentials",
                "ADK would run the call again by itself",
                "give the tool its credentials before the run.",
            )
        if event.get_function_responses():
            return await self._after_results(ctx, event)
        if not calls:
            return [event]
        if requests[:1] == [internals.CONFIRMATION]:
            return []  # A native tool asks. Its response follows, and the pause is made from that.
        ids = distinct_ids((call.id for call in calls), new=internals.new_adk_call_id)
        for call, call_id in zip(calls, ids, strict=True):
            call.id = call_id
        request = await self._decide(ctx, [to_call(call) for call in calls], {})
        for call in calls:  # ADK runs the calls from this very event.
            call.args = jsonable(self.step.decisions[call.id or ""].call.arguments)
        return [event, request] if request else [event]

    async def take_up(self, ctx: InvocationContext, agent: LlmAgent) -> AsyncGenerator[Event, None]:
        """Take the paused step. ADK would run only the calls that asked, and drop the others."""
        assert self.resumed is not None
        pause, answers = self.resumed
        tools = await agent.canonical_tools(ReadonlyContext(ctx))
        check_tools(self.engine, tools)
        self.tools = {tool.name: tool for tool in tools}
        approvals = {} if pause.by_tools else {key: one.confirmed for key, one in answers.items()}
        if request := await self._decide(ctx, pause.calls, approvals):
            yield request
            return
        cleared = calls_event(agent.name, [one.call for one in self.step.decisions.values()])
        confirmed = answers if pause.by_tools else None
        results = await internals.run_calls(
            ctx, cleared, self.tools, tool_confirmation_dict=confirmed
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
        values = injected(self.engine.tools.get(call.name), tool_context)
        outcome = await self.perform(call.id, values)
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
        tools = {
            one.name: describe(one, known)
            for one in called
            if (known := internals.declaration_of(one))
        }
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
        self, ctx: InvocationContext, calls: Sequence[ToolCall], asked: Questions, *, by_tools: bool
    ) -> Event:
        """Pause on ADK's request for confirmation. `calls` are those that are yet to run."""
        self.is_paused = ctx.end_invocation = True
        shown = calls_event("", [self.step.decisions[key].call for key in asked])
        actions = EventActions(requested_tool_confirmations=asked)
        event = internals.confirmation_event(ctx, shown, Event(actions=actions))
        assert event is not None
        event.actions = actions
        event.custom_metadata = {_KEY: Paused(self.save(), calls, by_tools).dump()}
        return event

    def _decision(self, key: str | None) -> CallDecision:
        decision = self.step.decisions.get(key or "")
        if decision is None or decision.kind == "ask":
            raise refusals.unguardable(
                f'the call "{key}"', "it was started before the orbitals passed it"
            )
        return decision


def check_tools(engine: Engine, tools: Iterable[Any]) -> None:
    """Check native tools. Those of a toolset are known only once a request is made."""
    for tool in tools:
        if isinstance(tool, AtomTool):
            continue
        name = name_of(tool)
        if isinstance(tool, AgentTool | internals.NodeTool | BaseNode):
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
    if isinstance(function, Tool) or (peeled := peel(function)).mark:
        return "ADK would ignore its tercel options, so it belongs in the atom's tools"
    if inspect.isgeneratorfunction(peeled.core) or inspect.isasyncgenfunction(peeled.core):
        return "ADK sends what a generator yields straight to the caller"
    return None


class Replies:
    """Puts all that the agent would say through the output orbitals. ADK never holds a draft."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._is_enforced = turn.engine.enforces("output")

    async def generate(
        self, model: BaseLlm, request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse, None]:
        if name := hosted_tool_in(request):
            raise refusals.hosted_tool(name)
        check_tools(self._turn.engine, request.tools_dict.values())
        attempt = partial(self._attempt, model, request, stream, [])
        history = read_history(self._turn.session.events)
        async with aclosing(self._turn.respond(history, attempt)) as items:
            async for item in items:
                if isinstance(item, Draft):
                    yield self._as_passed(item)
                elif stream:
                    self._turn.passed_text = (True, item)
                    yield LlmResponse(content=saying("model", item), partial=True)

    async def screen(self, event: Event) -> bool:
        """Check text that a callback or a plugin wrote, and say whether `event` may go out."""
        text, has_calls = reply_text(event.content), bool(event.get_function_calls())
        if not (text.strip() or has_calls) or (bool(event.partial), text) == self._turn.passed_text:
            return True
        if event.partial:
            return not self._is_enforced
        if event.long_running_tool_ids and not text:
            return True
        draft = Draft(LlmResponse(content=event.content), text, has_calls=has_calls)
        draft = await self._turn.recheck(read_history(self._turn.session.events), draft)
        event.content = self._as_passed(draft).content
        return True

    async def _attempt(
        self, model: BaseLlm, request: LlmRequest, stream: bool, spent: list[_Usage], guidance: str
    ) -> Drafting[LlmResponse]:
        """`spent` gathers the usage of every draft, since rejected ones were paid for too."""
        # Models change the request that they are given, and the next attempt needs it whole.
        config = request.config.model_copy()
        request = request.model_copy(update={"config": config, "contents": list(request.contents)})
        if guidance:
            config.system_instruction = with_guidance(system_text(request), guidance)
        if self._turn.state.is_refusing and config.tools:
            none = types.FunctionCallingConfig(mode=types.FunctionCallingConfigMode.NONE)
            config.tool_config = types.ToolConfig(function_calling_config=none)
        last, pieces, parts = LlmResponse(), [], []
        async with aclosing(model.generate_content_async(request, stream=stream)) as responses:
            async for response in responses:
                if not response.partial:  # Some streams close their text and their calls apart.
                    last = response
                    parts += parts_of(response.content)
                elif text := reply_text(response.content):
                    pieces.append(text)
                    yield text
        if last.error_code and not parts:
            raise CallError("E_EMPTY", f"the model gave no reply: {last.error_code}.")
        content = types.Content(role="model", parts=parts or [types.Part(text="".join(pieces))])
        spent += filter(None, [last.usage_metadata])
        whole = last.model_copy(update={"content": content, "usage_metadata": _total(spent)})
        yield Draft(whole, reply_text(content), has_calls=bool(whole.get_function_calls()))

    def _as_passed(self, draft: Draft[LlmResponse]) -> LlmResponse:
        """The response with only what the orbitals passed. Reasoning and media, unseen, go."""
        response, self._turn.passed_text = draft.response, (False, draft.text)
        if not self._is_enforced:
            return response
        parts = parts_of(response.content)
        if draft.text == reply_text(response.content):
            parts = [part for part in parts if is_words(part) or part.function_call]
        else:
            words = [types.Part(text=draft.text)] if draft.text else []
            parts = words + [part for part in parts if part.function_call]
            response = LlmResponse(**{name: getattr(response, name) for name in _TEXTLESS})
        content = types.Content(role="model", parts=parts)
        return response.model_copy(update={"content": content, "logprobs_result": None})


class GuardedModel(BaseLlm):
    """`inner`, for one model call of one turn."""

    inner: BaseLlm
    replies: Replies

    def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        return self.replies.generate(self.inner, llm_request, stream)


def _total(spent: list[_Usage]) -> _Usage | None:
    if not spent:
        return None
    counts = {
        name: sum(getattr(one, name) or 0 for one in spent)
        for name, value in spent[-1]
        if name.endswith("_count") and value is not None
    }
    return spent[-1].model_copy(update=counts)


def injected(tool: Tool, tool_context: ToolContext) -> dict[str, Any]:
    """The session's state by bare names, where the narrowest scope wins, and `tool_context`."""
    state = tool_context.state.to_dict()
    values: dict[str, Any] = {}
    for scope in (State.APP_PREFIX, State.USER_PREFIX, "", State.TEMP_PREFIX):
        values |= {key.removeprefix(scope): state[key] for key in state if key.startswith(scope)}
    values["tool_context"] = tool_context
    return injected_values([tool], values, how='state_delta={"temp:NAME": ...} to the run')
