"""The way to the memory graph's rows: always through one scope, within one transaction."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from tercel.errors import StorageError
from tercel.storage._database import Database, upsert
from tercel.storage._tables import edges, nodes, scopes, tokens, vectors
from tercel.storage._terms import labels, terms, text_of

T = TypeVar("T")

SUPERSEDES = "supersedes"
_BATCH = 2000
_TOKEN_BYTES = 6


class EdgeRow(NamedTuple):
    id: str
    source: int
    target: int
    type: str


_KEYS: sa.BindParameter[list[int]] = sa.bindparam("keys", expanding=True)
_EDGES = sa.select(*(edges.c[name] for name in EdgeRow._fields))
# The sum keeps SQLite from probing an index for every pair of keys.
_AMONG = _EDGES.where(edges.c.source.in_(_KEYS), (edges.c.target + 0).in_(_KEYS))


def _paths(start: sa.Column[int], onward: sa.Column[int]) -> sa.Select[int, int]:
    """The edges of one type on the paths from some keys, each entered at its `start`."""
    is_kind = edges.c.type == sa.bindparam("type")
    pairs = sa.select(edges.c.source, edges.c.target)
    found = pairs.where(is_kind, start.in_(_KEYS)).cte(recursive=True)
    found = found.union(pairs.join(found, start == found.c[onward.name]).where(is_kind))
    return sa.select(found.c.source, found.c.target)


_LEADING_TO = _paths(edges.c.target, edges.c.source)
_LEADING_FROM = _paths(edges.c.source, edges.c.target)
_NEIGHBOURS = [
    sa.select(near, far)
    .where(near.in_(_KEYS), sa.or_(edges.c.type != SUPERSEDES, sa.bindparam("history")))
    .limit(sa.bindparam("limit"))
    for near, far in ((edges.c.source, edges.c.target), (edges.c.target, edges.c.source))
]


class Edges:
    """The edges of one scope. They join nodes by key, and a key belongs to one scope."""

    def __init__(self, connection: sa.Connection, scope: int) -> None:
        self._connection, self._scope = connection, scope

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
        return next(map(EdgeRow._make, self._connection.execute(_EDGES.where(*same)).all()), None)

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

    def earlier_versions(self, keys: Collection[int]) -> set[int]:
        """The nodes that these supersede, directly or not."""
        found = self._connection.execute(_LEADING_FROM, {"keys": list(keys), "type": SUPERSEDES})
        return {older for _, older in found} - set(keys)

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
    """The nodes of one scope, and their vectors."""

    def __init__(self, connection: sa.Connection, scope: int, revision: int) -> None:
        self._connection, self._scope, self._revision = connection, scope, revision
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

    def keyed(self, keys: Collection[int]) -> list[NodeRow]:
        """Forgotten ones included."""
        queries = (_ROWS.where(nodes.c.key.in_(batch)) for batch in batches(sorted(keys)))
        return [row for query in queries for row in self._read(query)]

    def forgotten(self, limit: int) -> list[NodeRow]:
        """The latest of those that are forgotten and not erased."""
        query = _ROWS.where(self._own, nodes.c.is_live == sa.false(), nodes.c.data.is_not(None))
        return self._read(query.order_by(nodes.c.created_at.desc()).limit(limit))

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
            put = upsert(self._connection.dialect.name, vectors, replace=["vector"])
            rows = [{"node": key, "encoder": encoder, "vector": by_key[key]} for key in keys]
            self._connection.execute(put, rows)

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


_text = sa.table("tercel_memory_text", sa.column("rowid"), sa.column("tokens"))
_COUNTS = sa.select(tokens).where(tokens.c.token.in_(sa.bindparam("tokens")))

# For each database: tokens as a value, a match with a query, and its "and" and "or".
_DIALECTS = {
    "sqlite": (":tokens", "tercel_memory_text MATCH :query", " AND ", " OR "),
    "postgresql": ("CAST(:tokens AS tsvector)", "tokens @@ CAST(:query AS tsquery)", " & ", " | "),
}


class TextIndex:
    """One scope's part of the full-text index: FTS5 on SQLite, a `tsvector` on PostgreSQL.

    Neither database is given a word. Each term is hashed together with its scope, and the index
    holds those tokens. So no text can be read as an operator, both databases match alike whatever
    their locale, and one scope's nodes neither slow another's search nor sway its ranking.
    """

    def __init__(self, connection: sa.Connection, scope: int) -> None:
        self._connection = connection
        self._value, self._match, self._both, self._either = _DIALECTS[connection.dialect.name]
        self._salt = scope.to_bytes(8)

    def token(self, term: str) -> str:
        data = term.encode(errors="surrogatepass")
        return hashlib.blake2b(data, digest_size=_TOKEN_BYTES, salt=self._salt).hexdigest()

    def add(self, by_key: Mapping[int, tuple[str | None, str | None, Mapping[str, Any]]]) -> None:
        """Index nodes, each given as its type, its project and its data."""
        held = {
            key: set(map(self.token, [*terms(text_of(data)), *labels(kind, project)]))
            for key, (kind, project, data) in by_key.items()
        }
        rows = [{"key": key, "tokens": " ".join(sorted(own))} for key, own in held.items()]
        add = f"INSERT INTO tercel_memory_text (rowid, tokens) VALUES (:key, {self._value})"
        self._connection.execute(sa.text(add), rows)
        gained = Counter(token for own in held.values() for token in own)
        rows = [{"token": token, "nodes": count} for token, count in gained.items()]
        self._connection.execute(upsert(self._connection.dialect.name, tokens, add=["nodes"]), rows)

    def remove(self, keys: Collection[int]) -> None:
        held = self._connection.scalars(sa.select(_text.c.tokens).where(_text.c.rowid.in_(keys)))
        lost = Counter(token for text in held for token in _split(text))
        if not lost:
            return
        rows = [{"gone": token, "count": count} for token, count in lost.items()]
        is_it = tokens.c.token == sa.bindparam("gone")
        count = sa.bindparam("count", type_=sa.Integer)
        self._connection.execute(tokens.delete().where(is_it, tokens.c.nodes <= count), rows)
        fewer = tokens.update().where(is_it).values(nodes=tokens.c.nodes - count)
        self._connection.execute(fewer, rows)
        self._connection.execute(_text.delete().where(_text.c.rowid.in_(keys)))

    def counts(self, wanted: Sequence[str]) -> dict[str, int]:
        """How many nodes have each of these tokens, for those that some node has."""
        found = self._connection.execute(_COUNTS, {"tokens": wanted})
        return {row.token: row.nodes for row in found}

    def search(
        self, groups: Iterable[Sequence[str]], limit: int | None = None
    ) -> dict[int, list[str]]:
        """The nodes that have a token from each group, with all of their tokens.

        With a `limit`, the latest ones. Nothing is ranked here: ranking reads every match.
        """
        query = self._both.join(f"({self._either.join(group)})" for group in groups)
        select = f"SELECT rowid, tokens FROM tercel_memory_text WHERE {self._match}"
        latest = "" if limit is None else f" ORDER BY rowid DESC LIMIT {limit:d}"
        found = self._connection.execute(sa.text(select + latest), {"query": query})
        return {key: _split(text) for key, text in found.all()}


def _split(text: str) -> list[str]:
    return text.replace("'", "").split()  # PostgreSQL quotes each one.


_STATE = scopes.c.key, scopes.c.revision, scopes.c.size
_IS_NAMED = scopes.c.name == sa.bindparam("scope")
_FIND = sa.select(*_STATE).where(_IS_NAMED)
_LOCK = scopes.update().where(_IS_NAMED).values(revision=scopes.c.revision + 1).returning(*_STATE)
_SNAPSHOT = {
    "sqlite": "BEGIN",
    "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
}


class Scope:
    """One scope's rows. A scope that nothing was written to has the key 0, which no row has.

    Attributes:
        size: how many live nodes it had when the transaction began.
    """

    def __init__(self, connection: sa.Connection, name: str, *state: int) -> None:
        self.name = name
        self.key, self.revision, self.size = state or (0, 0, 0)
        self.nodes = Nodes(connection, self.key, self.revision)
        self.edges = Edges(connection, self.key)
        self.text = TextIndex(connection, self.key)

    def forget(self, keys: Collection[int], *, erase: bool) -> None:
        for batch in batches(keys):
            self.text.remove(batch)
            self.edges.detach(batch)
            self.nodes.archive(batch)
            if erase:
                self.nodes.blank(batch)


class MemoryStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def read(self, name: str) -> Iterator[Scope]:
        """The scope as it is at one moment, whatever is written meanwhile."""
        with self._database.read() as connection:
            connection.exec_driver_sql(_SNAPSHOT[self._database.dialect])
            state = connection.execute(_FIND, {"scope": name}).first()
            yield Scope(connection, name, *state or ())

    @contextmanager
    def write(self, name: str, *, durable: bool = True) -> Iterator[Scope]:
        """The scope, which nobody else can write to until the block ends."""
        with self._database.write(durable=durable) as connection:
            state = connection.execute(_LOCK, {"scope": name}).first()
            if state is None:
                put = upsert(
                    self._database.dialect, scopes, add=["revision"], index_elements=["name"]
                )
                either = put.values(name=name, revision=1, size=0)
                state = connection.execute(either.returning(*_STATE)).one()
            yield Scope(connection, name, *state)

    def sizes(self) -> dict[str, int]:
        query = sa.select(scopes.c.name, scopes.c.size).where(scopes.c.size > 0)
        return dict(sorted(self._database.rows(query)))

    def scrub(self) -> None:
        """Leave nothing of deleted rows in a SQLite file or its log."""
        if not self._database.is_file:
            return
        # Until its segments are merged, FTS5 only notes beside a token that it is deleted.
        merge = "INSERT INTO tercel_memory_text (tercel_memory_text) VALUES ('optimize')"
        self._database.change(sa.text(merge))
        self._database.rebuild()
        if not self._database.empty_log():
            raise StorageError(
                f"the text is forgotten, but may remain in the files of {self._database.name}, "
                "which another connection is using.",
                hint="erase it again when that one is done.",
            )
