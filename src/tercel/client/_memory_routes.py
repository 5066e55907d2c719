"""The routes of the memory graph, each written once as a flow. Only tercel's daemon has them."""

from __future__ import annotations

from collections.abc import Sequence

from tercel._settings import require_count, require_type
from tercel.client._connection import Call
from tercel.client._flow import Flow
from tercel.client._replies import read
from tercel.client._requests import build, require_id, require_label
from tercel.client._routes import BaseClient
from tercel.wire._memory import (
    LinkRequest,
    MemoryEdge,
    MemoryGraph,
    MemoryNode,
    RecallRequest,
    RememberRequest,
)


def remember(
    self: BaseClient,
    content: str,
    type: str | None = None,
    *,
    summary: str | None = None,
    tags: str | Sequence[str] | None = None,
    project: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    supersedes: str | None = None,
    scope: str | None = None,
) -> Flow[MemoryNode]:
    """Store a fact in the daemon's memory. `supersedes` is the id of the node that it replaces."""
    body = build(
        RememberRequest,
        content=content,
        summary=summary,
        tags=tags,
        session=session,
        agent=agent,
        supersedes=supersedes,
        **_labels(type=type, project=project, scope=scope),
    )
    return read(MemoryNode, (yield from self._json(Call("POST", "/v1/memory/remember", body))))


def recall(
    self: BaseClient,
    query: str,
    *,
    limit: int | None = None,
    depth: int | None = None,
    type: str | None = None,
    project: str | None = None,
    scope: str | None = None,
) -> Flow[MemoryGraph]:
    """Fetch the current facts that fit `query`, the best first."""
    labels = _labels(type=type, project=project, scope=scope)
    body = build(RecallRequest, query=query, limit=limit, depth=depth, **labels)
    return _graph(self, Call("POST", "/v1/memory/recall", body, repeatable=True))


def link(
    self: BaseClient, from_id: str, to_id: str, type: str | None = None, *, scope: str | None = None
) -> Flow[MemoryEdge]:
    """Add an edge between two facts, or fetch the one that is there."""
    body = build(LinkRequest, from_id=from_id, to_id=to_id, **_labels(type=type, scope=scope))
    call = Call("POST", "/v1/memory/link", body, repeatable=True)
    return read(MemoryEdge, (yield from self._json(call)))


def unlink(self: BaseClient, id: str, *, scope: str | None = None) -> Flow[None]:
    """Remove the edge with this id."""
    yield from self._connection.send(Call("DELETE", _path("link", id), query=_labels(scope=scope)))


def subgraph(
    self: BaseClient,
    id: str,
    depth: int | None = None,
    *,
    limit: int | None = None,
    scope: str | None = None,
) -> Flow[MemoryGraph]:
    """Fetch a fact, then those within `depth` edges of it."""
    query = {**_counts(depth=depth, limit=limit), **_labels(scope=scope)}
    return _graph(self, Call("GET", _path("subgraph", id), query=query))


def forget(
    self: BaseClient, id: str, *, erase: bool = False, scope: str | None = None
) -> Flow[None]:
    """Forget a fact for good. `erase` removes its text from the database too."""
    require_type("erase", erase, bool, "True or False")
    query = {"erase": "true" if erase else None, **_labels(scope=scope)}
    yield from self._connection.send(Call("DELETE", _path("forget", id), query=query))


def browse(
    self: BaseClient,
    *,
    limit: int | None = None,
    offset: int | None = None,
    type: str | None = None,
    project: str | None = None,
    scope: str | None = None,
) -> Flow[MemoryGraph]:
    """Fetch the latest facts, and the edges between them."""
    labels = _labels(type=type, project=project, scope=scope)
    query = {**_counts(limit=limit, offset=offset), **labels}
    return _graph(self, Call("GET", "/v1/memory/graph", query=query))


def _graph(client: BaseClient, call: Call) -> Flow[MemoryGraph]:
    return read(MemoryGraph, (yield from client._json(call)))


def _labels(**given: str | None) -> dict[str, str | None]:
    return {name: require_label(name, value) for name, value in given.items()}


def _counts(**given: int | None) -> dict[str, int]:
    return {name: require_count(name, n, 0) for name, n in given.items() if n is not None}


def _path(route: str, key: str) -> str:
    return f"/v1/memory/{route}/{require_id('id', key)}"
