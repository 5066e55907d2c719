"""The agent that an atom is built into."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from agents import Agent, ModelSettings, RunContextWrapper, Tool

from tercel.connectors._shared import refusals
from tercel.connectors.openai_agents._tools import guard
from tercel.connectors.openai_agents._turn import active_turn, current_turn
from tercel.errors import TercelConfigError
from tercel.guards import Engine


class _Tripwire(ModelSettings):
    """Stops a run that came round tercel's runner.

    Resolving the settings is all that the SDK asks of an agent before it stores the raw input.
    """

    def resolve(self, override: ModelSettings | dict[str, Any] | None) -> ModelSettings:
        current_turn()
        return ModelSettings(**_values(super().resolve(override)))


def _values(settings: ModelSettings) -> dict[str, Any]:
    return {one.name: getattr(settings, one.name) for one in fields(ModelSettings)}


@dataclass
class GuardedAgent(Agent[Any]):
    """An `Agent` whose runs go through `engine`. So do those of its clones."""

    engine: Engine = field(kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self.model_settings = _Tripwire(**_values(self.model_settings))
        self.tools = _guard_all(self.tools)
        self.refuse_unguardable()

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

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """With those of the MCP servers, and any that were added since the build, guarded too."""
        if (turn := active_turn.get()) and turn.agent is self:
            turn.context = run_context
        return _guard_all(await super().get_all_tools(run_context))

    async def get_system_prompt(self, run_context: RunContextWrapper[Any]) -> str | None:
        current_turn(self)  # The SDK asks before each model call, also after a handoff.
        return await super().get_system_prompt(run_context)


def _guard_all(tools: Sequence[object]) -> list[Tool]:
    guarded: list[Tool] = [guard(tool) for tool in tools]
    for name, count in Counter(tool.name for tool in guarded).items():
        if count > 1:
            raise TercelConfigError(f'two tools are named "{name}".', hint="rename one.")
    return guarded
