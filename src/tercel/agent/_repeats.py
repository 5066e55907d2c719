"""Noticing a model that goes round in circles."""

from __future__ import annotations

from collections.abc import Sequence

from tercel.messages import ToolCall
from tercel.tools import Registry


def is_repeat(call: ToolCall, made: Sequence[ToolCall], tools: Registry) -> bool:
    """Whether `call` is among those `made`. A read may be made again after a write."""
    written_since = False
    identity = _identity(call, tools)
    for earlier in reversed(made):
        writes = tools.get(earlier.name).side_effects
        if earlier.name == call.name and _identity(earlier, tools) == identity:
            return writes or not written_since
        written_since |= writes
    return False


def _identity(call: ToolCall, tools: Registry) -> object:
    """The arguments as the tool gets them: spelling out a default makes no new call."""
    properties = tools.get(call.name).parameters["properties"]
    defaults = {name: node["default"] for name, node in properties.items() if "default" in node}
    return _typed(defaults | call.arguments)


def _typed(value: object) -> object:
    """`value` in a form that compares as JSON does, where `true` is not 1."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return isinstance(value, bool), value
