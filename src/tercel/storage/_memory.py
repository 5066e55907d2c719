"""The way to the memory graph's rows: always through one scope, within one transaction."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from tercel.errors import StorageError
from tercel.storage._database import Database
from tercel.storage._memory_edges import Edges
from tercel.storage._memory_nodes import Nodes, batches
from tercel.storage._memory_tables import scopes
from tercel.storage._memory_text import TextIndex

_STATE = scopes.c.key, scopes.c.revision, scopes.c.size
_IS_NAMED = scopes.c.name == sa.bindparam("scope")
_NEXT = {"revision": scopes.c.revision + 1}
_FIND = sa.select(*_STATE).where(_IS_NAMED)
_LOCK = scopes.update().where(_IS_NAMED).values(_NEXT).returning(*_STATE)
_SNAPSHOT = {
    "sqlite": "BEGIN",
    "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
}


class Scope:
    """One scope's rows. A scope that nothing was written to has the key 0, which no row has.

    Attributes:
        size: how many live nodes it had when the transaction began.
    """

    def __init__(
        self, database: Database, connection: sa.Connection, name: str, *state: int
    ) -> None:
        self.name = name
        self.key, self.revision, self.size = state or (0, 0, 0)
        self.nodes = Nodes(database, connection, self.key, self.revision)
        self.edges = Edges(connection, self.key)
        self.text = TextIndex(database, connection, self.key)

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
            yield Scope(self._database, connection, name, *state or ())

    @contextmanager
    def write(self, name: str) -> Iterator[Scope]:
        """The scope, which nobody else can write to until the block ends."""
        with self._database.write() as connection:
            state = connection.execute(_LOCK, {"scope": name}).first()
            if state is None:
                first = self._database.insert(scopes).values(name=name, revision=1, size=0)
                either = first.on_conflict_do_update(index_elements=["name"], set_=_NEXT)
                state = connection.execute(either.returning(*_STATE)).one()
            yield Scope(self._database, connection, name, *state)

    def sizes(self) -> dict[str, int]:
        query = sa.select(scopes.c.name, scopes.c.size).where(scopes.c.size > 0)
        with self._database.read() as connection:
            return dict(sorted((name, size) for name, size in connection.execute(query)))

    def scrub(self) -> None:
        """Leave nothing of deleted rows in a SQLite file or its log."""
        if self._database.dialect != "sqlite":
            return
        with self._database.write() as connection:
            # Until its segments are merged, FTS5 only notes beside a token that it is deleted.
            connection.exec_driver_sql(
                "INSERT INTO tercel_memory_text (tercel_memory_text) VALUES ('optimize')"
            )
        self._database.rebuild()
        if not self._database.empty_log():
            raise StorageError(
                f"the text is forgotten, but may remain in the files of {self._database.name}, "
                "which another connection is using.",
                hint="erase it again when that one is done.",
            )
