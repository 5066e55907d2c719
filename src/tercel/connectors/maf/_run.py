"""What one run's three layers of middleware share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import agent_framework as af
from agent_framework._middleware import AgentMiddlewarePipeline, ChatMiddlewarePipeline

from tercel.connectors.maf._session import Paused, SessionState
from tercel.errors import TercelConfigError
from tercel.guards import Engine, TurnState

Next = Callable[[], Awaitable[None]]


@dataclass
class Run:
    """One turn, as one `agent.run`.

    Attributes:
        reply: what the input orbitals say in the place of the model.
        resumed: the step that a person has answered, until it is taken up.
        paused: the step on which this run stopped.
        released: each piece of text that the output orbitals have let out.
        message_ids: of the messages that hold it.
    """

    engine: Engine
    turn: TurnState
    session: af.AgentSession | None
    reply: str | None = None
    resumed: Paused | None = None
    paused: Paused | None = None
    released: list[str] = field(default_factory=list)
    message_ids: set[str] = field(default_factory=set)

    def remember(self) -> None:
        SessionState(self.turn.is_tainted, self.paused).save(self.session)

    def spend(self, pause: Paused) -> None:
        """Take `pause` out of the session before its calls run, so that they run only once."""
        waiting = SessionState.load(self.session).pause
        if waiting is None or waiting.turn != pause.turn:
            raise TercelConfigError("another run has already answered this request for approval.")
        self.resumed = None
        self.remember()


async def call_inside(context: af.AgentContext | af.ChatContext, call_next: Next) -> Any:
    """Run the rest of the pipeline, and return its result with its stream hooks attached.

    The framework attaches all hooks when the outermost middleware returns, so those of inner
    middleware would change text after the guards had passed it. A pipeline of our own attaches
    them inside, and `context` is left as it was, ready for another attempt.
    """
    before = {
        name: copy(value) if isinstance(value, list) else value
        for name, value in vars(context).items()
        if name.lstrip("_").startswith("stream_") or name in ("options", "result")
    }

    async def rest(*_: Any) -> None:
        await call_next()

    is_agent = isinstance(context, af.AgentContext)
    pipeline: Any = AgentMiddlewarePipeline(rest) if is_agent else ChatMiddlewarePipeline(rest)
    try:
        context.result = None
        return await pipeline.execute(context, final_handler=rest)
    finally:
        vars(context).update(before)
