"""An atom as an ADK app: an agent and a plugin.

A pause is kept on ADK's own request for confirmation, in the event's `custom_metadata`, which every
session service stores and no model reads. Session state would not do: instructions can quote it,
and a client can write to it.
"""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent, RunConfig
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.apps import App
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LLMRegistry
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.sessions import Session, State
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.example_tool import ExampleTool
from google.adk.tools.preload_memory_tool import PreloadMemoryTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext
from google.adk.workflow import BaseNode
from google.genai import types
from pydantic import Field, ValidationError

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, FrameworkConnector, as_model, listed
from tercel.connectors._turn import Draft, GuardedTurn, Saved, aborting, distinct_ids, raised
from tercel.connectors.adk import _internals as internals
from tercel.connectors.adk._model import (
    AtomTool,
    Response,
    TercelModel,
    call_part,
    describe,
    hosted_tool_in,
    only_passed,
    parts_of,
    read_history,
    read_result,
    reply_text,
    require_text,
    saying,
    to_call,
    user_text,
    write_draft,
    write_result,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import Atom, CallDecision, Engine, ModelT
from tercel.messages import ToolCall
from tercel.tools import Tool, injected_values, jsonable, peel

Context = InvocationContext | ReadonlyContext
Questions = dict[str, ToolConfirmation]  # With their answers, if any, by the id of a call.
Responses = AsyncGenerator[LlmResponse, None]

_KEY = "tercel_paused"
_APP_OPTIONS = ("events_compaction_config", "context_cache_config", "resumability_config")
_OPTIONS = {*LlmAgent.model_fields, *_APP_OPTIONS, "plugins"} - {"name", "instruction", "model"}
_REFUSED_OPTIONS = {
    "mode": "only a chat has turns to guard",
    "parallel_worker": "only a chat has turns to guard",
    "code_executor": "the model's code would run without a call to check",
    "output_schema": "a refusal or a rewritten reply would not fit it",
    "retry_config": "a second try would repeat a turn that has ended",
    "resumability_config": "it would run calls again that no orbital has checked",
}


class ADKConnector(FrameworkConnector[App]):
    """Builds an `App`, for any of ADK's runners.

    Args:
        model: one of ADK's models or its name, or whatever `TercelModel` takes.
        options: keywords of `LlmAgent` and of `App`. `tools` and `plugins` join tercel's own.
    """

    def __init__(self, model: BaseLlm | AnyModel = None, **options: Any) -> None:
        super().__init__(model, options, _OPTIONS)
        self._tools = listed(options.pop("tools", None))
        self.tool_names = [name_of(one) for one in self._tools if not isinstance(one, BaseToolset)]
        self.finds_more_tools = len(self.tool_names) < len(self._tools)

    def build(self, atom: Atom[Any], engine: Engine) -> App:
        options, guard, name = dict(self._options), GuardPlugin(engine), _identifier(atom.name)
        _check_options(self.model, options)
        check_tools(engine, self._tools)
        plugins = [guard, *listed(options.pop("plugins", None))]
        of_app = {key: options.pop(key) for key in _APP_OPTIONS if key in options}
        ours = {"before_tool_callback": guard.check_arguments, "on_tool_error_callback": _as_result}
        options |= {key: [*listed(options.get(key)), last] for key, last in ours.items()}
        options["mode"], system_prompt = "chat", atom.system_prompt
        try:
            agent = GuardedAgent(
                name=name,
                model=self.model,
                # In a plain string, ADK would take "{braces}" for the names of state.
                instruction=lambda _: system_prompt,
                tools=[*(AtomTool(tool, guard.carry_out) for tool in engine.tools), *self._tools],
                guard=guard,
                **options,
            )
            return App(name=name, root_agent=agent, plugins=plugins, **of_app)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f" {part}" for part in first["loc"][:1])
            raise TercelConfigError(f"ADK refuses the option{where}: {first['msg']}") from error

    def _as_model(self, model: Any) -> BaseLlm | str:
        return model if isinstance(model, BaseLlm) else as_model(model, TercelModel)

    async def _generate(self, model: Any, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
        llm = LLMRegistry.new_llm(model) if isinstance(model, str) else model
        request = LlmRequest(model=llm.model, contents=[saying("user", prompt)])
        request.append_instructions([system])
        request.set_output_schema(schema)
        async with aclosing(llm.generate_content_async(request, stream=False)) as responses:
            texts = [reply_text(one.content) async for one in responses if not one.partial]
        return schema.model_validate_json("".join(texts))


def _identifier(name: str) -> str:
    """A name that ADK takes for both an agent and an app."""
    name = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return name if name[0].isalpha() and name != "user" else f"agent_{name}"


class GuardPlugin(BasePlugin):
    """Starts each turn, and keeps it for the agent until `end`.

    Only a plugin sees the message before it is stored, and has first say on a tool.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__("tercel")
        self.engine = engine
        # `None` is a run that only brings some of the answers that a pause waits for.
        self._turns: dict[tuple[int, str], Turn | None] = {}

    def has_no_work(self, ctx: Context) -> bool:
        return _key(ctx) in self._turns and self._turns[_key(ctx)] is None

    def turn(self, ctx: Context) -> Turn:
        if (turn := self._turns.get(_key(ctx))) is None:
            raise refusals.unguardable(
                "this run",
                "it has no new message that came through the app's plugin",
                "give the runner the whole app, as in Runner(app=...), and pass new_message.",
            )
        return turn

    async def end(self, ctx: InvocationContext, error: BaseException | None = None) -> None:
        """Report the turn, unless that is done. A caller may leave once it has the last event."""
        if (turn := self._turns.pop(_key(ctx), None)) is None:
            return
        # A pause ends on calls, so it can finish too.
        if turn.is_delivered and turn.state.can_finish and not isinstance(error, Exception):
            await self.engine.finish_turn(turn.state, ending="paused" if turn.is_paused else None)
        elif error or ctx.is_aborted:
            await self.engine.abort_turn(turn.state, error or asyncio.CancelledError())
        else:
            await self.engine.abort_turn(turn.state, CallError("E_EMPTY", "the run gave no reply."))

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> types.Content | None:
        ctx, engine = invocation_context, self.engine
        if ctx.plugin_manager.plugins[0] is not self:
            raise refusals.unguardable("this app", "tercel's plugin is not its first")
        if ctx.run_config:
            _check_run_config(engine, ctx.run_config)
        parts = parts_of(user_message)
        if any(part.function_response for part in parts):
            answered = read_answers(ctx.session.events, user_message)
            self._turns[_key(ctx)] = answered and Turn.resume(
                engine, answered[0].turn, session=ctx.session, resumed=answered
            )
            return None
        if engine.enforces("input"):
            require_text("input orbitals", parts)
        text = user_text(user_message)
        turn = Turn.start(engine, ctx.session.id, session=ctx.session)
        async with aborting(engine, turn.state):
            passed = await turn.admit(text, read_history(ctx.session.events))
        self._turns[_key(ctx)] = turn
        # Returning a message keeps the later plugins from seeing the one that it replaces.
        return None if passed == text else saying("user", passed)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> None:
        if invocation_context.is_aborted and event.error_code:
            await self.end(invocation_context)  # The only sign of a cancel before the agent starts.
        elif event.content and (turn := self._turns.get(_key(invocation_context))):
            if turn.reply is not None:
                event.content = saying("model", turn.reply)
            elif not event.partial:  # Another plugin may reply before the agent has started.
                await turn.screen_event(event)
            has_calls = event.get_function_calls() or event.get_function_responses()
            is_empty = not (has_calls or reply_text(event.content).strip())
            turn.is_delivered = event.is_final_response() and not is_empty

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        await self.end(invocation_context)

    async def on_run_error_callback(
        self, *, invocation_context: InvocationContext, error: Exception
    ) -> None:
        await self.end(invocation_context, error)

    async def before_model_callback(self, *, llm_request: LlmRequest, **given: Any) -> None:
        if turn := self._turns.get(_key(given["callback_context"])):
            turn.tools = llm_request.tools_dict

    async def before_tool_callback(self, *, tool_context: ToolContext, **_: Any) -> Response | None:
        return await self.turn(tool_context).before_tool(tool_context)

    async def after_tool_callback(self, *, tool_context: ToolContext, **given: Any) -> Any:
        return await self.turn(tool_context).after_tool(given["result"], tool_context)

    async def carry_out(self, tool_context: ToolContext) -> Response:
        return await self.turn(tool_context).carry_out(tool_context)

    def check_arguments(self, tool: BaseTool, args: object, tool_context: ToolContext) -> None:
        """The last of the agent's callbacks before a tool."""
        call = self.turn(tool_context).decision(tool_context.function_call_id).call
        if jsonable(args) != jsonable(call.arguments):
            raise refusals.changed_call(call.name)


class GuardedAgent(LlmAgent):
    """Passes every event through the guards on its way out. It runs only in `guard`'s app."""

    guard: GuardPlugin = Field(exclude=True, repr=False)

    async def run_async(self, parent_context: InvocationContext) -> AsyncGenerator[Event, None]:
        if self.guard.has_no_work(ctx := parent_context):
            return
        turn = self.guard.turn(ctx)
        try:
            if self.sub_agents or self.parent_agent:
                raise refusals.other_agent("a tree of agents")
            if turn.reply is not None:
                event = Event(invocation_id=ctx.invocation_id, author=self.name, branch=ctx.branch)
                event.content = saying("model", turn.reply)
                if self.output_key:
                    event.actions.state_delta[self.output_key] = turn.reply
                yield event
            else:
                async with aclosing(super().run_async(ctx)) as events:
                    async for event in events:
                        if await self._screen(turn, event):  # For the agent's own callbacks.
                            yield event
        except BaseException as error:
            await self.guard.end(ctx, error)
            raise
        await self.guard.end(ctx)

    async def canonical_model_async(self, ctx: ReadonlyContext) -> BaseLlm:
        # `model` stays as it was given, because ADK shapes a request by the model's class.
        inner = await super().canonical_model_async(ctx)
        return GuardedModel(model=inner.model, answer=partial(self.guard.turn(ctx).generate, inner))

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        turn = self.guard.turn(ctx)
        if turn.resumed:
            async with aclosing(turn.take_up(ctx, self)) as events:
                async for event in events:
                    yield event
                    if event.is_final_response() and event.content:
                        return
        async with aclosing(super()._run_async_impl(ctx)) as events:
            async for event in events:
                if await self._screen(turn, event):
                    for checked in await turn.follow(ctx, event):
                        yield checked
                if turn.is_paused:
                    return

    async def _run_live_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        raise refusals.unguardable("live mode", "it streams both ways, with no turn to hold back")
        yield

    async def _screen(self, turn: Turn, event: Event) -> bool:
        may_go = await turn.screen_event(event)
        if self.output_key and self.output_key in event.actions.state_delta:
            if text := reply_text(event.content):
                event.actions.state_delta[self.output_key] = text
            elif event.get_function_calls():
                del event.actions.state_delta[self.output_key]
        return may_go


class GuardedModel(BaseLlm):
    answer: Callable[[LlmRequest, bool], Responses]

    def generate_content_async(self, llm_request: LlmRequest, stream: bool = False) -> Responses:
        return self.answer(llm_request, stream)


def _as_result(tool: BaseTool, args: object, tool_context: object, error: Exception) -> Any:
    """Make a failure a result. Left to ADK, its message would be stored unchecked."""
    is_unknown = type(tool) is BaseTool  # ADK's stand-in, for which it has its own words.
    if is_unknown or isinstance(error, TercelConfigError):
        return None
    return {"error": raised(tool.name, error)}


def _key(ctx: Context) -> tuple[int, str]:
    # ADK copies a run's context freely, but all the copies share its session object.
    return id(ctx.session), ctx.invocation_id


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
        try:
            answers[asked[one.id]] = ToolConfirmation.from_response_dict(one.response or {})
        except ValueError as error:
            raise TercelConfigError(
                f'the answer to "{one.id}" is not a confirmation.',
                hint='send {"confirmed": True} or {"confirmed": False}.',
            ) from error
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


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """One turn, from the plugin's check of the message to the agent's last event.

    Attributes:
        tools: those that the step may call, by name.
        resumed: the step to take first, and the answers for it.
        is_delivered: the runner has taken an event that ends the turn.
    """

    session: Session
    tools: dict[str, BaseTool] = field(default_factory=dict)
    resumed: tuple[Paused, Questions] | None = None
    is_paused: bool = False
    is_delivered: bool = False
    _passed_text: tuple[bool, str] | None = None  # Whether it was a piece, and the text.
    _passed: dict[str | None, Response] = field(default_factory=dict)

    async def generate(self, model: BaseLlm, request: LlmRequest, stream: bool) -> Responses:
        """A model call under the output orbitals. ADK never holds a draft."""
        if name := hosted_tool_in(request):
            raise refusals.hosted_tool(name)
        check_tools(self.engine, request.tools_dict.values())
        if self.state.is_refusing and request.config.tools:
            none = types.FunctionCallingConfig(mode=types.FunctionCallingConfigMode.NONE)
            request.config.tool_config = types.ToolConfig(function_calling_config=none)
        attempt = partial(write_draft, model, request, stream, [])
        async with aclosing(self.respond(read_history(self.session.events), attempt)) as items:
            async for item in items:
                if isinstance(item, Draft):
                    yield self._let_out(item)
                elif stream:
                    self._passed_text = (True, item)
                    yield LlmResponse(content=saying("model", item), partial=True)

    async def screen_event(self, event: Event) -> bool:
        """Check text that a callback or a plugin wrote, and say whether `event` may go out."""
        text, has_calls = reply_text(event.content), bool(event.get_function_calls())
        if not (text.strip() or has_calls) or (bool(event.partial), text) == self._passed_text:
            return True
        if event.partial:
            return not self.engine.enforces("output")
        if text or not event.long_running_tool_ids:
            draft = Draft(LlmResponse(content=event.content), text, has_calls=has_calls)
            draft = await self.recheck(read_history(self.session.events), draft)
            event.content = self._let_out(draft).content
        return True

    def _let_out(self, draft: Draft[LlmResponse]) -> LlmResponse:
        self._passed_text = (False, draft.text)
        return only_passed(draft) if self.engine.enforces("output") else draft.response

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
        made = await internals.run_calls(ctx, cleared, self.tools, tool_confirmation_dict=confirmed)
        assert made is not None  # Only a long-running tool gives none.
        for event in await self.follow(ctx, made):
            yield event

    async def before_tool(self, tool_context: ToolContext) -> Response | None:
        """Wait for the call's place, and return what stands in for its result if it is not to run.

        ADK starts all calls at once, each in a task of its own, which ends when the call has.
        """
        call, task = self.decision(tool_context.function_call_id).call, asyncio.current_task()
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

    async def carry_out(self, tool_context: ToolContext) -> Response:
        """Run one of the atom's tools."""
        call = self.decision(tool_context.function_call_id).call
        values = _injected(self.engine.tools.get(call.name), tool_context)
        outcome = await self.perform(call.id, values)
        return self._pass(call.id, write_result(outcome.result))

    async def after_tool(self, result: object, tool_context: ToolContext) -> Response | None:
        """Check a result before ADK's callbacks and spans see it; `None` leaves it as it is."""
        key = tool_context.function_call_id
        if self.decision(key).kind == "skip":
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
        tools: dict[str, Tool] = {}
        for one in filter(None, (self.tools.get(call.name) for call in calls)):
            if declared := internals.declaration_of(one):
                tools[one.name] = describe(one, declared)
        self._passed, history = {}, read_history(self.session.events)
        step = await self.check(calls, history, answers=answers, tools=tools)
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
        decision = await self.result(self.decision(key).call.id, value, failure=failure)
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

    def decision(self, key: str | None) -> CallDecision:
        decision = self.step.decisions.get(key or "")
        if decision is None or decision.kind == "ask":
            raise refusals.unguardable(f'the call "{key}"', "it began before its check")
        return decision


def _injected(tool: Tool, tool_context: ToolContext) -> dict[str, Any]:
    """The session's state by bare names, where the narrowest scope wins, and `tool_context`."""
    state = tool_context.state.to_dict()
    values: dict[str, Any] = {}
    for scope in (State.APP_PREFIX, State.USER_PREFIX, "", State.TEMP_PREFIX):
        values |= {key.removeprefix(scope): state[key] for key in state if key.startswith(scope)}
    values["tool_context"] = tool_context
    return injected_values([tool], values, how='state_delta={"temp:NAME": ...} to the run')


def _check_options(model: object, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value and name in ("sub_agents", "parent_agent"):
            raise refusals.other_agent(name)
        if value and name in _REFUSED_OPTIONS and (name, value) != ("mode", "chat"):
            raise refusals.unguardable(name, _REFUSED_OPTIONS[name])
    if getattr(model, "use_interactions_api", False):
        raise refusals.server_history("use_interactions_api")


def _check_run_config(engine: Engine, config: RunConfig) -> None:
    window = config.get_session_config
    if config.support_cfc:
        raise refusals.unguardable("support_cfc", "it runs the model in live mode")
    if window and (window.num_recent_events is not None or window.after_timestamp):
        raise refusals.unguardable("get_session_config", "the orbitals need the whole history")
    if config.model_input_context and engine.enforces("input"):
        raise refusals.unguardable("model_input_context", "input orbitals check only the message")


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
