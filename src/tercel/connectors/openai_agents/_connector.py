"""The connector whose framework is the OpenAI Agents SDK."""

from __future__ import annotations

import re
from dataclasses import fields
from typing import Any

from agents import Agent, AgentOutputSchema, Model, Runner, UserError

from tercel.backends import ModelLike
from tercel.connectors.openai_agents._agent import GuardedAgent
from tercel.connectors.openai_agents._model import TercelModel
from tercel.connectors.openai_agents._runner import install_runner
from tercel.connectors.openai_agents._tools import offer
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Engine
from tercel.guards._connector import Connector, ModelT
from tercel.messages import Message
from tercel.routing import Router

AnyModel = Model | Router | ModelLike

# The SDK would send such a name, and the conversation with it, to OpenAI.
_SPEC = re.compile(r"(hf|ollama|llamacpp|openai|replay|[a-z]):|[./~\\]|.*\.gguf$", re.IGNORECASE)
_OPTIONS = sorted({one.name for one in fields(Agent)} - {"name", "instructions", "model"})


class OpenAIAgentsConnector(Connector[Agent[Any]]):
    """Builds an `agents.Agent` that is guarded under `Runner.run`, `run_sync` and `run_streamed`.

    Args:
        model: one of the SDK's models, or the name of one; or anything that `TercelModel` takes.
        options: other keywords of `Agent`. Its `tools` are guarded and join the atom's.
    """

    def __init__(self, model: AnyModel = None, **options: Any) -> None:
        if unknown := set(options).difference(_OPTIONS):
            raise TercelConfigError(
                f"{min(unknown)} is not an option of this connector.",
                hint=f"the atom has the name and instructions; options are {', '.join(_OPTIONS)}.",
            )
        self.model = _as_model(model)
        self._options = options

    def build(self, atom: Atom[Any], engine: Engine) -> Agent[Any]:
        tools = [*map(offer, engine.tools), *(self._options.get("tools") or ())]
        options: dict[str, Any] = self._options | {"tools": tools}
        agent = GuardedAgent(
            name=atom.name,
            instructions=atom.system_prompt,
            model=self.model,
            engine=engine,
            **options,
        )
        install_runner()
        return agent

    async def generate_structured(
        self, model: AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        if isinstance(chosen, TercelModel):
            messages = [Message("system", system), Message("user", prompt)]
            return await chosen.router.aextract(messages, schema)
        try:
            output = AgentOutputSchema(schema)
        except UserError:  # Not every schema has a strict form.
            output = AgentOutputSchema(schema, strict_json_schema=False)
        agent = Agent[Any](schema.__name__, instructions=system, model=chosen, output_type=output)
        result = await Runner.run(agent, prompt, run_config={"tracing_disabled": True})
        return result.final_output_as(schema)


def _as_model(model: AnyModel) -> Model | str:
    if isinstance(model, Model) or (isinstance(model, str) and not _SPEC.match(model.strip())):
        return model
    return TercelModel(model)
