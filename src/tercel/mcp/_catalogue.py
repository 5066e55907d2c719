"""From servers' lists to tools with distinct names."""

from __future__ import annotations

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tercel._runtime import submit
from tercel.errors import ErrorInfo, ToolDefinitionError
from tercel.mcp._connection import Connection, Listing
from tercel.mcp._replies import Json, as_object, name_of
from tercel.tools import Registry, Tool
from tercel.tools._json import show

_log = logging.getLogger("tercel.mcp")


def make_tools(
    listings: Mapping[Connection, Listing], reserved: Collection[str], problems: list[ErrorInfo]
) -> list[Tool]:
    """The tools that can be offered. Each that cannot adds to `problems`.

    Where names clash, every server's tool is renamed: none may pass for another's.
    """
    found = [
        (connection, tool)
        for connection, listing in listings.items()
        for tool in _read_listing(connection, listing, problems)
    ]
    counts = Counter([*reserved, *(tool.name for _, tool in found)])
    taken, tools = set(counts), []
    for connection, tool in found:
        name = tool.name
        if counts[name] > 1:
            name = re.sub(r"\W", "_", connection.spec.name) + f"_{name}"
            while name in taken:
                name += "_"
            taken.add(name)
            message = 'tool "%s" of %s is named "%s", as another has its name.'
            _log.warning(message, tool.name, connection.label, name)
        tools.append(tool if name == tool.name else replace(tool, name=name))
    return tools


def _read_listing(
    connection: Connection, listing: Listing, problems: list[ErrorInfo]
) -> Iterator[Tool]:
    spec, seen = connection.spec, dict[str, Any]()

    def report(message: str) -> None:
        problems.append(ErrorInfo("E_TOOL_DEFINITION", f"{connection.label} {message}"))

    for entry in listing.entries:
        name = name_of(entry)
        if name in spec.excluded or (spec.included is not None and name not in spec.included):
            continue
        if not name:
            report("lists a tool with no name, which is left out.")
        elif name in listing.forbidden:
            report(f'has an invalid "x-mcp-header" in tool {show(name)}, which is left out.')
        elif name not in seen:
            try:
                yield _make_tool(connection, entry)
            except ToolDefinitionError as error:
                report(f"has a tool that is left out: {error.message}")
        elif seen[name] != entry:
            report(f"lists two tools named {show(name)}; the second is left out.")
        seen.setdefault(name, entry)
    listed = set(map(name_of, listing.entries))
    for name in (*(spec.included or ()), *spec.excluded):
        if name not in listed:
            report(f"has no tool {show(name)}, which its entry names.")
    if not listing.entries:
        report("has no tools.")


def _make_tool(connection: Connection, entry: Json) -> Tool:
    name, annotations = entry["name"], as_object(entry.get("annotations"))

    async def call(**arguments: Any) -> Any:
        # The connection lives on a loop of its own, so any thread or loop may use it.
        return await asyncio.wrap_future(submit(connection.call(name, arguments), io=True))

    texts = (entry.get("description"), entry.get("title"), annotations.get("title"))
    tool = Tool(
        re.sub(r"[^\w.:/-]", "_", connection.spec.prefix + name),
        next((text for text in texts if text and isinstance(text, str)), ""),
        entry.get("inputSchema") or {},
        call,
        timeout=connection.timeout_seconds,
        side_effects=annotations.get("readOnlyHint") is not True,
        untrusted=True,
    )
    return Registry([tool])[0]  # An agent would refuse all its tools for one that is too deep.
