"""The connector: an atom as the graph that `create_agent` makes."""

from __future__ import annotations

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

from tercel.backends import ModelLike
from tercel.connectors.langchain._graph import Graph, GuardedGraph
from tercel.connectors.langchain._messages import AtomTool, to_messages
from tercel.connectors.langchain._middleware import Approval, Core, Guard
from tercel.connectors.langchain._model import TercelModel
from tercel.connectors.langchain._refusals import require_guardable
from tercel.errors import CallError, TercelConfigError
from tercel.guards import Atom, Engine
from tercel.guards._connector import Connector, ModelT
from tercel.routing import Router
from tercel.tools import Registry

AnyModel = BaseChatModel | Router | ModelLike


class LangChainConnector(Connector[Graph]):
    """Builds a LangChain agent.

    Args:
        model: a chat model, or a name for `init_chat_model`. A tercel backend or router, or `None`
            for tercel's default model, becomes a `TercelModel`.
        options: any other keywords of `create_agent`. Its `tools` are guarded like the atom's.
    """

    def __init__(self, model: AnyModel = None, **options: Any) -> None:
        if "system_prompt" in options:
            raise TercelConfigError(
                "system_prompt cannot be set on the connector.",
                hint="give it to the atom as `instructions`.",
            )
        self.model = _as_chat_model(model)
        self._tools = list(options.pop("tools", None) or ())
        self._middleware = list(options.pop("middleware", None) or ())
        self._options = options

    def build(self, atom: Atom[Any], engine: Engine) -> Graph:
        added = [tool for one in self._middleware for tool in getattr(one, "tools", ())]
        require_guardable(engine, [*self._tools, *added], self._options.get("response_format"))
        tools = [one if isinstance(one, BaseTool) else as_native_tool(one) for one in self._tools]
        natives = Registry(map(convert_to_openai_function, [*tools, *added]))
        if shared := [tool.name for tool in natives if engine.tools.find(tool.name)]:
            raise TercelConfigError(
                f'the atom and the connector both have a tool named "{shared[0]}".'
            )
        guard = Guard(engine, natives, streams=not _wraps_model_calls(self._middleware))
        graph = create_agent(
            self.model,
            [*map(AtomTool.of, engine.tools), *tools],
            system_prompt=atom.system_prompt or None,
            middleware=[Approval(engine, natives), guard, *self._middleware, Core(engine, natives)],
            **self._options,
        )
        return GuardedGraph(engine=engine, **vars(graph))

    async def generate_structured(
        self, model: AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_chat_model(model)
        messages = [SystemMessage(system), HumanMessage(prompt)]
        if isinstance(chosen, TercelModel):
            return await chosen.router.aextract(to_messages(messages), schema)
        # The agent's callbacks would put the text that is being judged in its streams.
        value = await chosen.with_structured_output(schema).ainvoke(messages, {"callbacks": []})
        if value is None:
            raise CallError("E_EMPTY", f"the model gave no {schema.__name__}.")
        return schema.model_validate(value)


def _as_chat_model(model: Any) -> BaseChatModel:
    if isinstance(model, RunnableBinding) and model.kwargs.get("tools"):
        raise TercelConfigError(
            "the model has tools bound to it, which no guard would know of.",
            hint="pass the model itself, and the tools as `tools`.",
        )
    if isinstance(model, str):
        model = init_chat_model(model)
    # `create_agent` also takes what `bind` and `configurable_fields` make of a model.
    return cast("BaseChatModel", model) if isinstance(model, Runnable) else TercelModel(model)


def _wraps_model_calls(middleware: Sequence[AgentMiddleware[Any, Any, Any]]) -> bool:
    hooks = ("wrap_model_call", "awrap_model_call")
    return any(
        getattr(type(one), hook) is not getattr(AgentMiddleware, hook)
        for one in middleware
        for hook in hooks
    )
