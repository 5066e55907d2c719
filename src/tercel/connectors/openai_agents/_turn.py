"""One guarded turn, as the runner, the model and the tools of a run share it."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agents import RunContextWrapper

from tercel.errors import TercelConfigError
from tercel.guards import CallDecision, Engine, TurnState
from tercel.messages import Message


@dataclass(frozen=True)
class Proposal:
    """A call as the model wrote it. `arguments` need not be JSON."""

    id: str
    name: str
    arguments: str


@dataclass
class Turn:
    """The last three fields are about the latest step of calls.

    Attributes:
        context: the SDK's wrapper for the run, known from its first step on.
        reply: what an input orbital says in the place of the model.
    """

    agent: object
    engine: Engine
    state: TurnState
    context: RunContextWrapper[Any] | None = None
    reply: str | None = None
    history: list[Message] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)
    decisions: dict[str, CallDecision] = field(default_factory=dict)

    @property
    def reasons(self) -> dict[str, str]:
        """Why a person is asked, by call id. While there is any, no call of the step runs."""
        return {key: one.reason or "" for key, one in self.decisions.items() if one.kind == "ask"}


active_turn: ContextVar[Turn | None] = ContextVar("tercel.openai_agents", default=None)


def current_turn(agent: object = None) -> Turn:
    """The turn that the runner opened, which must be that of `agent` if one is named."""
    turn = active_turn.get()
    if turn is None or (agent is not None and turn.agent is not agent):
        raise TercelConfigError(
            "a guarded agent or its tool was reached in a run that its guards did not start.",
            hint="pass the agent to Runner.run or use agent.as_tool(), not a handoff; and build "
            "it after any call of set_default_agent_runner.",
        )
    return turn
