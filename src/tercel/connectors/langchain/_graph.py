"""The agent's graph, with the input checked ahead of it and the turn reported after it.

Middleware cannot do either: the input is in a checkpoint before any hook runs, and no hook hears of
a run that fails or is left. `invoke`, `batch` and the event streams all go through these streams.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config, patch_configurable
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, StateSnapshot

from tercel.connectors._shared import refusals
from tercel.connectors.langchain._input import Input, read_input, require_plain_resume
from tercel.connectors.langchain._run import RUN_KEY, SAVED_KEY, Run
from tercel.errors import TercelConfigError
from tercel.guards import Engine, InputDecision

Graph = CompiledStateGraph[Any, Any, Any, Any]


class GuardedGraph(Graph):
    def __init__(self, *, engine: Engine, **attributes: Any) -> None:
        super().__init__(**attributes)
        self.engine = engine

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        run, whole = self._new_run(config)
        snapshot = self.get_state(whole) if run.has_checkpointer else None
        arrival, error = _open(run, input, whole, snapshot), None
        try:
            if arrival:
                input = _admit(run, arrival, run.turn.input(arrival.text, arrival.history))
            yield from super().stream(input, patch_configurable(config, {RUN_KEY: run}), **options)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if run.opened and (failure := run.failure(error)) is not None:
                run.turn.abort(failure)
            elif run.opened:
                run.turn.finish(ending=run.ending)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        run, whole = self._new_run(config)
        snapshot = await self.aget_state(whole) if run.has_checkpointer else None
        arrival, error = _open(run, input, whole, snapshot), None
        try:
            if arrival:
                decision = await self.engine.run_input(
                    run.turn.state, message=arrival.text, history=arrival.history
                )
                input = _admit(run, arrival, decision)
            chunks = super().astream(input, patch_configurable(config, {RUN_KEY: run}), **options)
            async with aclosing(cast("AsyncGenerator[Any, None]", chunks)):
                async for chunk in chunks:
                    yield chunk
        except BaseException as raised:
            error = raised
            raise
        finally:
            if run.opened and (failure := run.failure(error)) is not None:
                await self.engine.abort_turn(run.turn.state, failure)
            elif run.opened:
                await self.engine.finish_turn(run.turn.state, ending=run.ending)

    def astream_events(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        events = super().astream_events(input, config, **options)
        return _without_input(events, input) if isinstance(events, AsyncGenerator) else events

    def _new_run(self, config: RunnableConfig | None) -> tuple[Run, RunnableConfig]:
        """A run, and its config with what the graph and any enclosing run add to it."""
        whole = ensure_config(self.config, config)
        if whole["configurable"].get("checkpoint_ns"):
            raise refusals.unguardable(
                "an agent that is a subgraph",
                "the outer graph would store its input",
                'call it from the node with {"configurable": {"thread_id": ...}} of its own.',
            )
        run = Run(self.engine, self._resolve_checkpointer(whole) is not None)
        if run.has_checkpointer and whole["configurable"].get("thread_id") is None:
            raise TercelConfigError(
                "an agent with a checkpointer needs a thread.",
                hint='pass {"configurable": {"thread_id": ...}} as the config.',
            )
        return run, whole


def _open(
    run: Run, given: object, config: RunnableConfig, snapshot: StateSnapshot | None
) -> Input | None:
    """Start a turn and return what is to be checked, or go on with the thread's turn."""
    state = snapshot.values if snapshot else {}
    if given is None or isinstance(given, Command):
        if given is not None:
            require_plain_resume(given)
        if snapshot and snapshot.tasks and (saved := state.get(SAVED_KEY)):
            run.resume(saved)
        return None
    arrival = read_input(given, state.get("messages", ()), run)
    thread = config["configurable"].get("thread_id")
    run.start(None if thread is None else str(thread), state)
    return arrival


def _admit(run: Run, arrival: Input, decision: InputDecision) -> dict[str, Any]:
    run.reply = decision.reply
    return arrival.checked(decision)


async def _without_input(events: AsyncGenerator[Any, None], given: object) -> AsyncIterator[Any]:
    """LangChain puts the caller's own input, which is unchecked, in the first event."""
    async with aclosing(events):
        async for event in events:
            if event["data"].get("input") is given:
                event["data"].pop("input", None)
            yield event
