"""Tools, in both directions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.sessions import State
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from tercel.connectors._shared import injected_values
from tercel.connectors.adk._messages import Response, json_schema
from tercel.tools import Tool, as_tool


class AtomTool(BaseTool):
    """`carry_out` runs the call that the engine decided on, whatever ADK holds as arguments."""

    def __init__(self, tool: Tool, carry_out: Callable[[ToolContext], Awaitable[Response]]) -> None:
        super().__init__(name=tool.name, description=tool.description)
        self.tool = tool
        self._carry_out = carry_out

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name,
            description=self.description,
            parameters_json_schema=self.tool.to_dict()["parameters"],
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Response:
        return await self._carry_out(tool_context)


def describe(tool: BaseTool | None, declared: types.FunctionDeclaration) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate."""
    if isinstance(tool, AtomTool):
        return tool.tool  # It has its examples, and says if it has side effects.
    schema = declared.parameters_json_schema or declared.parameters
    shape = schema and json_schema(schema)
    return as_tool(
        {"name": declared.name, "description": declared.description, "parameters": shape}
    )


def injected(tool: Tool, tool_context: ToolContext) -> dict[str, Any]:
    """The session's state by bare names, where the narrowest scope wins, and `tool_context`."""
    state = tool_context.state.to_dict()
    values: dict[str, Any] = {}
    for scope in (State.APP_PREFIX, State.USER_PREFIX, "", State.TEMP_PREFIX):
        values |= {key.removeprefix(scope): state[key] for key in state if key.startswith(scope)}
    values["tool_context"] = tool_context
    return injected_values([tool], values, how='state_delta={"temp:NAME": ...} to the run')
