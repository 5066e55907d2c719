"""The features of ADK that would go round the orbitals."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from google.adk.agents import RunConfig
from google.adk.models.llm_request import LlmRequest
from google.adk.tools._node_tool import NodeTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.example_tool import ExampleTool
from google.adk.tools.preload_memory_tool import PreloadMemoryTool
from google.adk.workflow import BaseNode
from google.genai import types

from tercel.connectors.adk._tools import AtomTool
from tercel.errors import TercelConfigError
from tercel.guards import Engine
from tercel.guards._orbital import Side
from tercel.tools import Tool
from tercel.tools._callables import peel

OTHER_AGENTS = "another agent's words and calls would pass by the orbitals"
_HOSTED = "the model's provider runs it, out of the orbitals' reach"
_FROM_THE_ATOM = ("name", "instruction")
_OPTIONS = {
    "sub_agents": OTHER_AGENTS,
    "parent_agent": OTHER_AGENTS,
    "mode": "only a chat has turns to guard",
    "parallel_worker": "only a chat has turns to guard",
    "code_executor": "the model's code would run without a call to check",
    "output_schema": "a refusal or a rewritten reply would not fit it",
    "retry_config": "a second try would repeat a turn that has ended",
    "resumability_config": "it would run calls again that no orbital has checked",
}


def unguardable(feature: str, why: str, hint: str | None = None) -> TercelConfigError:
    return TercelConfigError(f"{feature} cannot be guarded: {why}.", hint=hint)


def enforces(engine: Engine, side: Side) -> bool:
    """Whether an orbital may stop or change what crosses `side`."""
    return engine._chains[side].enforces


def check_options(model: object, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _FROM_THE_ATOM:
            raise TercelConfigError(f"{name} comes from the atom, and is no option of a connector.")
        if value and name in _OPTIONS and (name, value) != ("mode", "chat"):
            raise unguardable(name, _OPTIONS[name])
    if getattr(model, "use_interactions_api", False):
        raise unguardable("use_interactions_api", "the provider would keep rejected drafts")


def check_tools(engine: Engine, tools: Iterable[Any]) -> None:
    """Check native tools. Those of a toolset are known only once a request is made."""
    for tool in tools:
        if isinstance(tool, AtomTool):
            continue
        name = getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__)
        if why := _why_not(tool):
            raise unguardable(f'tool "{name}"', why)
        if engine.tools.find(name):
            raise TercelConfigError(f'the atom and the connector both have a tool "{name}".')


def _why_not(tool: Any) -> str | None:
    if isinstance(tool, AgentTool | NodeTool | BaseNode):
        return OTHER_AGENTS
    if isinstance(tool, BaseTool):
        if tool.is_long_running:
            return "its result would come from the caller, past the orbitals"
        only_adds_to_the_prompt = isinstance(tool, ExampleTool | PreloadMemoryTool)
        if type(tool).run_async is BaseTool.run_async and not only_adds_to_the_prompt:
            return _HOSTED
    function = getattr(tool, "func", tool) if isinstance(tool, BaseTool) else tool
    if not callable(function):
        return None
    peeled = peel(function)
    if isinstance(function, Tool) or peeled.mark:
        return "ADK would ignore its tercel options, so it belongs in the atom's tools"
    if inspect.isgeneratorfunction(peeled.core) or inspect.isasyncgenfunction(peeled.core):
        return "ADK sends what a generator yields straight to the caller"
    return None


def hosted_tool(request: LlmRequest) -> str | None:
    """The name of the first tool in `request` that is not a declared function."""
    for tool in request.config.tools or ():
        if not isinstance(tool, types.Tool):
            return type(tool).__name__
        for name, value in tool:
            if value is not None and name != "function_declarations":
                return name
    return None


def check_request(engine: Engine, request: LlmRequest) -> None:
    if name := hosted_tool(request):
        raise unguardable(f'tool "{name}"', _HOSTED)
    check_tools(engine, request.tools_dict.values())


def check_run_config(engine: Engine, config: RunConfig) -> None:
    window = config.get_session_config
    if config.support_cfc:
        raise unguardable("support_cfc", "it runs the model in live mode")
    if window and (window.num_recent_events is not None or window.after_timestamp):
        raise unguardable("get_session_config", "the orbitals need the whole history")
    if config.model_input_context and enforces(engine, "input"):
        raise unguardable("model_input_context", "the input orbitals check only the message")
