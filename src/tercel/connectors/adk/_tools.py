"""One of an atom's tools, as ADK sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.sessions import State
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from tercel.connectors.adk._content import Response
from tercel.errors import TercelConfigError
from tercel.tools import Tool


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


def injected_values(tool: Tool, tool_context: ToolContext) -> dict[str, Any]:
    """The session's state by bare names, where the narrowest scope wins, and `tool_context`."""
    state = tool_context.state.to_dict()
    values: dict[str, Any] = {}
    for scope in (State.APP_PREFIX, State.USER_PREFIX, "", State.TEMP_PREFIX):
        values |= {key.removeprefix(scope): state[key] for key in state if key.startswith(scope)}
    values["tool_context"] = tool_context
    if missing := [name for name in tool.injected if name not in values]:
        raise TercelConfigError(
            f'tool "{tool.name}" needs "{missing[0]}" from the session\'s state.',
            hint=f'pass state_delta={{"temp:{missing[0]}": ...}} to the run.',
        )
    return values
