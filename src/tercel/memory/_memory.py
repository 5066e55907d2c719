"""`Memory`: checks what it is given, opens a scope, and hands the work on."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.memory import _graph as rules
from tercel.memory._export import Source, merge, read_export, write_export
from tercel.memory._graph import Edge, Graph, Imported, Node, Traces, as_graph, as_node, find_node
from tercel.memory._recall import Search, recall, surroundings
from tercel.memory._tools import memory_tools
from tercel.memory._traces import Fact, find_turns, has_any
from tercel.memory._vectors import VectorSearch
from tercel.models import Encoder, default_encoder
from tercel.storage import SUPERSEDES, Database, DatabaseLike, MemoryStore, NodeRow, Scope, Sessions
from tercel.tools import Tool

_MAX_QUERY_CHARS = 2000
_MAX_OFFSET = 2**31 - 1


class Memory:
    """A graph of typed nodes and edges. Threads may share one, and processes its database.

    Every operation works within one scope, and sees nothing of any other. A fault of the
    database raises `tercel.StorageError`.

    Args:
        database: a SQLAlchemy URL for SQLite or PostgreSQL, or the path of a SQLite file.
            `None` is the file in the user's data folder that the daemon uses too.
        scope: the scope of every call that names none, such as a user's id.
        encoder: what compares meanings, in place of the default sentence encoder.
    """

    def __init__(
        self,
        database: DatabaseLike | Database = None,
        *,
        scope: str = rules.DEFAULT_SCOPE,
        encoder: Encoder | None = None,
    ) -> None:
        require_type("encoder", encoder, Encoder | None, "an Encoder")
        self.scope = rules.scope_name(scope)
        self._database = database if isinstance(database, Database) else Database(database)
        self._is_borrowed = self._database is database
        self._store = MemoryStore(self._database)
        self._sessions = [Sessions(self._database)]
        self._vectors = VectorSearch(self._store, encoder or default_encoder())

    def __repr__(self) -> str:
        return f"Memory({self._database.name!r}, scope={self.scope!r})"

    def remember(
        self,
        content: str,
        type: str = rules.DEFAULT_TYPE,
        *,
        summary: str | None = None,
        tags: str | Iterable[str] | None = None,
        project: str | None = None,
        session: str | None = None,
        agent: str | None = None,
        supersedes: str | None = None,
        scope: str | None = None,
    ) -> Node:
        """Store `content`. If a current node is the same in every field, that one is returned.

        Args:
            summary: searched along with the content, as `tags` are.
            tags: a list, or one text with commas.
            supersedes: the id of the node that this one replaces.
        """
        said = {"content": content, "type": type, "summary": summary, "tags": tags}
        origin = {"project": project, "session": session, "agent": agent}
        new = rules.new_node(rules.new_id("node"), time.time(), {**said, **origin})
        with self._store.write(self._named(scope)) as held:
            twin = held.nodes.twin_of(new)
            texts = {} if twin else rules.add_nodes(held, [new])
            row = twin or find_node(held, new.id)
            if supersedes not in (None, row.id):
                rules.add_edge(held, row, find_node(held, supersedes), SUPERSEDES)
        self._vectors.add(held.name, texts)
        return as_node(row, held.name)

    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        depth: int = 2,
        type: str | None = None,
        project: str | None = None,
        scope: str | None = None,
    ) -> Graph:
        """The current nodes that fit `query`, the best first. Its first 2,000 characters count.

        Args:
            query: plain text, in which nothing is an operator.
            depth: how many edges to follow from the nodes that match.
        """
        require_type("the query", query, str, "text")
        name = self._named(scope)
        search = Search(
            query.strip()[:_MAX_QUERY_CHARS], _limit(limit), _depth(depth), *_only(type, project)
        )
        if not search.query:
            return Graph([], [])
        nearness, warning = self._vectors.compare(name, search.query, search.type, search.project)
        with self._store.read(name) as held:
            return replace(recall(held, search, nearness), warning=warning)

    def link(
        self, from_id: str, to_id: str, type: str = "relates_to", *, scope: str | None = None
    ) -> Edge:
        """Add an edge, or return the one that is there. Raises `CycleError` or `NotFoundError`."""
        kind = rules.edge_type(type)
        with self._store.write(self._named(scope)) as held:
            return rules.add_edge(held, find_node(held, from_id), find_node(held, to_id), kind)

    def unlink(self, id: str, *, scope: str | None = None) -> None:
        """Remove the edge with this id."""
        with self._store.write(self._named(scope)) as held:
            rules.remove_edge(held, id)

    def subgraph(
        self, id: str, depth: int = 2, *, limit: int = 200, scope: str | None = None
    ) -> Graph:
        """A node, then those within `depth` edges in either direction, superseded or not."""
        bounds = _depth(depth), _limit(limit)
        with self._store.read(self._named(scope)) as held:
            return surroundings(held, find_node(held, id), *bounds)

    def browse(
        self,
        *,
        limit: int = 200,
        offset: int = 0,
        type: str | None = None,
        project: str | None = None,
        scope: str | None = None,
    ) -> Graph:
        """The latest nodes, superseded or not, after the first `offset`."""
        span = rules.bounded("offset", offset, 0, _MAX_OFFSET), _limit(limit) + 1
        with self._store.read(self._named(scope)) as held:
            return as_graph(held, held.nodes.latest(*span, *_only(type, project)), limit)

    def forget(
        self, id: str, *, erase: bool = False, turns: bool = False, scope: str | None = None
    ) -> None:
        """Take a node out of every result, and keep the turns that told it from the model.

        It is no error if it is forgotten already.

        Args:
            erase: remove its text, and its earlier versions, from the database. That rewrites a
                SQLite file.
            turns: with `erase`, remove the text of the turns that `traces` lists too.
        """
        name = self._named(scope)
        with self._store.read(name) as held:
            row, versions = _with_versions(held, id)
        self._forget(name, [row, *versions], [row, *versions] if erase else [row], erase, turns)

    def forget_all(self, *, scope: str, erase: bool = False, turns: bool = False) -> None:
        """Forget every node of one scope, which has to be named."""
        with self._store.read(rules.scope_name(scope)) as held:
            rows = held.nodes.all()
        self._forget(held.name, rows, rows, erase, turns)

    def traces(self, id: str | None = None, *, scope: str | None = None) -> Traces:
        """What else holds a node's text, or with no `id` any node's. It may be erased already."""
        with self._store.read(self._named(scope)) as held:
            row, versions = (None, []) if id is None else _with_versions(held, id)
            rows = held.nodes.all() if row is None else [row, *versions]
        found = set()
        for sessions in self._sessions:
            told = {turn[:2] for turn in find_turns(sessions, held.name, _facts(rows))}
            told |= sessions.withheld(held.name, {row.id for row in rows})
            found.update(sessions.describe(told))
        return Traces([as_node(one, held.name) for one in versions if one.data], sorted(found))

    def scopes(self) -> dict[str, int]:
        """The scopes that have nodes, and how many."""
        return self._store.sizes()

    def export(self, *, scope: str | None = None) -> dict[str, Any]:
        """One scope as JSON values. Of a forgotten node it has only the id."""
        with self._store.read(self._named(scope)) as held:
            return write_export(held)

    def import_(self, source: Source, *, scope: str | None = None) -> Imported:
        """Add an export, given as a path or a dict: all of it, or after an error nothing.

        An export of another scope is taken only if `scope` is given.
        """
        name, export = self._named(scope), read_export(source)
        if scope is None and export.scope not in (None, name):
            raise TercelConfigError(
                f"the export is of the scope {export.scope!r}, not of {name!r}.",
                hint="name the scope that it should go into.",
            )
        with self._store.write(name) as held:
            imported, texts, dropped = merge(held, export)
        self._withhold(name, dropped)
        self._vectors.add(name, texts)
        return imported

    def reindex(self, *, scope: str | None = None) -> int:
        """Encode the nodes that have no vector from this encoder, and return how many they were."""
        return self._vectors.complete(self._named(scope))

    def tools(self, *, graph: bool = False) -> list[Tool]:
        """`remember`, `recall` and `forget` for an agent.

        They work in this memory's scope, or in the run's `context["memory_scope"]`.

        Args:
            graph: add `link`, `unlink` and `subgraph`, and show ids. That takes a larger model.
        """
        return memory_tools(self, graph)

    def close(self) -> None:
        """Let go of the connections and the cached vectors. A later use gets them again."""
        self._vectors.drop()
        if not self._is_borrowed:
            self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _named(self, scope: str | None) -> str:
        return self.scope if scope is None else rules.scope_name(scope)

    def _forget(
        self, scope: str, told: list[NodeRow], gone: list[NodeRow], erase: bool, turns: bool
    ) -> None:
        require_type("erase", erase, bool, "True or False")
        require_type("turns", turns, bool, "True or False")
        if turns and not erase:
            raise TercelConfigError("turns are erased only with their fact.", hint="add erase.")
        # The turns come first: once the fact's text is gone, they could not be found.
        facts = self._withhold(scope, told)
        for sessions in self._sessions if turns else ():
            traces = sessions.describe(sessions.withheld(scope, {row.id for row in told}))
            sessions.erase(traces, partial(has_any, facts.values()))
        with self._store.write(scope) as held:
            held.forget([row.key for row in gone], erase=erase)
        if erase:
            self._vectors.drop(scope)
            self._store.scrub()

    def _withhold(self, scope: str, rows: Iterable[NodeRow]) -> dict[str, Fact]:
        facts = _facts(rows)
        for sessions in self._sessions:
            sessions.withhold(find_turns(sessions, scope, facts))
        return facts


def cover_sessions(memory: Memory, database: Database) -> None:
    """Have forgetting reach the sessions of a daemon, which may have a database of its own."""
    if database is not memory._database:
        memory._sessions.append(Sessions(database))


def _with_versions(scope: Scope, node_id: str) -> tuple[NodeRow, list[NodeRow]]:
    row = find_node(scope, node_id, or_forgotten=True)
    return row, scope.nodes.keyed(scope.edges.earlier_versions([row.key]))


def _facts(rows: Iterable[NodeRow]) -> dict[str, Fact]:
    return {row.id: Fact(row.data["content"]) for row in rows if row.data}


def _limit(value: int) -> int:
    return rules.bounded("limit", value, 1, rules.MAX_NODES)


def _depth(value: int) -> int:
    return rules.bounded("depth", value, 0, rules.MAX_DEPTH)


def _only(kind: str | None, project: str | None) -> tuple[str | None, str | None]:
    is_any = kind in (None, "")
    return None if is_any else rules.node_type(kind), rules.optional_text("the project", project)
