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

from tercel.connectors._shared import refusals
from tercel.connectors.adk._tools import AtomTool
from tercel.errors import TercelConfigError
from tercel.guards import Engine
from tercel.tools import Tool
from tercel.tools._callables import peel

_OTHER_AGENTS = ("sub_agents", "parent_agent")
_OPTIONS = {
    "mode": "only a chat has turns to guard",
    "parallel_worker": "only a chat has turns to guard",
    "code_executor": "the model's code would run without a call to check",
    "output_schema": "a refusal or a rewritten reply would not fit it",
    "retry_config": "a second try would repeat a turn that has ended",
    "resumability_config": "it would run calls again that no orbital has checked",
}


def check_options(model: object, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value and name in _OTHER_AGENTS:
            raise refusals.other_agent(name)
        if value and name in _OPTIONS and (name, value) != ("mode", "chat"):
            raise refusals.unguardable(name, _OPTIONS[name])
    if getattr(model, "use_interactions_api", False):
        raise refusals.server_history("use_interactions_api")


def check_tools(engine: Engine, tools: Iterable[Any]) -> None:
    """Check native tools. Those of a toolset are known only once a request is made."""
    for tool in tools:
        if isinstance(tool, AtomTool):
            continue
        name = name_of(tool)
        if isinstance(tool, AgentTool | NodeTool | BaseNode):
            raise refusals.other_agent(f'tool "{name}"')
        if why := _why_not(tool):
            raise refusals.unguardable(f'tool "{name}"', why)
        if _is_hosted(tool):
            raise refusals.hosted_tool(name)
        if engine.tools.find(name):
            raise TercelConfigError(f'a toolset has a tool named "{name}", and so has the atom.')


def name_of(tool: object) -> str:
    return getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__)


def _is_hosted(tool: object) -> bool:
    if not isinstance(tool, BaseTool) or isinstance(tool, ExampleTool | PreloadMemoryTool):
        return False  # Those two only add to the prompt.
    return type(tool).run_async is BaseTool.run_async


def _why_not(tool: Any) -> str | None:
    if isinstance(tool, BaseTool) and tool.is_long_running:
        return "its result would come from the caller, past the orbitals"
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
        raise refusals.hosted_tool(name)
    check_tools(engine, request.tools_dict.values())


def check_run_config(engine: Engine, config: RunConfig) -> None:
    window = config.get_session_config
    if config.support_cfc:
        raise refusals.unguardable("support_cfc", "it runs the model in live mode")
    if window and (window.num_recent_events is not None or window.after_timestamp):
        raise refusals.unguardable("get_session_config", "the orbitals need the whole history")
    if config.model_input_context and engine.enforces("input"):
        raise refusals.unguardable(
            "model_input_context", "the input orbitals check only the message"
        )
