"""Whether two calls are the same, and so whether a model goes round in circles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tercel.messages import ToolCall
from tercel.tools._execute import UNKNOWN_EFFECT
from tercel.tools._json import equal
from tercel.tools._registry import Registry
from tercel.tools._tool import Tool

_MAX_ROUNDS = 3


def is_same_call(one: ToolCall, other: ToolCall) -> bool:
    """Whether the names and the arguments are equal as JSON, where `true` is not 1."""
    return one.name == other.name and equal(one.arguments, other.arguments)


def without_repeats(
    calls: Sequence[ToolCall], made: Sequence[ToolCall], tools: Registry, errors: Mapping[str, str]
) -> list[ToolCall]:
    """A step's `calls`, less those that the turn has `made` with nothing changed since.

    Lock, unlock, lock is three calls. But a change is not made a fourth time, which is a cycle, or
    again while its effect is unknown. The changes that follow a failed one in `calls` go with it,
    since they may count on it.

    Args:
        made: a call that was rewritten may be there in both forms, under one id.
        errors: the error code of each of those that has one, by id.
    """
    earlier = [with_defaults(call, tools) for call in made]
    proposed = [with_defaults(call, tools) for call in calls]
    # Where a step's changes are the last ones again, none of them counts as a change for another.
    changes = [call for call in proposed if tools.get(call.name).side_effects]
    last = {call.id: call for call in reversed(earlier) if tools.get(call.name).side_effects}
    is_echo = len(changes) <= len(last) and all(map(is_same_call, reversed(changes), last.values()))
    kept: list[ToolCall] = []
    has_failed = False
    for call, whole in zip(calls, proposed, strict=True):
        writes = tools.get(call.name).side_effects
        if same := [index for index, one in enumerate(earlier) if is_same_call(one, whole)]:
            twin = earlier[same[-1]]
            has_changed = any(
                tools.get(one.name).side_effects and not (writes and one.id in errors)
                for one in [*earlier[same[-1] :], *kept]
                if one.id != twin.id and not is_same_call(with_defaults(one, tools), whole)
            )
            is_cycle = len({earlier[index].id for index in same}) >= _MAX_ROUNDS
            is_unknown = errors.get(twin.id) in UNKNOWN_EFFECT
            if not has_changed or (writes and (is_echo or is_cycle or is_unknown)):
                has_failed |= errors.get(twin.id, "E_BLOCKED") != "E_BLOCKED"
                continue
        if not (writes and has_failed):
            kept.append(call)
    return kept


def with_defaults(call: ToolCall, tools: Registry) -> ToolCall:
    """The call as the tool gets it: spelling out a default makes no new call."""
    return ToolCall(call.name, defaults_of(tools.get(call.name)) | call.arguments, call.id)


def defaults_of(tool: Tool) -> dict[str, Any]:
    properties = tool.parameters["properties"]
    return {name: node["default"] for name, node in properties.items() if "default" in node}
