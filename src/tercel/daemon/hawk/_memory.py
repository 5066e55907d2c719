"""The routes of the memory graph. The key opens every scope; the caller names the one to use."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict

from tercel.daemon._daemon import TheDaemon
from tercel.daemon._http import JsonReply
from tercel.tools import jsonable
from tercel.wire import hawk as wire

router = APIRouter(prefix="/v1/memory", tags=["memory"])


class _InScope(BaseModel):
    model_config = ConfigDict(extra="forbid")  # As in a body, a misspelt scope is refused.

    scope: str | None = None


class _Forgetting(_InScope):
    erase: bool = False
    turns: bool = False


class _Slice(_InScope):
    limit: int = 200


class _Around(_Slice):
    depth: int = 2


class _Latest(_Slice):
    offset: int = 0
    type: str | None = None
    project: str | None = None


@router.post("/remember", response_model=wire.MemoryNode)
def remember(daemon: TheDaemon, body: wire.RememberRequest) -> Response:
    """Store a fact. If a current node is the same in every field, that one is returned."""
    return JsonReply(jsonable(daemon.memory.remember(**body.model_dump())))


@router.post("/recall", response_model=wire.MemoryGraph)
def recall(daemon: TheDaemon, body: wire.RecallRequest) -> Response:
    """The current nodes that fit a query, the best first."""
    return JsonReply(jsonable(daemon.memory.recall(**body.model_dump())))


@router.post("/link", response_model=wire.MemoryEdge)
def link(daemon: TheDaemon, body: wire.LinkRequest) -> Response:
    """Add an edge. One that would close a cycle of an acyclic type gets a 409."""
    return JsonReply(jsonable(daemon.memory.link(**body.model_dump())))


@router.delete("/link/{edge_id}", status_code=204)
def unlink(daemon: TheDaemon, edge_id: str, query: Annotated[_InScope, Query()]) -> None:
    """Remove an edge."""
    daemon.memory.unlink(edge_id, scope=query.scope)


@router.get("/subgraph/{node_id}", response_model=wire.MemoryGraph)
def subgraph(daemon: TheDaemon, node_id: str, query: Annotated[_Around, Query()]) -> Response:
    """A node, then those within `depth` edges of it, superseded or not."""
    return JsonReply(jsonable(daemon.memory.subgraph(node_id, **query.model_dump())))


@router.delete("/forget/{node_id}", status_code=204)
def forget(daemon: TheDaemon, node_id: str, query: Annotated[_Forgetting, Query()]) -> None:
    """Take a node out of every result, for good.

    `erase` removes its text from the database, and `turns` that of the turns that told it.
    """
    daemon.memory.forget(node_id, **query.model_dump())


@router.get("/traces/{node_id}", response_model=wire.MemoryTraces)
def traces(daemon: TheDaemon, node_id: str, query: Annotated[_InScope, Query()]) -> Response:
    """A node's earlier versions, and the turns that told it. It may be erased already."""
    found = daemon.memory.traces(node_id, scope=query.scope)
    turns = [turn._asdict() for turn in found.turns]
    return JsonReply({"versions": jsonable(found.versions), "turns": turns})


@router.get("/graph", response_model=wire.MemoryGraph)
def browse(daemon: TheDaemon, query: Annotated[_Latest, Query()]) -> Response:
    """Up to 1000 of the latest nodes, and the edges between them."""
    return JsonReply(jsonable(daemon.memory.browse(**query.model_dump())))


@router.get("/scopes", response_model=dict[str, int])
def scopes(daemon: TheDaemon) -> Response:
    """The scopes that have nodes, and how many."""
    return JsonReply(daemon.memory.scopes())
