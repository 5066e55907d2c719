"""The connector whose framework is the OpenAI Agents SDK."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from agents import Agent, AgentOutputSchema, FunctionTool, Model, Runner, UserError

from tercel.connectors._shared import (
    AnyModel,
    Connector,
    ModelT,
    as_model,
    generate_with,
    limits_of,
    refusals,
)
from tercel.connectors.openai_agents._agent import GuardedAgent
from tercel.connectors.openai_agents._model import TercelModel
from tercel.connectors.openai_agents._runner import install_runner
from tercel.connectors.openai_agents._tools import offer
from tercel.guards import Atom, Engine

_OPTIONS = {one.name for one in fields(Agent)} - {"name", "instructions", "model"}


class OpenAIAgentsConnector(Connector[Agent[Any]]):
    """Builds an `agents.Agent` that is guarded under `Runner.run`, `run_sync` and `run_streamed`.

    Args:
        model: one of the SDK's models or its name, or whatever `TercelModel` takes.
        options: other keywords of `Agent`. Its `tools` are guarded and join the atom's.
    """

    def __init__(self, model: Model | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_model(model)
        self.limits = limits_of(self.model)
        self._tools = list(options.pop("tools", None) or ())
        self._options = options
        self.tool_names = [one.name for one in self._tools if isinstance(one, FunctionTool)]
        self.finds_more_tools = bool(options.get("mcp_servers"))

    def build(self, atom: Atom[Any], engine: Engine) -> Agent[Any]:
        agent = GuardedAgent(
            name=atom.name,
            instructions=atom.system_prompt,
            model=self.model,
            tools=[*map(offer, engine.tools), *self._tools],
            engine=engine,
            **self._options,
        )
        install_runner()
        return agent

    async def generate_structured(
        self, model: Model | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        if isinstance(chosen, TercelModel):
            return await generate_with(chosen.router, system, prompt, schema)
        try:
            output = AgentOutputSchema(schema)
        except UserError:  # Not every schema has a strict form.
            output = AgentOutputSchema(schema, strict_json_schema=False)
        agent = Agent[Any](schema.__name__, instructions=system, model=chosen, output_type=output)
        result = await Runner.run(agent, prompt, run_config={"tracing_disabled": True})
        return result.final_output_as(schema)


def _as_model(model: Model | AnyModel) -> Model | str:
    return model if isinstance(model, Model) else as_model(model, TercelModel)
