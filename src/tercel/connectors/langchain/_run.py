"""One run of the graph: the turn that it takes, and what it keeps in the graph's state.

A run is one call of `invoke` or `stream`, and ends in one report. A turn that pauses spans several.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired

from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config

from tercel.connectors._shared import injected_values, read_saved
from tercel.errors import CallError, TercelConfigError
from tercel.guards import BlockingTurn, CallDecision, Engine
from tercel.messages import CallResult

# LangGraph leaves keys with this prefix out of checkpoints' metadata and of its debug streams.
RUN_KEY = "__pregel_tercel_run"
SAVED_KEY = "tercel_turn"
UNTRUSTED_KEY = "tercel_untrusted"

_FORMAT_VERSION = 1


class GuardedState(AgentState[Any]):
    """The unfinished turn, and whether the thread has ever held an untrusted result."""

    tercel_turn: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]
    tercel_untrusted: NotRequired[Annotated[bool, PrivateStateAttr]]


@dataclass(eq=False, repr=False)
class Run:
    """What the graph and its middleware share.

    Attributes:
        opened: the turn, unless the run goes on with a thread that has none.
        reply: what an input orbital said in the model's place.
        guidance: for the model call that is under way.
        unchecked: messages with calls as the model made them, reasoning included, by the id of
            what was stored for them. Only the model sees them again.
        cleared: the calls of this step that may run, by their ids.
        performed: what came of those of them that went to the atom's tools.
    """

    engine: Engine
    has_checkpointer: bool
    opened: BlockingTurn | None = None
    is_resumed: bool = False
    has_ended: bool = False
    reply: str | None = None
    guidance: str = ""
    unchecked: dict[str | None, AIMessage] = field(default_factory=dict)
    cleared: dict[str, CallDecision] = field(default_factory=dict)
    performed: dict[str, CallResult] = field(default_factory=dict)

    @property
    def turn(self) -> BlockingTurn:
        if self.opened is None:
            raise cannot_go_on()
        return self.opened

    def start(self, conversation_id: str | None, state: Mapping[str, Any]) -> None:
        # Middleware that sums up the history drops the result, and may keep what it planted.
        tainted = bool(state.get(UNTRUSTED_KEY))
        turn = self.engine.start_turn(conversation_id=conversation_id, tainted=tainted)
        self.opened = BlockingTurn(self.engine, turn)

    def resume(self, saved: Mapping[str, Any]) -> None:
        turn = read_saved("the paused run", saved, _FORMAT_VERSION, lambda saved: saved["turn"])
        self.opened = BlockingTurn(self.engine, self.engine.resume_turn(turn))
        self.is_resumed = True

    def injected(self, context: object) -> dict[str, Any]:
        return injected_values(self.engine.tools, context, how='context={"NAME": ...}')

    def save(self, **step: Any) -> dict[str, Any]:
        """The update of the state that lets another run go on with the turn.

        A turn whose message was blocked is not kept: its annotations may quote that message.
        """
        if self.turn.state.is_refusing or self.reply is not None:
            return {SAVED_KEY: None}
        return {SAVED_KEY: {"version": _FORMAT_VERSION, "turn": self.turn.state.save(), **step}}

    def failure(self, error: BaseException | None) -> BaseException | None:
        """What aborts the turn, now that the graph has stopped with `error`; or nothing."""
        turn = self.turn.state
        is_left_at_its_end = isinstance(error, GeneratorExit) and (self.has_ended or turn.pending)
        if error is not None and not is_left_at_its_end:
            return error
        if self.has_ended and not turn.can_finish:
            return CallError("E_EMPTY", "the run ended with no reply from the model.")
        return None

    @property
    def ending(self) -> Literal["paused"] | None:
        """LangGraph has pauses of its own, which leave a graph short of its end."""
        return None if self.has_ended or self.turn.state.is_settled else "paused"


def current_run(engine: Engine) -> Run:
    run = get_config().get("configurable", {}).get(RUN_KEY)
    if not isinstance(run, Run) or run.engine is not engine:
        raise TercelConfigError(
            "the agent's nodes were run outside the agent, so its input was not checked.",
            hint="call the graph that `Atom.build` returned.",
        )
    return run


def cannot_go_on() -> TercelConfigError:
    return TercelConfigError(
        "the thread holds no checked turn to go on with.", hint="send the message again."
    )


@contextmanager
def muted(*handlers: BaseCallbackHandler) -> Iterator[None]:
    """Let only `handlers` hear of the enclosed code. Streams and events are fed by callbacks."""
    token = var_child_runnable_config.set({**get_config(), "callbacks": list(handlers)})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
