"""Tools, in both directions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pydantic_ai

from tercel.tools import Tool, as_tool

_KEY = "tercel"


def offer(tool: Tool, function: Callable[..., Awaitable[Any]]) -> pydantic_ai.Tool[Any]:
    """One of the atom's tools. One with side effects runs alone, so that effects keep order."""
    offered: pydantic_ai.Tool[Any] = pydantic_ai.Tool.from_schema(
        function,
        tool.name,
        tool.description,
        tool.to_dict()["parameters"],
        takes_ctx=True,
        sequential=tool.side_effects,
    )
    # The router uses these, and a schema has no room for them.
    offered.metadata = {_KEY: {"examples": list(tool.examples), "side_effects": tool.side_effects}}
    return offered


def describe(tool: pydantic_ai.ToolDefinition) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate but not run."""
    schema = tool.parameters_json_schema
    plain = as_tool({"name": tool.name, "description": tool.description, "parameters": schema})
    traits = (tool.metadata or {}).get(_KEY)
    return _with(plain, tuple(traits["examples"]), traits["side_effects"]) if traits else plain


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _with(tool: Tool, examples: tuple[str, ...], side_effects: bool) -> Tool:
    return replace(tool, examples=examples, side_effects=side_effects)
