"""The tools of MCP servers, for the length of a `with` block."""

from __future__ import annotations

import asyncio
import difflib
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, overload

from tercel._runtime import acall, spawn, submit, wait
from tercel._settings import require_names
from tercel.errors import ErrorInfo, TercelConfigError, TercelError, ToolDefinitionError
from tercel.mcp._config import Source, read_servers
from tercel.mcp._connection import Connection, Listing
from tercel.mcp._replies import Json, as_object, name_of
from tercel.tools import CANCEL_AT_TIMEOUT, Registry, Tool, show
from tercel.wire import require_seconds

_log = logging.getLogger("tercel.mcp")


class MCPTools(Sequence[Tool]):
    """Starts the servers in `config` on entry, is the list of their tools, and ends them on exit.

    Use `with` or `async with`; either way the tools work in any thread and on any loop. Their
    results are untrusted, and they have side effects unless the server says otherwise. A mistake
    in `config` raises `TercelConfigError` at once. Entry raises it too if an entry excludes a
    tool that its server lacks, and `TercelError` if every server fails.

    Args:
        config: the path of an `mcpServers` file, its contents as a dict, or a list of these.
        timeout: the seconds that a call may take, where the server's entry does not say.
        start_timeout: the seconds that a server may take to start and list its tools.
        reserved: the names of your other tools, which no server's tool may take.

    Attributes:
        problems: each server and tool that was left out, and why. They are logged as well.
    """

    def __init__(
        self,
        config: Source | Sequence[Source],
        *,
        timeout: float = 60.0,
        start_timeout: float = 60.0,
        reserved: Collection[str] = (),
    ) -> None:
        self.problems: tuple[ErrorInfo, ...] = ()
        self._specs = read_servers(config)
        self._timeout = require_seconds("timeout", timeout)
        self._start_timeout = require_seconds("start_timeout", start_timeout)
        self._reserved = require_names("reserved", reserved)
        self._connections: list[Connection] | None = None
        self._tools: list[Tool] | None = None

    def __enter__(self) -> Self:
        if self._connections is not None:
            raise TercelConfigError("these MCP servers have already been started.")
        self._connections = [Connection(s, self._timeout, self._start_timeout) for s in self._specs]
        try:
            self._adopt(wait(_each(Connection.start, self._connections), io=True))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        connections, self._connections = self._connections or [], None
        submit(_each(Connection.close, connections), io=True).result()

    async def __aenter__(self) -> Self:
        try:
            return await acall(self.__enter__)
        except asyncio.CancelledError:  # The start may have ended just then.
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(spawn(self.__exit__))

    @overload
    def __getitem__(self, index: int) -> Tool: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tool]: ...
    def __getitem__(self, index: int | slice) -> Tool | Sequence[Tool]:
        return self._listed()[index]

    def __len__(self) -> int:
        return len(self._listed())

    def _listed(self) -> list[Tool]:
        if self._tools is None:
            raise TercelConfigError(
                "the MCP servers have not been started.",
                hint="write `with MCPTools(...) as tools:`, and use them inside that block.",
            )
        return self._tools

    def _adopt(self, outcomes: Mapping[Connection, Listing | ErrorInfo]) -> None:
        listings = {one: found for one, found in outcomes.items() if isinstance(found, Listing)}
        problems = [found for found in outcomes.values() if isinstance(found, ErrorInfo)]
        if problems and not listings:
            message = "\n".join(problem.message for problem in problems)
            raise TercelError(message, code=problems[0].code, hint=problems[0].hint)
        if not outcomes:
            _log.warning("the MCP configuration has no server that is enabled.")
        self._tools = _make_tools(listings, self._reserved, problems)
        self.problems = tuple(problems)
        for problem in problems:
            _log.warning("%s", problem.message)


async def _each(
    work: Callable[[Connection], Awaitable[Any]], connections: list[Connection]
) -> dict[Connection, Any]:
    return dict(zip(connections, await asyncio.gather(*map(work, connections)), strict=True))


def _make_tools(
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

    listed = set(map(name_of, listing.entries))
    for name in spec.excluded:
        if name not in listed:  # The tool that was meant would stay on offer.
            near = difflib.get_close_matches(name.removeprefix(spec.prefix), listed, 1)
            raise TercelConfigError(
                f"{connection.label} has no tool {show(name)}, which its entry excludes.",
                hint=f"did you mean {show(near[0])}?" if near else "take it off the list.",
            )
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
    for name in spec.included or ():
        if name not in listed:
            report(f"has no tool {show(name)}, which its entry names.")
    if not listing.entries:
        report("has no tools.")


def _make_tool(connection: Connection, entry: Json) -> Tool:
    name, annotations = entry["name"], as_object(entry.get("annotations"))

    async def call(**arguments: Any) -> Any:
        # The connection lives on a loop of its own, so any thread or loop may use it.
        return await asyncio.wrap_future(submit(connection.call(name, arguments), io=True))

    setattr(call, CANCEL_AT_TIMEOUT, True)  # The server is told, and decides what to do.
    texts = (entry.get("description"), entry.get("title"), annotations.get("title"))
    side_effects = annotations.get("readOnlyHint") is not True
    tool = Tool(
        re.sub(r"[^\w.:/-]", "_", connection.spec.prefix + name),
        next((text for text in texts if text and isinstance(text, str)), ""),
        entry.get("inputSchema") or {},
        call,
        timeout=connection.timeout_seconds,
        side_effects=side_effects,
        # The protocol takes a missing hint for true, which would mark nearly every tool.
        destructive=side_effects and annotations.get("destructiveHint") is True,
        untrusted=True,
    )
    return Registry([tool])[0]  # An agent would refuse all its tools for one that is too deep.
