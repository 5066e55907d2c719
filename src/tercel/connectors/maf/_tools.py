"""Tools, in both directions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import agent_framework as af

from tercel.tools import Tool, as_tool

# Where the guard leaves the function that carries out the call that it has checked.
PERFORM = "tercel_perform"
_Perform = Callable[[Mapping[str, Any]], Awaitable[str]]


class AtomTool(af.FunctionTool):
    """One of an atom's tools. It runs only behind that atom's guards."""

    def __init__(self, source: Tool) -> None:
        super().__init__(
            name=source.name,
            description=source.description,
            input_model=source.to_dict()["parameters"],
            func=_call,
        )
        self._source = source

    @property
    def source(self) -> Tool:
        return self._source


async def _call(_tercel_context: af.FunctionInvocationContext, **_: Any) -> str:
    """The context arrives by keyword, so its name must be no argument's."""
    perform: _Perform | None = _tercel_context.metadata.get(PERFORM)
    if perform is None:
        raise af.MiddlewareFailure(
            f'tool "{_tercel_context.function.name}" belongs to an atom, '
            "and runs only in the agent that the atom built."
        )
    return await perform(_tercel_context.kwargs)


def describe(tool: af.FunctionTool) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate."""
    if isinstance(tool, AtomTool):
        return tool.source
    # `parameters()` sorts the arguments by name; a small model does better in the declared order.
    schema = {"name": tool.name, "description": tool.description, "parameters": tool._input_schema}
    return as_tool(schema)
