"""The connector whose framework is tercel itself."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from tercel.backends import ModelLike, open_backend
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Connector, Engine, ModelT, generate_with
from tercel.routing import Router

if TYPE_CHECKING:
    from tercel.agent._agent import Agent


def as_agent(given: object, complaint: str) -> Agent:
    """`given`, or the agent that it builds. Otherwise the error is `complaint` and what it is."""
    from tercel.agent._agent import Agent

    if isinstance(given, Atom) and isinstance(given.connector, NativeConnector):
        given = given.build()
    if isinstance(given, Agent):
        return given
    kind = type(given.connector if isinstance(given, Atom) else given).__name__
    raise TercelConfigError(
        f"{complaint} {'an atom with ' * isinstance(given, Atom)}a {kind}.",
        hint="it must be an Agent, or an Atom whose connector is a NativeConnector.",
    )


class NativeConnector(Connector["Agent"]):
    """Builds a tercel `Agent`.

    Args:
        model: a backend or a spec, as for `Agent`.
        max_steps: as for `Agent`, but enough by default for the model to answer from a result.
        settings: any other keywords of `Router`.
    """

    def __init__(self, model: ModelLike = None, *, max_steps: int = 4, **settings: Any) -> None:
        if misplaced := settings.keys() & {field.name for field in fields(Atom)}:
            raise TercelConfigError(
                f"a connector does not take {min(misplaced)}.", hint="give it to the Atom."
            )
        self.model = open_backend(model)
        self.limits = settings.get("limits", self.limits)
        self._settings: dict[str, Any] = settings | {"max_steps": max_steps}

    def build(self, atom: Atom[Any], engine: Engine) -> Agent:
        from tercel.agent._agent import Agent

        agent = Agent(
            atom.tools, model=self.model, instructions=atom.system_prompt, **self._settings
        )
        agent.engine = engine
        return agent

    async def generate_structured(
        self, model: ModelLike, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        router = Router(self.model if model is None else model)
        return await generate_with(router, system, prompt, schema)
