"""The connector for Pydantic AI."""

from __future__ import annotations

import inspect
import os
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, capture_run_conversation, capture_run_messages
from pydantic_ai.models import Model

from tercel.backends import Backend, ModelLike
from tercel.connectors.pydantic_ai._agent import GuardedAgent
from tercel.connectors.pydantic_ai._model import TercelModel
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Engine
from tercel.guards._connector import Connector, ModelT
from tercel.routing import Router


class PydanticAIConnector(Connector[Agent[Any, Any]]):
    """Builds a `pydantic_ai.Agent`.

    Args:
        model: a Pydantic AI model or its name; or a tercel router or backend; or `None` for
            tercel's default model. A tercel spec goes in `TercelModel(spec)`.
        options: keywords of `pydantic_ai.Agent`. `instructions` follow the atom's.
    """

    def __init__(self, model: Model | Router | ModelLike = None, **options: Any) -> None:
        if unknown := options.keys() - inspect.signature(Agent.__init__).parameters.keys():
            raise TercelConfigError(f'"{min(unknown)}" is not an option of pydantic_ai.Agent.')
        self.model = _as_model(model)
        self._options = options

    def build(self, atom: Atom[Any], engine: Engine) -> Agent[Any, Any]:
        options = {"name": atom.name, **self._options}
        more = options.get("instructions") or []
        more = more if isinstance(more, list | tuple) else [more]
        options["instructions"] = [one for one in (atom.system_prompt, *more) if one]
        options["output_type"] = [options.get("output_type", str), DeferredToolRequests]
        return GuardedAgent(engine, self.model, **options)

    async def generate_structured(
        self, model: Model | Router | ModelLike, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        agent = Agent(chosen, name="tercel", instructions=system, output_type=schema)
        # The prompt may yet be blocked, so it must reach no span and no capture of the caller's.
        agent.instrument = False
        with capture_run_messages(), capture_run_conversation():
            return (await agent.run(prompt)).output


def _as_model(model: object) -> Model | str:
    if isinstance(model, Model | str):
        return model
    if model is None or isinstance(model, Router | Backend | os.PathLike):
        return TercelModel(model)
    raise TercelConfigError(
        f"model must be a Pydantic AI model, its name, a router or a backend, not {model!r}."
    )
