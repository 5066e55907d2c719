"""The edges of one scope. They join nodes by key, and a key belongs to one scope."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tercel.storage._memory_tables import edges, nodes

SUPERSEDES = "supersedes"


class EdgeRow(NamedTuple):
    id: str
    source: int
    target: int
    type: str


_KEYS: sa.BindParameter[list[int]] = sa.bindparam("keys", expanding=True)
_EDGES = sa.select(*(edges.c[name] for name in EdgeRow._fields))
# The sum keeps SQLite from probing an index for every pair of keys.
_AMONG = _EDGES.where(edges.c.source.in_(_KEYS), (edges.c.target + 0).in_(_KEYS))


def _leading_to() -> sa.Select[int, int]:
    is_kind = edges.c.type == sa.bindparam("type")
    pairs = sa.select(edges.c.source, edges.c.target)
    found = pairs.where(is_kind, edges.c.target.in_(_KEYS)).cte(recursive=True)
    found = found.union(pairs.join(found, edges.c.target == found.c.source).where(is_kind))
    return sa.select(found.c.source, found.c.target)


_LEADING_TO = _leading_to()
_NEIGHBOURS = [
    sa.select(near, far)
    .where(near.in_(_KEYS), sa.or_(edges.c.type != SUPERSEDES, sa.bindparam("history")))
    .limit(sa.bindparam("limit"))
    for near, far in ((edges.c.source, edges.c.target), (edges.c.target, edges.c.source))
]


class Edges:
    def __init__(self, connection: sa.Connection, scope: int) -> None:
        self._connection = connection
        self._scope = scope

    def add(self, rows: Sequence[EdgeRow]) -> None:
        if rows:
            values = [{"scope": self._scope, **row._asdict()} for row in rows]
            self._connection.execute(edges.insert(), values)

    def remove(self, edge_id: str) -> bool:
        query = edges.delete().where(edges.c.scope == self._scope, edges.c.id == edge_id)
        return self._connection.execute(query).rowcount > 0

    def detach(self, keys: Collection[int]) -> None:
        """Remove these nodes' edges, but for those that keep an outdated node from returning."""
        for end in (edges.c.source, edges.c.target):
            query = edges.delete().where(end.in_(keys), edges.c.type != SUPERSEDES)
            self._connection.execute(query)

    def find(self, source: int, target: int, kind: str) -> EdgeRow | None:
        same = edges.c.source == source, edges.c.target == target, edges.c.type == kind
        row = self._connection.execute(_EDGES.where(*same)).first()
        return None if row is None else EdgeRow(*row)

    def all(self) -> list[EdgeRow]:
        query = _EDGES.where(edges.c.scope == self._scope).order_by(edges.c.id)
        return [EdgeRow(*row) for row in self._connection.execute(query)]

    def among(self, keys: Collection[int]) -> list[EdgeRow]:
        found = self._connection.execute(_AMONG, {"keys": list(keys)})
        return sorted(EdgeRow(*row) for row in found)

    def leading_to(self, keys: Collection[int], kind: str) -> list[tuple[int, int]]:
        """The source and target of each edge on a path of this kind that ends at one of `keys`."""
        found = self._connection.execute(_LEADING_TO, {"keys": list(keys), "type": kind})
        return [(source, target) for source, target in found]

    def neighbours(
        self, keys: Collection[int], limit: int, *, history: bool
    ) -> list[tuple[int, int]]:
        """Pairs of one of `keys` and a node next to it: for each, up to `limit` in each direction.

        `history` follows `supersedes` too, and so may reach forgotten nodes.
        """
        pairs: list[tuple[int, int]] = []
        for query in _NEIGHBOURS:
            left = set(keys)
            while left:
                values = {"keys": list(left), "limit": limit * len(left), "history": history}
                found = defaultdict(list)
                for near, far in self._connection.execute(query, values).all():
                    found[near].append(far)
                # Hubs may have crowded the others out, which are then asked for again.
                is_full = sum(map(len, found.values())) == values["limit"]
                done = {key for key in left if not is_full or len(found[key]) >= limit}
                pairs += [(near, far) for near in done for far in found[near][:limit]]
                left -= done
        return pairs


IS_SUPERSEDED = sa.exists().where(edges.c.target == nodes.c.key, edges.c.type == SUPERSEDES)
