"""Builds an atom into an `agent_framework.Agent`."""

from __future__ import annotations

import inspect
from typing import Any

import agent_framework as af

from tercel.connectors._shared import AnyModel, Connector, ModelT, as_model, limits_of, refusals
from tercel.connectors.maf._model import TercelModel
from tercel.connectors.maf._refusals import check_agent, check_client, check_options
from tercel.connectors.maf._tools import AtomTool
from tercel.connectors.maf._turns import TurnGuard
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Engine
from tercel.routing._shapes import model_shape

_Model = af.SupportsChatGetResponse[Any] | AnyModel

_OPTIONS = set(inspect.signature(af.Agent).parameters) - {"client", "name", "instructions"}


class MAFConnector(Connector[af.Agent[Any]]):
    """Builds an agent of the Microsoft Agent Framework.

    Args:
        model: a chat client, or whatever `TercelModel` takes.
        options: keywords of `Agent`, such as `tools`, `middleware` and `context_providers`.
            The name and the instructions are the atom's.
    """

    def __init__(self, model: _Model = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        if taken := {"instructions", "tools"} & set(options.get("default_options") or ()):
            raise TercelConfigError(
                f'"{min(taken)}" in default_options would replace the atom\'s.',
                hint="give instructions to the atom, and tools to the atom or the connector.",
            )
        self.model = _as_client(model)
        self.limits = limits_of(self.model)
        self._tools = af.normalize_tools(options.pop("tools", None))
        self._options = options
        self.tool_names = [one.name for one in self._tools if isinstance(one, af.FunctionTool)]
        providers = options.get("context_providers") or ()
        self.finds_more_tools = len(self.tool_names) < len(self._tools) or not all(
            isinstance(one, af.HistoryProvider) for one in providers
        )

    def build(self, atom: Atom[Any], engine: Engine) -> af.Agent[Any]:
        check_client(self.model)
        options = dict(self._options)
        providers = list(options.pop("context_providers", None) or ())
        if not any(isinstance(one, af.HistoryProvider) and one.load_messages for one in providers):
            # The framework would add it too late for the first run's input orbitals.
            providers.insert(0, af.InMemoryHistoryProvider())
        defaults = _unstored(self.model, options.pop("default_options", None) or {})
        middleware = [TurnGuard(engine), *(options.pop("middleware", None) or ())]
        agent: af.Agent[Any] = af.Agent(
            self.model,
            atom.system_prompt or None,
            name=atom.name,
            tools=[*map(AtomTool, engine.tools), *self._tools],
            default_options=defaults,
            context_providers=providers,
            middleware=middleware,
            **options,
        )
        check_agent(agent)
        check_options(self.model, agent.default_options)
        return agent

    async def generate_structured(
        self, model: _Model, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        shape, client = model_shape(schema), self.model if model is None else _as_client(model)
        messages = [af.Message("system", [system]), af.Message("user", [prompt])]
        options = _unstored(client, {"response_format": schema})
        response = await client.get_response(messages, options=options)
        return shape.read(response.text)


def _as_client(model: Any) -> Any:
    if hasattr(model, "get_response"):
        return model
    # The framework knows no model by its name, so any text is a spec.
    chosen = as_model(model, TercelModel)
    return TercelModel(chosen) if isinstance(chosen, str) else chosen


def _unstored(client: Any, options: Any) -> Any:
    """Only a client that stores by default is sent `store`, which other services may reject."""
    if getattr(client, "STORES_BY_DEFAULT", False) and options.get("store") is None:
        return {**options, "store": False}
    return options
