"""The nodes of one scope, and their vectors."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from tercel.storage._database import Database
from tercel.storage._memory_edges import IS_SUPERSEDED
from tercel.storage._memory_tables import nodes, scopes, vectors

T = TypeVar("T")

_BATCH = 2000


class NewNode(NamedTuple):
    """One with no `data` only records that its id is forgotten."""

    id: str
    created_at: float
    type: str | None = None
    project: str | None = None
    data: dict[str, Any] | None = None


class NodeRow(NamedTuple):
    key: int
    id: str
    is_live: bool
    created_at: float
    type: str
    project: str | None
    data: dict[str, Any]
    is_superseded: bool


class Change(NamedTuple):
    key: int
    is_live: bool
    type: str
    project: str | None
    vector: bytes | None


_ROWS = sa.select(*(nodes.c[name] for name in NodeRow._fields[:-1]), IS_SUPERSEDED)
# The sum keeps SQLite from reading the whole scope through an index, in place of a few keys.
_BY_KEY = _ROWS.where(
    nodes.c.key.in_(sa.bindparam("keys")),
    nodes.c.scope + 0 == sa.bindparam("scope"),
    nodes.c.is_live,
)


def batches(items: Collection[T], size: int = _BATCH) -> Iterator[list[T]]:
    """A statement takes only so many values."""
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


class Nodes:
    def __init__(
        self, database: Database, connection: sa.Connection, scope: int, revision: int
    ) -> None:
        self._database = database
        self._connection = connection
        self._scope = scope
        self._revision = revision
        self._own = nodes.c.scope == scope

    def add(self, new: Sequence[NewNode]) -> dict[str, int]:
        """Return the key that each id was given."""
        shared = {"scope": self._scope, "revision": self._revision}
        rows = [
            {**shared, **node._asdict(), "is_live": bool(node.data), "digest": self._digest(node)}
            for node in new
        ]
        added = self._connection.execute(nodes.insert().returning(nodes.c.id, nodes.c.key), rows)
        keys = {row.id: row.key for row in added}
        self._resize(sum(bool(node.data) for node in new))
        return keys

    def archive(self, keys: Collection[int]) -> None:
        query = nodes.update().where(nodes.c.key.in_(keys), nodes.c.is_live)
        gone = query.values(is_live=False, digest=None, revision=self._revision)
        self._resize(-self._connection.execute(gone).rowcount)
        self._connection.execute(vectors.delete().where(vectors.c.node.in_(keys)))

    def blank(self, keys: Collection[int]) -> None:
        query = nodes.update().where(nodes.c.key.in_(keys))
        self._connection.execute(query.values(type=None, project=None, data=None))

    def live(self, keys: Collection[int]) -> dict[int, NodeRow]:
        values = ({"keys": batch, "scope": self._scope} for batch in batches(keys))
        return {row.key: row for one in values for row in self._read(_BY_KEY, one)}

    def named(self, ids: Collection[str]) -> dict[str, NodeRow]:
        """By id, forgotten ones included."""
        queries = (_ROWS.where(self._own, nodes.c.id.in_(batch)) for batch in batches(ids))
        return {row.id: row for query in queries for row in self._read(query)}

    def all(self) -> list[NodeRow]:
        """In the order they were added, forgotten ones included."""
        return self._read(_ROWS.where(self._own).order_by(nodes.c.key))

    def latest(
        self, offset: int, limit: int, kind: str | None, project: str | None
    ) -> list[NodeRow]:
        query = _ROWS.where(self._own, nodes.c.is_live == sa.true())
        for column, value in ((nodes.c.type, kind), (nodes.c.project, project)):
            query = query if value is None else query.where(column == value)
        order = nodes.c.created_at.desc(), nodes.c.key.desc()
        return self._read(query.order_by(*order).offset(offset).limit(limit))

    def twin_of(self, node: NewNode) -> NodeRow | None:
        """A live node that says the same, and is not superseded."""
        found = self._read(_ROWS.where(nodes.c.digest == self._digest(node), ~IS_SUPERSEDED))
        return found[0] if found else None

    def set_vectors(self, encoder: str, by_key: Mapping[int, bytes]) -> None:
        """A node that was forgotten while it was being encoded gets none."""
        query = nodes.update().where(nodes.c.key.in_(by_key), nodes.c.is_live)
        touched = query.values(revision=self._revision).returning(nodes.c.key)
        if keys := self._connection.scalars(touched).all():
            insert = self._database.insert(vectors)
            newer = {"vector": insert.excluded.vector}
            self._connection.execute(
                insert.on_conflict_do_update(index_elements=["node", "encoder"], set_=newer),
                [{"node": key, "encoder": encoder, "vector": by_key[key]} for key in keys],
            )

    def changes(self, since: int, encoder: str) -> Iterator[list[Change]]:
        """The nodes that were added, forgotten or given a vector after revision `since`."""
        is_its = sa.and_(vectors.c.node == nodes.c.key, vectors.c.encoder == encoder)
        query = (
            sa.select(*(nodes.c[name] for name in Change._fields[:-1]), vectors.c.vector)
            .select_from(nodes.outerjoin(vectors, is_its))
            .where(self._own, nodes.c.revision > since)
        )
        for rows in self._connection.execute(query).partitions(_BATCH):
            yield list(map(Change._make, rows))

    def _read(self, query: sa.Executable, values: Mapping[str, Any] | None = None) -> list[NodeRow]:
        return [NodeRow(*row) for row in self._connection.execute(query, values)]

    def _resize(self, by: int) -> None:
        query = scopes.update().where(scopes.c.key == self._scope)
        self._connection.execute(query.values(size=scopes.c.size + by))

    def _digest(self, node: NewNode) -> str | None:
        said = json.dumps([self._scope, node.type, node.project, node.data], sort_keys=True)
        return hashlib.blake2b(said.encode(), digest_size=16).hexdigest() if node.data else None
