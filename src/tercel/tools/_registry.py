"""A set of tools with distinct names, the values that they need injected, and repeated calls."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, overload

from tercel._settings import DEFAULT_LIMITS, Limits, require_type
from tercel.errors import CallError, TercelConfigError, ToolDefinitionError
from tercel.messages import ToolCall
from tercel.tools._execute import UNKNOWN_EFFECT
from tercel.tools._json import equal, show, show_all
from tercel.tools._tool import Tool, ToolLike, as_tool

_MAX_SUGGESTIONS = 5
_MAX_COMPARED_CHARS = 100
_ABSENT = object()
_MAX_ROUNDS = 3


def within_limit(sources: Iterable[ToolLike], limits: Limits) -> list[ToolLike]:
    """List `sources`. Too many are refused before any is read, and they may be endless."""
    listed = list(itertools.islice(sources, limits.max_tools + 1))
    if len(listed) > limits.max_tools:
        raise ToolDefinitionError(
            f"there are more than {limits.max_tools} tools.",
            code="E_LIMIT",
            hint="offer fewer, or raise Limits(max_tools=...).",
        )
    return listed


class Registry(Sequence[Tool]):
    """Tools in the order given. Raises `ToolDefinitionError` for any that cannot be offered."""

    def __init__(self, tools: Iterable[ToolLike], *, limits: Limits = DEFAULT_LIMITS) -> None:
        if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
            raise ToolDefinitionError(
                f"expected a list of tools, not a {type(tools).__name__}.",
                hint="put even a single tool in a list: tools=[...].",
            )
        self._tools = tuple(map(as_tool, within_limit(tools, limits)))
        self._by_name: dict[str, Tool] = {}
        for tool in self._tools:
            if tool.name in self._by_name:
                raise ToolDefinitionError(
                    f'two tools are named "{tool.name}".',
                    hint='remove one, or rename it with tool(function, name="...").',
                )
            if tool.depth > limits.max_depth:
                raise ToolDefinitionError(
                    f'the schema of tool "{tool.name}" is {tool.depth} levels deep; '
                    f"the limit is {limits.max_depth}.",
                    code="E_LIMIT",
                    hint="flatten it, or raise Limits(max_depth=...).",
                )
            self._by_name[tool.name] = tool

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._by_name)

    def find(self, name: str) -> Tool | None:
        return self._by_name.get(name)

    def get(self, name: str) -> Tool:
        """Return the tool with exactly this name, or raise `CallError` with the nearest names."""
        if isinstance(name, str) and name in self._by_name:
            return self._by_name[name]
        wanted = str(name)[:_MAX_COMPARED_CHARS]
        nearest = difflib.get_close_matches(wanted, self._by_name, _MAX_SUGGESTIONS, cutoff=0)
        lead = "the tools are" if len(nearest) == len(self) else "the nearest are"
        offer = f"{lead} {show_all(nearest)}" if nearest else "there are no tools"
        raise CallError("E_UNKNOWN_TOOL", f"there is no tool {show(wanted)}; {offer}.")

    @overload
    def __getitem__(self, index: int) -> Tool: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tool]: ...
    def __getitem__(self, index: int | slice) -> Tool | Sequence[Tool]:
        return self._tools[index]

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, item: object) -> bool:
        """Whether a tool, or a tool of that name, is here."""
        return item in self._by_name if isinstance(item, str) else item in self._tools

    def __repr__(self) -> str:
        return f"Registry([{show_all(self._by_name)}])"


def read_context(tools: Iterable[Tool], context: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a caller's `context=`, which must hold all that `tools` need."""
    require_type("context", context, Mapping | None, "a dict")
    injected_values(tools, context or {}, how='context={"NAME": ...}')
    return dict(context or {})


def injected_values(tools: Iterable[Tool], source: object, *, how: str) -> dict[str, Any]:
    """What `tools` take from `source`: its items if it is a mapping, else its attributes.

    A missing value with no default raises `TercelConfigError`. Its hint is `how` the caller passes
    one, with `NAME` for the parameter's name: `'context={"NAME": ...}'`.
    """
    values, find = {}, source.get if isinstance(source, Mapping) else partial(getattr, source)
    for tool in tools:
        for name in [one.name for one in tool._binding.injected] if tool._binding else ():
            if (value := find(name, _ABSENT)) is not _ABSENT:
                values[name] = value
            elif name in tool.injected:
                raise TercelConfigError(
                    f'tool "{tool.name}" needs the injected value "{name}".',
                    hint=f"pass {how.replace('NAME', name)}.",
                )
    return values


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
