"""Whether two calls are the same, and so whether a model goes round in circles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tercel.messages import ToolCall
from tercel.tools._json import equal
from tercel.tools._registry import Registry
from tercel.tools._tool import Tool


def is_same_call(one: ToolCall, other: ToolCall) -> bool:
    """Whether the names and the arguments are equal as JSON, where `true` is not 1."""
    return one.name == other.name and equal(one.arguments, other.arguments)


def is_repeat(call: ToolCall, made: Sequence[ToolCall], tools: Registry) -> bool:
    """Whether `call` is among those `made`. A read may be made again after a write."""
    written_since = False
    whole = _with_defaults(call, tools)
    for earlier in reversed(made):
        writes = tools.get(earlier.name).side_effects
        if is_same_call(_with_defaults(earlier, tools), whole):
            return writes or not written_since
        written_since |= writes
    return False


def _with_defaults(call: ToolCall, tools: Registry) -> ToolCall:
    """The call as the tool gets it: spelling out a default makes no new call."""
    return ToolCall(call.name, defaults_of(tools.get(call.name)) | call.arguments, call.id)


def defaults_of(tool: Tool) -> dict[str, Any]:
    properties = tool.parameters["properties"]
    return {name: node["default"] for name, node in properties.items() if "default" in node}
