"""What a memory hands back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime

from tercel.storage import EdgeRow, NodeRow, Scope, Trace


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
