"""What makes a plain `Runner.run` guarded.

The SDK stores a run's input before it calls any hook of the agent, and has no hook for a run's
end. So this runner goes in front of the one that `Runner` delegates to. It hands every other
agent's run to that one unchanged.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any, cast

from agents import Agent, RunConfig, RunResult, RunResultStreaming, RunState, StreamEvent
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from tercel.connectors.openai_agents._agent import GuardedAgent
from tercel.connectors.openai_agents._guarded_model import GuardedModel
from tercel.connectors.openai_agents._run import GuardedRun
from tercel.connectors.openai_agents._streaming import StreamingModel
from tercel.connectors.openai_agents._turn import active_turn

_lock = threading.Lock()


class UntracedModel(StreamingModel):
    """A run that starts on such a model has the SDK's tracing off."""


def install_runner() -> None:
    with _lock:
        if not isinstance(inner := get_default_agent_runner(), _Runner):
            set_default_agent_runner(_Runner(inner))


class _Runner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if not (agent := _guarded(starting_agent, input, options)):
            with _passing_on(starting_agent, options):
                return await self._inner.run(starting_agent, input, **options)
        return await GuardedRun(agent, input, options).run(
            lambda checked, guarded: self._inner.run(agent, checked, **guarded)
        )

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if _guarded(starting_agent, input, options):
            return super().run_sync(starting_agent, input, **options)  # It drives `self.run`.
        with _passing_on(starting_agent, options):
            return self._inner.run_sync(starting_agent, input, **options)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> RunResultStreaming:
        if not (agent := _guarded(starting_agent, input, options)):
            with _passing_on(starting_agent, options):
                return self._inner.run_streamed(starting_agent, input, **options)
        return _Stream(self._inner, agent, GuardedRun(agent, input, options))


def _guarded(agent: Agent[Any], input: Any, options: dict[str, Any]) -> GuardedAgent | None:
    """The agent whose guards this run needs. A resumed run goes on with the one in its state."""
    config = options.get("run_config")
    if isinstance(getattr(config, "model", None), GuardedModel):
        return None
    candidates = (input._current_agent if isinstance(input, RunState) else None, agent)
    return next((one for one in candidates if isinstance(one, GuardedAgent)), None)


@contextmanager
def _passing_on(agent: Agent[Any], options: dict[str, Any]) -> Iterator[None]:
    config = options.get("run_config") or {}
    model = config.model if isinstance(config, RunConfig) else config.get("model")
    if isinstance(model or agent.model, UntracedModel):
        options["run_config"] = (
            replace(config, tracing_disabled=True)
            if isinstance(config, RunConfig)
            else config | {"tracing_disabled": True}
        )
    # A tool or a judge may start this run, and the turn around it is not its own. That turn is
    # passed on only to a second runner of this kind, further down, along with its model.
    token = active_turn.set(active_turn.get() if isinstance(model, GuardedModel) else None)
    try:
        yield
    finally:
        active_turn.reset(token)


class _Stream(RunResultStreaming):
    """`run_streamed` must return at once, but the SDK's run may start only after the input check.

    So this starts empty, and from then on shares all its state with the SDK's result.
    """

    def __init__(self, runner: AgentRunner, agent: GuardedAgent, run: GuardedRun) -> None:
        super().__init__(
            input=[],
            new_items=[],
            raw_responses=[],
            final_output=None,
            input_guardrail_results=[],
            output_guardrail_results=[],
            tool_input_guardrail_results=[],
            tool_output_guardrail_results=[],
            context_wrapper=run.context,
            current_agent=agent,
            current_turn=0,
            max_turns=None,
            _current_agent_output_schema=None,
            trace=None,
        )
        self._started = started = asyncio.Event()

        async def start(input: Any, options: dict[str, Any]) -> RunResultStreaming:
            result = runner.run_streamed(agent, input, **options)
            loop_task, result.run_loop_task = result.run_loop_task, self.run_loop_task
            result._cancel_mode = self._cancel_mode
            self.__dict__ = result.__dict__
            # Collecting `result` would release the agent from the state that is now shared.
            self._started, self._twin = started, result
            started.set()
            assert loop_task is not None
            await loop_task
            return self

        def end(_: object) -> None:
            self.is_complete = True
            started.set()

        self.run_loop_task = asyncio.create_task(run.run(start))
        self.run_loop_task.add_done_callback(end)

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        events = cast("AsyncGenerator[StreamEvent, None]", super().stream_events())
        async with aclosing(events):
            async for event in events:
                yield event
