"""The graph: its nodes and edges, what may go into them, and changes to one scope.

The same rules hold for a call and for an imported file. Whoever changes a scope holds its lock, so
what is checked here stays true.
"""

from __future__ import annotations

import graphlib
import reprlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from itertools import chain

from tercel._settings import require_count, require_names
from tercel.errors import NotFoundError, TercelConfigError
from tercel.storage import SUPERSEDES, EdgeRow, NewNode, NodeRow, Scope, Trace, batches, text_of
from tercel.wire.hawk import is_valid_id

DEFAULT_SCOPE = "project"
DEFAULT_TYPE = "decision"
NODE_TYPES = (
    *("fact", "preference", "decision", "convention", "spec", "task"),
    *("bug", "skill", "file", "entity", "session"),
)
ACYCLIC_TYPES = (SUPERSEDES, "caused_by", "led_to", "learned_in", "part_of")
EDGE_TYPES = (*ACYCLIC_TYPES, "relates_to", "depends_on", "touches")
MAX_NODES = 1000
MAX_DEPTH = 10

_MAX_CONTENT_CHARS = 20_000
_MAX_SUMMARY_CHARS = 1000
_MAX_NAME_CHARS = 200
_MAX_TAGS = 32


class UnknownIdError(NotFoundError, TercelConfigError):
    """No such node or edge. One that is forgotten, or another scope's, is told no differently."""


class CycleError(TercelConfigError):
    """An edge would close a cycle, and its type allows none."""

    code = "E_CYCLE"


@dataclass(frozen=True, kw_only=True)
class Node:
    """One thing remembered. It never changes: a newer node supersedes it.

    Attributes:
        superseded: another node has taken its place, so `recall` passes it over.
        score: in a recall, how well it fits the query, from 0 to 1.
    """

    id: str
    content: str
    type: str
    scope: str
    summary: str | None
    tags: tuple[str, ...]
    project: str | None
    session: str | None
    agent: str | None
    created_at: datetime
    superseded: bool
    score: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Edge:
    """Reads as a sentence: `from_id` supersedes, or is part of, `to_id`."""

    id: str
    from_id: str
    to_id: str
    type: str


@dataclass(frozen=True)
class Graph:
    """Some nodes, and the edges between them.

    Attributes:
        truncated: `limit` left nodes out.
        warning: why a recall had to go by words alone, for all nodes or for some.
    """

    nodes: list[Node]
    edges: list[Edge]
    _: KW_ONLY
    truncated: bool = False
    warning: str | None = None


@dataclass(frozen=True, kw_only=True)
class Imported:
    """How many nodes and edges an import added, and how many nodes it did not.

    Attributes:
        skipped: nodes that the scope has already, or has forgotten.
        forgotten: nodes of the scope that the export lists as forgotten, and that now are.
    """

    nodes: int
    edges: int
    skipped: int
    forgotten: int


@dataclass(frozen=True)
class Traces:
    """What else holds a fact.

    Attributes:
        versions: the nodes that it supersedes, which erasing it erases too.
        turns: those of the daemon's sessions that told it or an earlier version, each with its
            `session_id`, the session's `name`, and the `position` and `prompt` that it starts with.
    """

    versions: list[Node]
    turns: list[Trace]


def as_node(row: NodeRow, scope: str, score: float | None = None) -> Node:
    return Node(
        id=row.id,
        content=row.data["content"],
        type=row.type,
        scope=scope,
        summary=row.data.get("summary"),
        tags=tuple(row.data.get("tags", ())),
        project=row.project,
        session=row.data.get("session"),
        agent=row.data.get("agent"),
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        superseded=row.is_superseded,
        score=score,
    )


def as_edges(rows: Sequence[EdgeRow], ids: Mapping[int, str]) -> list[Edge]:
    return [Edge(row.id, ids[row.source], ids[row.target], row.type) for row in rows]


def as_graph(
    scope: Scope, rows: Sequence[NodeRow], limit: int, scores: Mapping[int, float] | None = None
) -> Graph:
    """The first `limit` of `rows`, with their edges."""
    ids = {row.key: row.id for row in rows[:limit]}
    return Graph(
        [as_node(row, scope.name, scores[row.key] if scores else None) for row in rows[:limit]],
        as_edges(scope.edges.among(ids), ids),
        truncated=len(rows) > limit,
    )


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


def new_node(node_id: str, created_at: float, given: Mapping[str, object]) -> NewNode:
    """`given` has the `content`, and any of the other fields that `Memory.remember` takes."""
    data = {
        "content": _text("the content", given.get("content"), _MAX_CONTENT_CHARS),
        "summary": optional_text("the summary", given.get("summary"), _MAX_SUMMARY_CHARS),
        "tags": _tags(given.get("tags")),
        "session": optional_text("the session", given.get("session")),
        "agent": optional_text("the agent", given.get("agent")),
    }
    kind = node_type(given.get("type", DEFAULT_TYPE))
    project = optional_text("the project", given.get("project"))
    return NewNode(node_id, created_at, kind, project, {k: v for k, v in data.items() if v})


def node_type(value: object) -> str:
    return _choice("node", value, NODE_TYPES)


def edge_type(value: object) -> str:
    return _choice("edge", value, EDGE_TYPES)


def scope_name(value: object) -> str:
    return _text("the scope", value, _MAX_NAME_CHARS)


def bounded(name: str, value: object, minimum: int, maximum: int) -> int:
    if (count := require_count(name, value, minimum)) > maximum:
        raise TercelConfigError(f"{name} must be at most {maximum}, not {count}.")
    return count


def optional_text(name: str, value: object, max_chars: int = _MAX_NAME_CHARS) -> str | None:
    return None if value is None or value == "" else _text(name, value, max_chars)


def _text(name: str, value: object, max_chars: int) -> str:
    if not isinstance(value, str):
        raise TercelConfigError(f"{name} must be text, not {type(value).__name__}.")
    if not value.strip():
        raise TercelConfigError(f"{name} is empty.")
    if len(value) > max_chars:
        raise TercelConfigError(
            f"{name} has {len(value)} characters, and the limit is {max_chars}.", code="E_LIMIT"
        )
    return value


def _choice(kind: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise TercelConfigError(
            f"there is no {kind} type {reprlib.repr(value)}.",
            hint=f"use one of {', '.join(choices)}.",
        )
    return value


def _tags(value: object) -> list[str]:
    if value is None:
        return []
    names = value.split(",") if isinstance(value, str) else require_names("tags", value)
    tags = list(dict.fromkeys(filter(None, map(str.strip, names))))
    if len(tags) > _MAX_TAGS:
        raise TercelConfigError(
            f"there are {len(tags)} tags, and the limit is {_MAX_TAGS}.", code="E_LIMIT"
        )
    return [_text("a tag", tag, _MAX_NAME_CHARS) for tag in tags]


def find_node(scope: Scope, node_id: str, *, or_forgotten: bool = False) -> NodeRow:
    row = scope.nodes.named([node_id]).get(node_id) if _is_id("node", node_id) else None
    if row is None or not (row.is_live or or_forgotten):
        raise _not_found("node", node_id, scope)
    return row


def add_nodes(scope: Scope, new: Sequence[NewNode]) -> dict[int, str]:
    """Store and index `new`. Returns the text to encode for each key."""
    texts = {}
    for batch in batches(new):
        keys, indexed = scope.nodes.add(batch), {}
        for node in batch:
            if node.data:
                texts[keys[node.id]] = text_of(node.data)
                indexed[keys[node.id]] = node.type, node.project, node.data
        if indexed:
            scope.text.add(indexed)
    return texts


def add_edge(scope: Scope, source: NodeRow, target: NodeRow, kind: str) -> Edge:
    if (edge := scope.edges.find(source.key, target.key, kind)) is None:
        edge = EdgeRow(new_id("edge"), source.key, target.key, kind)
        add_edges(scope, [edge], {source.key: source.id, target.key: target.id})
    return Edge(edge.id, source.id, target.id, kind)


def add_edges(scope: Scope, new: Sequence[EdgeRow], ids: Mapping[int, str]) -> None:
    """Store `new`, or raise `CycleError`. `ids` has those of the nodes that they join."""
    if loop := next((edge for edge in new if edge.source == edge.target), None):
        raise CycleError(f"the node {ids[loop.source]} cannot be linked to itself.")
    for kind in {edge.type for edge in new}.intersection(ACYCLIC_TYPES):
        pairs = [(edge.source, edge.target) for edge in new if edge.type == kind]
        paths = (scope.edges.leading_to(keys, kind) for keys in batches(dict(pairs)))
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for pair in chain(pairs, *paths):
            sorter.add(*pair)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            source, target = next(filter(set(error.args[1]).issuperset, pairs))
            raise CycleError(
                f'"{kind}" edges lead from {ids[target]} to {ids[source]}, '
                "and one back would form a cycle.",
                hint='take one of them out, or use "relates_to".',
            ) from None
    scope.edges.add(new)


def remove_edge(scope: Scope, edge_id: str) -> None:
    if not (_is_id("edge", edge_id) and scope.edges.remove(edge_id)):
        raise _not_found("edge", edge_id, scope)


def _is_id(kind: str, value: object) -> bool:
    if not isinstance(value, str):
        raise TercelConfigError(
            f"the {kind}'s id must be text, not {type(value).__name__}.", hint=f"pass {kind}.id."
        )
    return is_valid_id(value)


def _not_found(kind: str, given: str, scope: Scope) -> UnknownIdError:
    return UnknownIdError(f"there is no {kind} {reprlib.repr(given)} in the scope {scope.name!r}.")
