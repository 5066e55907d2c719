"""The connector, its agent, and one guarded run of that, from its input to its one report.

The user's message is checked before the SDK sees it, since the SDK stores it at once.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import agents as sdk
from agents.memory import is_openai_responses_compaction_aware_session
from agents.run_config import ToolExecutionConfig

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, as_model, limits_of, read_role
from tercel.connectors._turn import aborting
from tercel.connectors.openai_agents import _internals as internals
from tercel.connectors.openai_agents._model import TercelModel, as_items, read_messages, read_text
from tercel.connectors.openai_agents._turn import (
    GuardedModel,
    Turn,
    current_turn,
    guard,
    injected,
    offer,
    read_pause,
)
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Connector, Engine, ModelT, generate_with

_OPTIONS = {one.name for one in fields(sdk.Agent)} - {"name", "instructions", "model"}
_SERVER_HISTORY = ("conversation_id", "previous_response_id", "auto_previous_response_id")
_ALL_ITEMS = 1_000_000


class OpenAIAgentsConnector(Connector[sdk.Agent[Any]]):
    """Builds an `agents.Agent` that is guarded under `Runner.run`, `run_sync` and `run_streamed`.

    Args:
        model: one of the SDK's models or its name, or whatever `TercelModel` takes.
        options: other keywords of `Agent`. Its `tools` are guarded and join the atom's.
    """

    def __init__(self, model: sdk.Model | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_model(model)
        self.limits = limits_of(self.model)
        self._tools = list(options.pop("tools", None) or ())
        self._options = options
        self.tool_names = [one.name for one in self._tools if isinstance(one, sdk.FunctionTool)]
        self.finds_more_tools = bool(options.get("mcp_servers"))

    def build(self, atom: Atom[Any], engine: Engine) -> sdk.Agent[Any]:
        agent = GuardedAgent(
            name=atom.name,
            instructions=atom.system_prompt,
            model=self.model,
            tools=[*map(offer, engine.tools), *self._tools],
            engine=engine,
            **self._options,
        )
        internals.install_runner()
        return agent

    async def generate_structured(
        self, model: sdk.Model | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        if isinstance(chosen, TercelModel):
            return await generate_with(chosen.router, system, prompt, schema)
        try:
            output = sdk.AgentOutputSchema(schema)
        except sdk.UserError:  # Not every schema has a strict form.
            output = sdk.AgentOutputSchema(schema, strict_json_schema=False)
        agent = sdk.Agent[Any](
            schema.__name__, instructions=system, model=chosen, output_type=output
        )
        result = await sdk.Runner.run(agent, prompt, run_config={"tracing_disabled": True})
        return result.final_output_as(schema)


def _as_model(model: sdk.Model | AnyModel) -> sdk.Model | str:
    return model if isinstance(model, sdk.Model) else as_model(model, TercelModel)


class _Tripwire(sdk.ModelSettings):
    """Stops a run that came round tercel's runner.

    Resolving the settings is all that the SDK asks of an agent before it stores the raw input.
    """

    def resolve(self, override: sdk.ModelSettings | dict[str, Any] | None) -> sdk.ModelSettings:
        current_turn()
        return sdk.ModelSettings(**_values(super().resolve(override)))


def _values(settings: sdk.ModelSettings) -> dict[str, Any]:
    return {one.name: getattr(settings, one.name) for one in fields(sdk.ModelSettings)}


@dataclass
class GuardedAgent(internals.BaseAgent):
    """An `Agent` whose runs go through `engine`. So do those of its clones."""

    engine: Engine = field(kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self.model_settings = _Tripwire(**_values(self.model_settings))
        self.tools = _guard_all(self.tools)
        self.refuse_unguardable()

    def guarded_run(self, input: Any, options: dict[str, Any]) -> GuardedRun:
        return GuardedRun(self, input, options)

    def refuse_unguardable(self) -> None:
        """An agent can be changed at any time, so each run asks again."""
        if self.handoffs:
            raise refusals.other_agent("handoffs")
        if self.prompt is not None:
            raise refusals.unguardable(
                "a stored prompt",
                "it may bring hosted tools",
                "put its text in the atom's instructions.",
            )
        if not self.engine.enforces("output"):
            return
        if self.output_type not in (None, str):
            raise refusals.unguardable(
                "output_type",
                "output orbitals read and reply in text",
                "validate the structure in its type instead.",
            )
        if self.tool_use_behavior != "run_llm_again":
            raise refusals.unguardable(
                "tool_use_behavior",
                "a tool's result would be a reply that skips the output orbitals",
                "leave it out, or use result orbitals instead.",
            )

    async def get_all_tools(self, run_context: sdk.RunContextWrapper[Any]) -> list[sdk.Tool]:
        """With those of the MCP servers, and any that were added since the build, guarded too."""
        if (turn := internals.active_turn.get()) and turn.agent is self:
            turn.context = run_context
        return _guard_all(await super().get_all_tools(run_context))

    async def get_system_prompt(self, run_context: sdk.RunContextWrapper[Any]) -> str | None:
        current_turn(self)  # The SDK asks before each model call, also after a handoff.
        return await super().get_system_prompt(run_context)


def _guard_all(tools: Sequence[object]) -> list[sdk.Tool]:
    guarded: list[sdk.Tool] = [guard(tool) for tool in tools]
    for name, count in Counter(tool.name for tool in guarded).items():
        if count > 1:
            raise TercelConfigError(f'two tools are named "{name}".', hint="rename one.")
    return guarded


class GuardedRun:
    """Takes the arguments of `Runner.run`, and raises at once for any that cannot be guarded."""

    def __init__(self, agent: GuardedAgent, input: Any, options: dict[str, Any]) -> None:
        self._agent, self._input, self._options = agent, input, options
        given = options.get("run_config")
        self._config = given if isinstance(given, sdk.RunConfig) else sdk.RunConfig(**(given or {}))
        self._owns_provider = given is not self._config and "model_provider" not in (given or {})
        self._session = options.get("session")
        self._pause = read_pause(input) if isinstance(input, sdk.RunState) else None
        context: Any = options.get("context")
        if context is None and self._pause:
            context = internals.context_of(input)
        if not isinstance(context, sdk.RunContextWrapper):
            context = sdk.RunContextWrapper(context)
        self.context: sdk.RunContextWrapper[Any] = context
        self._refuse_unguardable()

    def _refuse_unguardable(self) -> None:
        self._agent.refuse_unguardable()
        names = [name for name in _SERVER_HISTORY if self._options.get(name)]
        if is_openai_responses_compaction_aware_session(self._session):
            names.append("a compacting session")
        if names:
            raise refusals.server_history(names[0])
        injected(self._agent.engine.tools, self.context.context)

    async def run(self, start: internals.Start[internals.ResultT]) -> internals.ResultT:
        engine, stored = self._agent.engine, None
        execution = replace(self._config.tool_execution or ToolExecutionConfig())
        fields: Any = {"agent": self._agent, "execution": execution}
        if self._pause:
            turn = Turn.resume(engine, self._pause[0].turn, **fields)
        else:
            if self._session is not None:
                stored = await _read_session(self._session, self.context)
            conversation = getattr(self._session, "session_id", None) or self._config.group_id
            turn = Turn.start(engine, conversation, **fields)
        state = turn.state
        token = internals.active_turn.set(turn)
        try:
            async with aborting(engine, state):
                input = self._input
                if self._pause:
                    tools = await self._agent.get_all_tools(self.context)
                    await turn.check_again(*self._pause, input, tools)
                else:
                    input = await _check_input(turn, input, stored)
                try:
                    result = await start(input, self._guarded_options(turn))
                except sdk.ModelRefusalError:  # It is how the SDK hands over this kind of reply.
                    if state.is_settled:
                        await engine.finish_turn(state)
                    raise
                await self._end(turn, result)
                return result
        finally:
            internals.active_turn.reset(token)
            if self._owns_provider:
                await self._config.model_provider.aclose()

    def _guarded_options(self, turn: Turn) -> dict[str, Any]:
        model = self._config.model or self._agent.model
        if not isinstance(model, sdk.Model):
            model = self._config.model_provider.get_model(model)
        config = replace(
            self._config,
            model=GuardedModel(model, turn),
            tracing_disabled=True,
            tool_execution=turn.execution,
        )
        handlers = self._options.get("error_handlers") or {}
        screened = {kind: partial(_screened, turn, one) for kind, one in handlers.items() if one}
        return self._options | {"run_config": config, "error_handlers": screened}

    async def _end(self, turn: Turn, result: internals.Result) -> None:
        turn.keep_pause(result)
        state, stops_at_tools = turn.state, self._agent.tool_use_behavior != "run_llm_again"
        on_result = stops_at_tools and result.final_output is not None and state.can_finish
        if state.is_settled or result.interruptions or on_result:
            await turn.engine.finish_turn(state)
        elif internals.was_cancelled(result):
            await turn.engine.abort_turn(state, asyncio.CancelledError())
        else:  # A stream raises this only to its reader, and a handler keeps it from the caller.
            await turn.engine.abort_turn(state, sdk.MaxTurnsExceeded("the run had no step left"))


async def _screened(turn: Turn, handler: Callable[[Any], Any], given: Any) -> Any:
    """What an error handler gives, in any of its three forms, past the output orbitals."""
    answer = handler(given)
    match answer := await answer if inspect.isawaitable(answer) else answer:
        case str():
            return await turn.screen(answer)
        case sdk.RunErrorHandlerResult(final_output=str(text)):
            return replace(answer, final_output=await turn.screen(text))
        case {"final_output": str(text)}:
            return {**answer, "final_output": await turn.screen(text)}
    return answer


async def _read_session(session: sdk.Session, context: sdk.RunContextWrapper[Any]) -> list[Any]:
    """All of it. An untrusted result counts even after it has left the model's window."""
    options: dict[str, Any] = {}
    if getattr(getattr(session, "session_settings", None), "limit", None) is not None:
        options["limit"] = _ALL_ITEMS
    if "wrapper" in inspect.signature(session.get_items).parameters:
        options["wrapper"] = context
    return as_items(await session.get_items(**options))


async def _check_input(turn: Turn, input: Any, stored: list[Any] | None) -> Any:
    """Return what the SDK may have in the place of `input`. `stored` is the session's history."""
    arrival = Arrival(as_items(input), _role_of, is_stored=stored is not None)
    if not arrival.new:
        raise refusals.no_message("add one; to go on after an approval, pass the run's state.")
    reader: refusals.Reader | None = "input orbitals" if turn.engine.enforces("input") else None
    if reader and any(map(_is_reference, arrival.items)):
        raise refusals.unreadable(reader, "item_reference")
    message = Arrival.join(read_text(item.get("content"), reader) for item in arrival.new)
    history = read_messages([*(stored or ()), *arrival.others])
    passed = await turn.admit(message, history)
    if isinstance(input, str):
        return passed
    if passed == message:
        return arrival.items
    return arrival.replaced({"role": "user", "content": passed})


def _role_of(item: Any) -> str | None:
    return read_role(role) if (role := item.get("role")) else None


def _is_reference(item: Any) -> bool:
    """Whether it stands for an item on the server. Its type may be left out."""
    return "role" not in item and item.get("type") in (None, "item_reference")
