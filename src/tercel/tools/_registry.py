"""A fixed set of tools with distinct names."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import overload

from tercel._settings import DEFAULT_LIMITS, Limits
from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._json import show, show_all
from tercel.tools._tool import Tool, ToolLike, as_tool

_MAX_SUGGESTIONS = 5
_MAX_COMPARED_CHARS = 100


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

    __slots__ = ("__weakref__", "_by_name", "_tools")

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
