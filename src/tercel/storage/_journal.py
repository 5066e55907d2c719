"""How far resumed and durable runs have come, so that none of them does a thing twice.

An entry has a revision, and a write must raise it. So of two processes that go on from the same
point, only one can record that it starts a call. There is no lock, which a dead one would keep.
"""

from __future__ import annotations

import json
import time
from contextlib import suppress
from typing import Any, Self

import sqlalchemy as sa

from tercel.errors import StorageError, TercelConfigError
from tercel.storage._database import Connections, DatabaseLike, data_dir, upsert

_KEPT_DAYS = 30

_entries = sa.Table(
    "tercel_journal",
    sa.MetaData(),
    sa.Column("run", sa.Text, primary_key=True),
    sa.Column("place", sa.Text, primary_key=True),
    sa.Column("revision", sa.Integer, nullable=False),
    sa.Column("data", sa.Text),  # JSON. Once it has expired, only the revision is left.
    sa.Column("expires_at", sa.Double, index=True),
)


class Journal:
    """Every write is on the disk when it returns. Failures are `StorageError`.

    Args:
        database: a SQLite file or a PostgreSQL URL. `None` is `journal.db` in the data folder.
        schema: where its table is in PostgreSQL.
        expires: whether entries lose their data after 30 days, since no one will `delete` them.
    """

    def __init__(
        self, database: DatabaseLike = None, *, schema: str | None = None, expires: bool = True
    ) -> None:
        self._database = Connections(data_dir() / "journal.db" if database is None else database)
        self._schema = schema if self._database.dialect == "postgresql" else None
        self._database.engine.update_execution_options(schema_translate_map={None: self._schema})
        self._expires = expires
        with suppress(StorageError):  # PostgreSQL refuses the second of two that make it at once.
            self._prepare()
            return
        self._prepare()

    def read(self, run: str, place: str, known: int) -> tuple[int, Any] | None:
        """The entry's revision and data, if it is later than the revision that is `known`."""
        query = sa.select(_entries.c.revision, _entries.c.data).filter_by(run=run, place=place)
        for revision, data in self._database.rows(query.where(_entries.c.revision > known)):
            if data is None:
                when = f"more than {_KEPT_DAYS} days ago"
                raise TercelConfigError(f"this was resumed {when}, and its results are not kept.")
            return revision, json.loads(data)
        return None

    def write(self, run: str, place: str, revision: int, data: Any) -> None:
        """Raises `E_RESUMED` if another has written this revision, or a later one."""
        if not self._put(run, place, revision, json.dumps(data)):
            raise StorageError(
                "the run has been resumed by another caller, which goes on with it.",
                code="E_RESUMED",
                hint="resume it again to get what came of it.",
            )

    def claim(self, key: str) -> bool:
        """Whether this is the first claim of `key`, in any process."""
        return self._put(key, "claim", 1, None)

    def delete(self, run: str) -> None:
        self._database.change(_entries.delete().filter_by(run=run))

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _put(self, run: str, place: str, revision: int, data: str | None) -> bool:
        expires_at = time.time() + _KEPT_DAYS * 86400 if self._expires and data else None
        values = {"revision": revision, "data": data, "expires_at": expires_at}
        is_earlier = _entries.c.revision < revision
        put = upsert(self._database.dialect, _entries, replace=list(values), where=is_earlier)
        return self._database.change(put.values(run=run, place=place, **values)) > 0

    def _prepare(self) -> None:
        expired = _entries.update().where(_entries.c.expires_at < time.time())
        with self._database.write(durable=False) as connection:
            if self._schema and not sa.inspect(connection).has_schema(self._schema):
                connection.execute(sa.schema.CreateSchema(self._schema))
            _entries.create(connection, checkfirst=True)
            connection.execute(expired.values(data=None, expires_at=None))
