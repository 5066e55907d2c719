"""The connector: an atom as the graph that `create_agent` makes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, cast

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_native_tool
from langchain_core.utils.function_calling import convert_to_openai_function

from tercel.connectors._shared import (
    AnyModel,
    Connector,
    ModelT,
    as_model,
    generate_with,
    limits_of,
    refusals,
)
from tercel.connectors.langchain._graph import Graph, GuardedGraph
from tercel.connectors.langchain._messages import AtomTool
from tercel.connectors.langchain._middleware import Approval, Core, Guard
from tercel.connectors.langchain._model import TercelModel
from tercel.connectors.langchain._refusals import require_guardable
from tercel.errors import CallError
from tercel.guards import Atom, Engine
from tercel.tools import Registry

_OPTIONS = set(inspect.signature(create_agent).parameters) - {"model", "system_prompt"}


class LangChainConnector(Connector[Graph]):
    """Builds a LangChain agent.

    Args:
        model: a chat model or a name for `init_chat_model`, or whatever `TercelModel` takes.
        options: any other keywords of `create_agent`. Its `tools` are guarded like the atom's.
    """

    def __init__(self, model: BaseChatModel | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_chat_model(model)
        self.limits = limits_of(self.model)
        self._tools = list(map(_as_tool, options.pop("tools", None) or ()))
        self._middleware = list(options.pop("middleware", None) or ())
        self._options = options
        added = [tool for one in self._middleware for tool in getattr(one, "tools", ())]
        self._natives = [*self._tools, *added]
        self.tool_names = [tool.name for tool in self._natives if isinstance(tool, BaseTool)]
        self.finds_more_tools = _wraps_model_calls(self._middleware)

    def build(self, atom: Atom[Any], engine: Engine) -> Graph:
        require_guardable(engine, self._natives, self._options.get("response_format"))
        natives = Registry(map(convert_to_openai_function, self._natives))
        guard = Guard(engine, natives, streams=not _wraps_model_calls(self._middleware))
        graph = create_agent(
            self.model,
            [*map(AtomTool.of, engine.tools), *self._tools],
            system_prompt=atom.system_prompt or None,
            middleware=[Approval(engine, natives), guard, *self._middleware, Core(engine, natives)],
            **self._options,
        )
        return GuardedGraph(engine=engine, **vars(graph))

    async def generate_structured(
        self, model: BaseChatModel | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_chat_model(model)
        if isinstance(chosen, TercelModel):
            return await generate_with(chosen.router, system, prompt, schema)
        messages = [SystemMessage(system), HumanMessage(prompt)]
        # The agent's callbacks would put the text that is being judged in its streams.
        value = await chosen.with_structured_output(schema).ainvoke(messages, {"callbacks": []})
        if value is None:
            raise CallError("E_EMPTY", f"the model gave no {schema.__name__}.")
        return schema.model_validate(value)


def _as_chat_model(model: Any) -> BaseChatModel:
    if isinstance(model, RunnableBinding) and model.kwargs.get("tools"):
        raise refusals.unguardable(
            "a model with tools bound to it",
            "no orbital would know of them",
            "pass the model itself, and the tools as `tools`.",
        )
    # `create_agent` also takes what `bind` and `configurable_fields` make of a model.
    if isinstance(model, Runnable):
        return cast("BaseChatModel", model)
    chosen = as_model(model, TercelModel, owns_openai=True)
    return init_chat_model(chosen) if isinstance(chosen, str) else chosen


def _as_tool(tool: Any) -> Any:
    """A dict is a hosted tool, which `build` refuses."""
    return tool if isinstance(tool, BaseTool | dict) else as_native_tool(tool)


def _wraps_model_calls(middleware: Sequence[AgentMiddleware[Any, Any, Any]]) -> bool:
    hooks = ("wrap_model_call", "awrap_model_call")
    return any(
        getattr(type(one), hook) is not getattr(AgentMiddleware, hook)
        for one in middleware
        for hook in hooks
    )
