"""The export format: writing one scope, reading a file with every value checked, and merging it.

The scope may have moved on since the export. Forgetting wins, on either side.
"""

from __future__ import annotations

import json
import os
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from tercel._settings import is_number, require_type
from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.memory import _graph as graph
from tercel.memory._graph import Edge, Imported, UnknownIdError, new_id
from tercel.storage import SUPERSEDES, EdgeRow, NewNode, NodeRow, Scope
from tercel.wire.hawk import is_valid_id

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Any]

_FORMAT = "tercel-memory"
_VERSION = 1
_DETAILS = ("type", "summary", "tags", "project", "session", "agent")
_YEARS = range(1970, 3000)


@dataclass(frozen=True)
class Export:
    scope: str | None
    nodes: list[NewNode]
    edges: list[Edge]
    forgotten: list[str]


def write_export(scope: Scope) -> dict[str, Any]:
    rows = scope.nodes.all()
    ids = {row.key: row.id for row in rows}
    nodes = [
        {"id": row.id, "type": row.type, **row.data}
        | ({"project": row.project} if row.project else {})
        | {"created_at": graph.as_node(row, scope.name).created_at.isoformat()}
        for row in rows
        if row.is_live
    ]
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "scope": scope.name,
        "nodes": nodes,
        "edges": list(map(asdict, graph.as_edges(scope.edges.all(), ids))),
        "forgotten": [row.id for row in rows if not row.is_live],
    }


def read_export(source: Source) -> Export:
    require_type("the export", source, str | os.PathLike | Mapping, "a path or a dict")
    data = source if isinstance(source, Mapping) else _load(Path(source))
    if not isinstance(data, Mapping) or data.get("format") != _FORMAT:
        raise TercelConfigError(
            f'this is not an export of a memory, which has "format": "{_FORMAT}".',
            hint='"tercel memory export" writes one.',
        )
    if (version := data.get("version")) != _VERSION or isinstance(version, bool):
        raise TercelConfigError(
            f"the export has the version {reprlib.repr(version)}, not {_VERSION}.",
            hint="if a newer tercel wrote it, upgrade."
            if is_number(version)
            else f'write "version": {_VERSION}, with no quotation marks around the number.',
        )
    _fields("the export", data, ("format", "version", "nodes"), ("scope", "edges", "forgotten"))
    export = Export(
        graph.optional_text("the export's scope", data.get("scope")),
        _each(data, "nodes", _node),
        _each(data, "edges", _edge),
        _each(data, "forgotten", _id),
    )
    if twice := [name for name, n in Counter(node.id for node in export.nodes).items() if n > 1]:
        raise TercelConfigError(f"the export has two nodes with the id {twice[0]}.")
    return export


def _load(path: Path) -> object:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TercelConfigError(f"cannot read {str(path)[:300]}: {reason}.") from error
    if not (text := decode_text(data, path)).strip():
        raise TercelConfigError(f"{path} is empty.", hint="export it again.")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except TercelConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(
            f"{path} is not JSON: {error}.",
            hint="an export is one JSON object, with no comments, code fence or trailing commas.",
        ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise TercelConfigError(f"an object in the export has {reprlib.repr(key)} twice.")
    return found


def _each(data: Mapping[str, Any], name: str, read: Callable[[Any], T]) -> list[T]:
    items = [] if data.get(name) is None else data[name]
    require_type(f'the export\'s "{name}"', items, list, "a list")
    found = []
    for index, item in enumerate(items):
        try:
            found.append(read(item))
        except TercelConfigError as error:
            message = f"in the export's {name}[{index}], {error.message}"
            raise TercelConfigError(message, code=error.code, hint=error.hint) from None
    return found


def _fields(name: str, data: Any, required: Collection[str], optional: Collection[str]) -> None:
    require_type(name, data, Mapping, "an object")
    if unknown := [key for key in data if key not in required and key not in optional]:
        raise TercelConfigError(
            f"{name} has the unknown field {reprlib.repr(unknown[0])}.",
            hint=f"its fields are {', '.join([*required, *optional])}.",
        )
    if missing := [key for key in required if key not in data]:
        raise TercelConfigError(f'{name} has no "{missing[0]}".')


def _node(data: Any) -> NewNode:
    _fields("the node", data, ("id", "content"), (*_DETAILS, "created_at"))
    given = {name: value for name, value in data.items() if value is not None}
    return graph.new_node(_id(data["id"]), _moment(data.get("created_at")), given)


def _edge(data: Any) -> Edge:
    _fields("the edge", data, ("from_id", "to_id", "type"), ("id",))
    own = new_id("edge") if data.get("id") is None else _id(data["id"])
    return Edge(own, _id(data["from_id"]), _id(data["to_id"]), graph.edge_type(data["type"]))


def _id(value: Any) -> str:
    if not is_valid_id(value):
        raise TercelConfigError(
            f"{reprlib.repr(value)} is no id.",
            hint="an id is text of up to 128 letters, digits, dots, dashes and underscores.",
        )
    return str(value)


def _moment(value: Any) -> float:
    if value is None:
        return time.time()
    try:
        moment = datetime.fromisoformat(value)
        if moment.year not in _YEARS:
            raise ValueError(value)
    except (TypeError, ValueError):
        raise TercelConfigError(
            f"created_at is {reprlib.repr(value)}.",
            hint='write a time since 1970, such as "2026-03-01T09:30:00Z".',
        ) from None
    return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def merge(scope: Scope, export: Export) -> tuple[Imported, dict[int, str], list[NodeRow]]:
    """Also returns the text to encode for each new node, and the nodes that it forgot."""
    gone = set(export.forgotten)
    stored = scope.nodes.named(gone.union(node.id for node in export.nodes))
    new = [n for n in export.nodes if n.id not in gone and _is_new(n, stored.get(n.id))]
    markers = [NewNode(one, time.time()) for one in sorted(gone - stored.keys())]
    texts = graph.add_nodes(scope, [*new, *markers])
    dropped = [row for row in stored.values() if row.is_live and row.id in gone]
    scope.forget([row.key for row in dropped], erase=False)
    edges = _add_edges(scope, export.edges) if export.edges else 0
    skipped = len(export.nodes) - len(new)
    counts = Imported(nodes=len(new), edges=edges, skipped=skipped, forgotten=len(dropped))
    return counts, texts, dropped


def _is_new(node: NewNode, row: NodeRow | None) -> bool:
    if row is None:
        return True
    if row.is_live and (row.type, row.project, row.data) != (node.type, node.project, node.data):
        raise TercelConfigError(
            f"the node {node.id} in the export differs from the stored one.",
            hint='nodes never change: give it a new id, and a "supersedes" edge to the old one.',
        )
    return False


def _add_edges(scope: Scope, edges: Sequence[Edge]) -> int:
    named = {end for edge in edges for end in (edge.from_id, edge.to_id)}
    ends, stored = scope.nodes.named(named), scope.edges.all()
    if absent := min(named - ends.keys(), default=None):
        raise UnknownIdError(f"an edge names the node {absent}, which the export does not have.")
    taken, links = {row.id for row in stored}, {row[1:] for row in stored}
    new = []
    for edge in edges:
        source, target = ends[edge.from_id], ends[edge.to_id]
        link = (source.key, target.key, edge.type)
        if link not in links and (edge.type == SUPERSEDES or (source.is_live and target.is_live)):
            new.append(EdgeRow(new_id("edge") if edge.id in taken else edge.id, *link))
            taken.add(new[-1].id)
            links.add(link)
    graph.add_edges(scope, new, {row.key: row.id for row in ends.values()})
    return len(new)
