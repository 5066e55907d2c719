"""From calls as a model wrote them to calls that their tools accept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tercel._settings import Limits
from tercel.backends._control import restore
from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.routing._parsing import RawCall
from tercel.routing._schema import members
from tercel.tools import Registry, Tool


def check_calls(calls: Sequence[RawCall], registry: Registry, limits: Limits) -> list[ToolCall]:
    """Validate every call, or raise `CallError`: a step runs whole or not at all."""
    if len(calls) > limits.max_calls:
        raise CallError(
            "E_LIMIT",
            f"the reply has {len(calls)} calls, and a step may have {limits.max_calls}.",
            hint="raise Limits.max_calls.",
        )
    checked = []
    for call in calls:
        tool = registry.get(call.name)
        arguments = restored(_by_name(call, tool), limits.max_depth)
        checked.append(ToolCall(tool.name, tool.coerce(arguments, max_depth=limits.max_depth)))
    return checked


def restored(value: Any, depth: int) -> Any:
    """`value` without the marks that kept control tokens in the prompt as text."""
    if isinstance(value, str):
        return restore(value)
    if depth >= 0 and isinstance(value, list | tuple):
        return [restored(item, depth - 1) for item in value]
    if depth >= 0 and isinstance(value, Mapping):
        return {restored(key, 0): restored(item, depth - 1) for key, item in value.items()}
    return value


def _by_name(call: RawCall, tool: Tool) -> Any:
    if not call.positional:
        return call.arguments
    names = [name for name, _, _ in members(tool.parameters)]
    named = dict(zip(names, call.positional, strict=False))
    if len(call.positional) > len(names) or not named.keys().isdisjoint(call.arguments):
        raise CallError(
            "E_UNEXPECTED_ARG",
            f'"{tool.name}" was given values that match no parameter. Name each one: '
            f"{', '.join(names) or 'it takes none'}.",
        )
    return {**named, **call.arguments}
