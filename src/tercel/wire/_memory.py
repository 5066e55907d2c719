"""The requests and replies of the daemon's memory routes. The daemon supplies every default."""

from __future__ import annotations

from pydantic import ConfigDict, Field, StrictInt

from tercel.wire._hawk import Maybe, Timestamp, WireModel

SCOPE_KEY = "memory_scope"
"""Names a scope, in a session's metadata and in a run's context."""


class _Scoped(WireModel):
    # If a misspelt `scope` were ignored, one user's facts would go where all can see them.
    model_config = ConfigDict(extra="forbid")

    scope: Maybe[str] = None


class RememberRequest(_Scoped):
    """`tags` is a list, or one text with commas. `supersedes` is a node's id."""

    content: str
    type: Maybe[str] = None
    summary: Maybe[str] = None
    tags: Maybe[str | list[str]] = None
    project: Maybe[str] = None
    session: Maybe[str] = None
    agent: Maybe[str] = None
    supersedes: Maybe[str] = None


class RecallRequest(_Scoped):
    """`query` is plain text, in which nothing is an operator."""

    query: str
    limit: Maybe[StrictInt] = None
    depth: Maybe[StrictInt] = None
    type: Maybe[str] = None
    project: Maybe[str] = None


class LinkRequest(_Scoped):
    """An edge to add."""

    from_id: str
    to_id: str
    type: Maybe[str] = None


class MemoryNode(WireModel):
    """One thing remembered. In a recall, `score` says how well it fits, from 0 to 1."""

    id: str
    content: str
    type: str
    scope: str
    summary: str | None = None
    tags: list[str] = Field(default_factory=list)
    project: str | None = None
    session: str | None = None
    agent: str | None = None
    created_at: Timestamp
    superseded: bool = False
    score: float | None = None


class MemoryEdge(WireModel):
    """Reads as a sentence: `from_id` supersedes, or is part of, `to_id`."""

    id: str
    from_id: str
    to_id: str
    type: str


class MemoryGraph(WireModel):
    """Some nodes and the edges between them. `truncated` says that the limit left nodes out."""

    nodes: list[MemoryNode] = Field(default_factory=list)
    edges: list[MemoryEdge] = Field(default_factory=list)
    truncated: bool = False
    warning: str | None = None
