"""Builds an atom into an ADK app."""

from __future__ import annotations

import re
from contextlib import aclosing
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LLMRegistry
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_toolset import BaseToolset
from pydantic import ValidationError

from tercel.connectors._shared import AnyModel, Connector, ModelT, as_model, limits_of, refusals
from tercel.connectors.adk._agent import GuardedAgent
from tercel.connectors.adk._messages import reply_text, saying
from tercel.connectors.adk._model import TercelModel
from tercel.connectors.adk._plugin import GuardPlugin
from tercel.connectors.adk._refusals import check_options, check_tools, name_of
from tercel.connectors.adk._tools import AtomTool
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Engine

_APP_OPTIONS = ("events_compaction_config", "context_cache_config", "resumability_config")
_OPTIONS = {*LlmAgent.model_fields, *_APP_OPTIONS, "plugins"} - {"name", "instruction", "model"}


class ADKConnector(Connector[App]):
    """Builds an `App`, for any of ADK's runners.

    Args:
        model: one of ADK's models or its name, or whatever `TercelModel` takes.
        options: keywords of `LlmAgent` and of `App`. `tools` and `plugins` join tercel's own.
    """

    def __init__(self, model: BaseLlm | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_model(model)
        self.limits = limits_of(self.model)
        self._tools = _listed(options.pop("tools", None))
        self._options = options
        self.tool_names = [name_of(one) for one in self._tools if not isinstance(one, BaseToolset)]
        self.finds_more_tools = len(self.tool_names) < len(self._tools)

    def build(self, atom: Atom[Any], engine: Engine) -> App:
        options, guard, name = dict(self._options), GuardPlugin(engine), _identifier(atom.name)
        check_options(self.model, options)
        check_tools(engine, self._tools)
        plugins = [guard, *_listed(options.pop("plugins", None))]
        of_app = {key: options.pop(key) for key in _APP_OPTIONS if key in options}
        for key, last in (
            ("before_tool_callback", guard.last_before_tool),
            ("on_tool_error_callback", guard.last_on_tool_error),
        ):
            options[key] = [*_listed(options.get(key)), last]
        options["mode"], system_prompt = "chat", atom.system_prompt
        try:
            agent = GuardedAgent(
                name=name,
                model=self.model,
                # In a plain string, ADK would take "{braces}" for the names of state.
                instruction=lambda _: system_prompt,
                tools=[*(AtomTool(tool, guard.carry_out) for tool in engine.tools), *self._tools],
                guard=guard,
                **options,
            )
            return App(name=name, root_agent=agent, plugins=plugins, **of_app)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f" {part}" for part in first["loc"][:1])
            raise TercelConfigError(f"ADK refuses the option{where}: {first['msg']}") from error

    async def generate_structured(
        self, model: BaseLlm | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        llm = LLMRegistry.new_llm(chosen) if isinstance(chosen, str) else chosen
        request = LlmRequest(model=llm.model, contents=[saying("user", prompt)])
        request.append_instructions([system])
        request.set_output_schema(schema)
        async with aclosing(llm.generate_content_async(request, stream=False)) as responses:
            texts = [reply_text(one.content) async for one in responses if not one.partial]
        return schema.model_validate_json("".join(texts))


def _as_model(model: BaseLlm | AnyModel) -> BaseLlm | str:
    return model if isinstance(model, BaseLlm) else as_model(model, TercelModel)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _identifier(name: str) -> str:
    """A name that ADK takes for both an agent and an app."""
    name = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return name if name[0].isalpha() and name != "user" else f"agent_{name}"
