"""The connector, and the app that it builds: an agent and a plugin."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent, RunConfig
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.apps import App
from google.adk.events import Event
from google.adk.models import BaseLlm, LLMRegistry
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.tool_context import ToolContext
from google.genai import types
from pydantic import Field, ValidationError

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, as_model, limits_of
from tercel.connectors._turn import aborting, raised
from tercel.connectors.adk._model import (
    AtomTool,
    Response,
    TercelModel,
    parts_of,
    read_history,
    reply_text,
    require_text,
    saying,
    user_text,
)
from tercel.connectors.adk._turn import (
    GuardedModel,
    Replies,
    Turn,
    check_tools,
    name_of,
    read_answers,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import Atom, Connector, Engine, ModelT

Context = InvocationContext | ReadonlyContext

_APP_OPTIONS = ("events_compaction_config", "context_cache_config", "resumability_config")
_OPTIONS = {*LlmAgent.model_fields, *_APP_OPTIONS, "plugins"} - {"name", "instruction", "model"}
_OTHER_AGENTS = ("sub_agents", "parent_agent")
_REFUSED_OPTIONS = {
    "mode": "only a chat has turns to guard",
    "parallel_worker": "only a chat has turns to guard",
    "code_executor": "the model's code would run without a call to check",
    "output_schema": "a refusal or a rewritten reply would not fit it",
    "retry_config": "a second try would repeat a turn that has ended",
    "resumability_config": "it would run calls again that no orbital has checked",
}


class ADKConnector(Connector[App]):
    """Builds an `App`, for any of ADK's runners.

    Args:
        model: one of ADK's models or its name, or whatever `TercelModel` takes.
        options: keywords of `LlmAgent` and of `App`. `tools` and `plugins` join tercel's own.
    """

    def __init__(self, model: BaseLlm | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_model(model)
        self.limits = limits_of(self.model)
        self._tools = _listed(options.pop("tools", None))
        self._options = options
        self.tool_names = [name_of(one) for one in self._tools if not isinstance(one, BaseToolset)]
        self.finds_more_tools = len(self.tool_names) < len(self._tools)

    def build(self, atom: Atom[Any], engine: Engine) -> App:
        options, guard, name = dict(self._options), GuardPlugin(engine), _identifier(atom.name)
        _check_options(self.model, options)
        check_tools(engine, self._tools)
        plugins = [guard, *_listed(options.pop("plugins", None))]
        of_app = {key: options.pop(key) for key in _APP_OPTIONS if key in options}
        for key, last in (
            ("before_tool_callback", guard.last_before_tool),
            ("on_tool_error_callback", _error_as_result),
        ):
            options[key] = [*_listed(options.get(key)), last]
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

    async def generate_structured(
        self, model: BaseLlm | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        llm = LLMRegistry.new_llm(chosen) if isinstance(chosen, str) else chosen
        request = LlmRequest(model=llm.model, contents=[saying("user", prompt)])
        request.append_instructions([system])
        request.set_output_schema(schema)
        async with aclosing(llm.generate_content_async(request, stream=False)) as responses:
            texts = [reply_text(one.content) async for one in responses if not one.partial]
        return schema.model_validate_json("".join(texts))


def _as_model(model: BaseLlm | AnyModel) -> BaseLlm | str:
    return model if isinstance(model, BaseLlm) else as_model(model, TercelModel)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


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
                await Replies(turn).screen(event)
            turn.is_delivered = event.is_final_response() and _settles(event)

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

    async def last_before_tool(
        self, tool: BaseTool, args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        self.turn(tool_context).check_arguments(args, tool_context)


class GuardedAgent(LlmAgent):
    """Passes every event through the guards on its way out. It runs only in `guard`'s app."""

    guard: GuardPlugin = Field(exclude=True, repr=False)

    async def run_async(self, parent_context: InvocationContext) -> AsyncGenerator[Event, None]:
        if self.guard.has_no_work(parent_context):
            return
        turn = self.guard.turn(parent_context)
        try:
            if self.sub_agents or self.parent_agent:
                raise refusals.other_agent("a tree of agents")
            if turn.reply is not None:
                yield self._reply_event(parent_context, turn.reply)
            else:
                async with aclosing(super().run_async(parent_context)) as events:
                    async for event in events:
                        if await self._screen(turn, event):  # For the agent's own callbacks.
                            yield event
        except BaseException as error:
            await self.guard.end(parent_context, error)
            raise
        await self.guard.end(parent_context)

    async def canonical_model_async(self, ctx: ReadonlyContext) -> BaseLlm:
        # `model` stays as it was given, because ADK shapes a request by the model's class.
        inner = await super().canonical_model_async(ctx)
        return GuardedModel(model=inner.model, inner=inner, replies=Replies(self.guard.turn(ctx)))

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
        may_go = await Replies(turn).screen(event)
        if self.output_key and self.output_key in event.actions.state_delta:
            if text := reply_text(event.content):
                event.actions.state_delta[self.output_key] = text
            elif event.get_function_calls():
                del event.actions.state_delta[self.output_key]
        return may_go

    def _reply_event(self, ctx: InvocationContext, text: str) -> Event:
        event = Event(invocation_id=ctx.invocation_id, author=self.name, branch=ctx.branch)
        event.content = saying("model", text)
        if self.output_key:
            event.actions.state_delta[self.output_key] = text
        return event


def _error_as_result(
    tool: BaseTool, args: dict[str, Any], tool_context: ToolContext, error: Exception
) -> Response | None:
    """Make a failure a result. Left to ADK, its message would be stored unchecked."""
    is_unknown = type(tool) is BaseTool  # ADK's stand-in, for which it has its own words.
    if is_unknown or isinstance(error, TercelConfigError):
        return None
    return {"error": raised(tool.name, error)}


def _key(ctx: Context) -> tuple[int, str]:
    # ADK copies a run's context freely, but all the copies share its session object.
    return id(ctx.session), ctx.invocation_id


def _settles(event: Event) -> bool:
    has_calls = event.get_function_calls() or event.get_function_responses()
    return bool(has_calls or reply_text(event.content).strip())


def _check_options(model: object, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value and name in _OTHER_AGENTS:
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
        raise refusals.unguardable(
            "model_input_context", "the input orbitals check only the message"
        )
