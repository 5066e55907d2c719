"""The connector for Pydantic AI."""

from __future__ import annotations

import inspect
from typing import Any

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    Tool,
    capture_run_conversation,
    capture_run_messages,
)
from pydantic_ai.models import Model

from tercel.connectors._shared import AnyModel, Connector, ModelT, as_model, limits_of, refusals
from tercel.connectors.pydantic_ai._agent import GuardedAgent
from tercel.connectors.pydantic_ai._model import TercelModel, keep_offline
from tercel.guards import Atom, Engine

_OPTIONS = set(inspect.signature(Agent.__init__).parameters) - {"self", "model"}


class PydanticAIConnector(Connector[Agent[Any, Any]]):
    """Builds a `pydantic_ai.Agent`.

    Args:
        model: a Pydantic AI model or its name, or whatever `TercelModel` takes.
        options: keywords of `pydantic_ai.Agent`. `instructions` follow the atom's.
    """

    def __init__(self, model: Model | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        keep_offline()
        self.model = _as_model(model)
        self.limits = limits_of(self.model)
        tools = list(options.get("tools") or ())
        self.tool_names = [one.name if isinstance(one, Tool) else one.__name__ for one in tools]
        self.finds_more_tools = bool(options.get("toolsets") or options.get("capabilities"))
        self._options = options | {"tools": tools}

    def build(self, atom: Atom[Any], engine: Engine) -> Agent[Any, Any]:
        options = {"name": atom.name, **self._options}
        more = options.get("instructions") or []
        more = more if isinstance(more, list | tuple) else [more]
        options["instructions"] = [one for one in (atom.system_prompt, *more) if one]
        options["output_type"] = [options.get("output_type", str), DeferredToolRequests]
        return GuardedAgent(engine, self.model, **options)

    async def generate_structured(
        self, model: Model | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        agent = Agent(chosen, name="tercel", instructions=system, output_type=schema)
        # The prompt may yet be blocked, so it must reach no span and no capture of the caller's.
        agent.instrument = False
        with capture_run_messages(), capture_run_conversation():
            return (await agent.run(prompt)).output


def _as_model(model: object) -> Model | str:
    return model if isinstance(model, Model) else as_model(model, TercelModel, owns_openai=True)
