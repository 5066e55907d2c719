"""All that uses a private or experimental part of the SDK.

The SDK stores a run's input before it calls any hook of the agent, and has no hook for a run's
end. So a runner of ours goes in front of the one that `Runner` delegates to. It hands every
other agent's run to that one unchanged.
"""

from __future__ import annotations

import asyncio
import copy
import math
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast

import agents as sdk
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.tool import _FailureHandlingFunctionToolInvoker, invoke_function_tool
from agents.tool_context import ToolContext

Result = sdk.RunResult | sdk.RunResultStreaming
ResultT = TypeVar("ResultT", bound=Result)
Start = Callable[[Any, dict[str, Any]], Awaitable[ResultT]]

active_turn: ContextVar[Any] = ContextVar("tercel.openai_agents", default=None)
_lock = threading.Lock()


class Run(Protocol):
    context: sdk.RunContextWrapper[Any]

    async def run(self, start: Start[ResultT]) -> ResultT:
        """`start` has the SDK run the checked input, with the options given, to its end."""


class BaseAgent(sdk.Agent[Any]):
    """An agent whose runs the runner hands to `guarded_run`."""

    def guarded_run(self, input: Any, options: dict[str, Any]) -> Run:
        raise NotImplementedError


class UntracedModel(sdk.Model):
    """A run that starts on such a model has the SDK's tracing off."""


class WrappedModel(sdk.Model):
    """The model of a guarded run that is under way."""

    inner: sdk.Model

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self.inner._cleanup_on_run_end(owner)


def context_of(state: sdk.RunState[Any]) -> sdk.RunContextWrapper[Any] | None:
    return state._context


def guardrail_results(run: Result | sdk.RunState[Any]) -> list[sdk.InputGuardrailResult]:
    if isinstance(run, sdk.RunState):
        return run._input_guardrail_results
    return run.input_guardrail_results


def items_of(state: sdk.RunState[Any]) -> list[Any]:
    """The conversation of a paused run, as input items."""
    made = [one for one in state._generated_items if one.type != "tool_approval_item"]
    given = sdk.ItemHelpers.input_to_new_input_list(state._original_input)
    return [*given, *(one.to_input_item() for one in made)]


def withdraw_approvals(context: sdk.RunContextWrapper[Any], call_ids: Collection[str]) -> None:
    """Have the SDK hold these calls back again. It would run an approved one at once."""
    for record in context._approvals.values():
        record.approved = [one for one in record.approved if one not in call_ids]


def was_cancelled(result: Result) -> bool:
    return getattr(result, "_cancel_mode", "none") != "none"


def is_agent(tool: sdk.FunctionTool) -> bool:
    return tool._is_agent_tool or tool._is_codex_tool


async def invoke(
    tool: sdk.FunctionTool, context: ToolContext[Any], arguments: str
) -> tuple[Any, bool]:
    """What the tool gives, and whether that is only the SDK's words for a failure or a timeout."""
    failures: list[object] = []
    tool, started = copy.copy(tool), time.monotonic()  # The copy has an invoker of its own.
    if isinstance(invoker := tool.on_invoke_tool, _FailureHandlingFunctionToolInvoker):
        log = invoker._on_handled_error
        invoker._on_handled_error = lambda *args: failures.append(log(*args))
    value = await invoke_function_tool(function_tool=tool, context=context, arguments=arguments)
    return value, bool(failures) or time.monotonic() - started >= (tool.timeout_seconds or math.inf)


def install_runner() -> None:
    with _lock:
        if not isinstance(inner := get_default_agent_runner(), _Runner):
            set_default_agent_runner(_Runner(inner))


class _Runner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(
        self, starting_agent: sdk.Agent[Any], input: Any, **options: Any
    ) -> sdk.RunResult:
        if not (agent := _guarded(starting_agent, input, options)):
            with _passing_on(starting_agent, options):
                return await self._inner.run(starting_agent, input, **options)
        return await agent.guarded_run(input, options).run(
            lambda checked, guarded: self._inner.run(agent, checked, **guarded)
        )

    def run_sync(self, starting_agent: sdk.Agent[Any], input: Any, **options: Any) -> sdk.RunResult:
        if _guarded(starting_agent, input, options):
            return super().run_sync(starting_agent, input, **options)  # It drives `self.run`.
        with _passing_on(starting_agent, options):
            return self._inner.run_sync(starting_agent, input, **options)

    def run_streamed(
        self, starting_agent: sdk.Agent[Any], input: Any, **options: Any
    ) -> sdk.RunResultStreaming:
        if not (agent := _guarded(starting_agent, input, options)):
            with _passing_on(starting_agent, options):
                return self._inner.run_streamed(starting_agent, input, **options)
        return _Stream(self._inner, agent, agent.guarded_run(input, options))


def _guarded(agent: sdk.Agent[Any], input: Any, options: dict[str, Any]) -> BaseAgent | None:
    """The agent whose guards this run needs. A resumed run goes on with the one in its state."""
    config = options.get("run_config")
    if isinstance(getattr(config, "model", None), WrappedModel):
        return None
    candidates = (input._current_agent if isinstance(input, sdk.RunState) else None, agent)
    return next((one for one in candidates if isinstance(one, BaseAgent)), None)


@contextmanager
def _passing_on(agent: sdk.Agent[Any], options: dict[str, Any]) -> Iterator[None]:
    config = options.get("run_config") or {}
    model = config.model if isinstance(config, sdk.RunConfig) else config.get("model")
    if isinstance(model or agent.model, UntracedModel):
        options["run_config"] = (
            replace(config, tracing_disabled=True)
            if isinstance(config, sdk.RunConfig)
            else config | {"tracing_disabled": True}
        )
    # A tool or a judge may start this run, and the turn around it is not its own. That turn is
    # passed on only to a second runner of this kind, further down, along with its model.
    token = active_turn.set(active_turn.get() if isinstance(model, WrappedModel) else None)
    try:
        yield
    finally:
        active_turn.reset(token)


class _Stream(sdk.RunResultStreaming):
    """`run_streamed` must return at once, but the SDK's run may start only after the input check.

    So this starts empty, and from then on shares all its state with the SDK's result.
    """

    def __init__(self, runner: AgentRunner, agent: BaseAgent, run: Run) -> None:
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

        async def start(input: Any, options: dict[str, Any]) -> sdk.RunResultStreaming:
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

    async def stream_events(self) -> AsyncIterator[sdk.StreamEvent]:
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        events = cast("AsyncGenerator[sdk.StreamEvent, None]", super().stream_events())
        async with aclosing(events):
            async for event in events:
                yield event
