"""One guarded run, from before the SDK sees its input to its one report."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from agents import (
    MaxTurnsExceeded,
    Model,
    ModelRefusalError,
    RunConfig,
    RunContextWrapper,
    RunState,
)
from agents.memory import is_openai_responses_compaction_aware_session

from tercel.connectors._shared import aborting, refusals
from tercel.connectors.openai_agents._agent import GuardedAgent
from tercel.connectors.openai_agents._guarded_model import GuardedModel
from tercel.connectors.openai_agents._input import check_input, read_session
from tercel.connectors.openai_agents._paused import (
    Paused,
    Result,
    history_before,
    keep_pause,
    read_pause,
)
from tercel.connectors.openai_agents._tools import check_step, injected
from tercel.connectors.openai_agents._turn import Turn, active_turn

ResultT = TypeVar("ResultT", bound=Result)

_SERVER_HISTORY = ("conversation_id", "previous_response_id", "auto_previous_response_id")


class GuardedRun:
    """Takes the arguments of `Runner.run`, and raises at once for any that cannot be guarded."""

    def __init__(self, agent: GuardedAgent, input: Any, options: dict[str, Any]) -> None:
        self._agent, self._input, self._options = agent, input, options
        given = options.get("run_config")
        self._config = given if isinstance(given, RunConfig) else RunConfig(**(given or {}))
        self._owns_provider = given is not self._config and "model_provider" not in (given or {})
        self._session = options.get("session")
        self._pause = read_pause(input) if isinstance(input, RunState) else None
        context: Any = options.get("context")
        if context is None and self._pause:
            context = input._context
        if not isinstance(context, RunContextWrapper):
            context = RunContextWrapper(context)
        self.context: RunContextWrapper[Any] = context
        self._refuse_unguardable()

    def _refuse_unguardable(self) -> None:
        self._agent.refuse_unguardable()
        names = [name for name in _SERVER_HISTORY if self._options.get(name)]
        if is_openai_responses_compaction_aware_session(self._session):
            names.append("a compacting session")
        if names:
            raise refusals.server_history(names[0])
        injected(self._agent.engine.tools, self.context.context)

    async def run(self, start: Callable[[Any, dict[str, Any]], Awaitable[ResultT]]) -> ResultT:
        """`start` has the SDK run the checked input, with the options given, to its end."""
        engine, stored = self._agent.engine, None
        if self._pause:
            state = engine.resume_turn(self._pause[0].turn)
        else:
            if self._session is not None:
                stored = await read_session(self._session, self.context)
            conversation = getattr(self._session, "session_id", None) or self._config.group_id
            state = engine.start_turn(conversation_id=conversation)
        turn = Turn(self._agent, engine, state)
        token = active_turn.set(turn)
        try:
            async with aborting(engine, state):
                input = self._input
                if self._pause:
                    await self._check_again(turn, *self._pause)
                else:
                    input = await check_input(turn, input, stored)
                try:
                    result = await start(input, self._options | {"run_config": self._guard(turn)})
                except ModelRefusalError:  # It is how the SDK hands over this kind of reply.
                    if state.is_settled:
                        await engine.finish_turn(state)
                    raise
                await self._end(turn, result)
                return result
        finally:
            active_turn.reset(token)
            if self._owns_provider:
                await self._config.model_provider.aclose()

    async def _check_again(self, turn: Turn, paused: Paused, answers: dict[str, bool]) -> None:
        turn.history = history_before(paused, self._input)
        tools = await self._agent.get_all_tools(self.context)
        await check_step(turn, paused.proposals, tools, answers)

    def _guard(self, turn: Turn) -> RunConfig:
        model = self._config.model or self._agent.model
        if not isinstance(model, Model):
            model = self._config.model_provider.get_model(model)
        return replace(self._config, model=GuardedModel(model, turn), tracing_disabled=True)

    async def _end(self, turn: Turn, result: Result) -> None:
        keep_pause(turn, result)
        state, stops_at_tools = turn.state, self._agent.tool_use_behavior != "run_llm_again"
        on_result = stops_at_tools and result.final_output is not None and state.can_finish
        if state.is_settled or result.interruptions or on_result:
            await turn.engine.finish_turn(state)
        elif getattr(result, "_cancel_mode", "none") != "none":
            await turn.engine.abort_turn(state, asyncio.CancelledError())
        else:  # A stream raises this only to its reader, and a handler keeps it from the caller.
            await turn.engine.abort_turn(state, MaxTurnsExceeded("the run had no step left"))
