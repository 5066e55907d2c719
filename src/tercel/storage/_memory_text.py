"""The full-text index: FTS5 on SQLite, a `tsvector` on PostgreSQL.

Neither database is given a word. Each term is hashed together with its scope, and the index holds
those tokens. So no text can be read as an operator, both databases match alike whatever their
locale, and one scope's nodes neither slow another's search nor sway its ranking.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tercel.storage._database import Database
from tercel.storage._memory_tables import tokens

_TOKEN_BYTES = 6

_text = sa.table("tercel_memory_text", sa.column("rowid"), sa.column("tokens"))
_COUNTS = sa.select(tokens).where(tokens.c.token.in_(sa.bindparam("tokens")))


class _Dialect(NamedTuple):
    insert: str
    select: str
    both: str
    either: str


_DIALECTS = {
    "sqlite": _Dialect(
        "INSERT INTO tercel_memory_text (rowid, tokens) VALUES (:key, :tokens)",
        "SELECT rowid, tokens FROM tercel_memory_text WHERE tercel_memory_text MATCH :query",
        " AND ",
        " OR ",
    ),
    "postgresql": _Dialect(
        "INSERT INTO tercel_memory_text (rowid, tokens) VALUES (:key, CAST(:tokens AS tsvector))",
        "SELECT rowid, tokens FROM tercel_memory_text WHERE tokens @@ CAST(:query AS tsquery)",
        " & ",
        " | ",
    ),
}


class TextIndex:
    """One scope's part of the index, within one transaction."""

    def __init__(self, database: Database, connection: sa.Connection, scope: int) -> None:
        self._database = database
        self._connection = connection
        self._dialect = _DIALECTS[database.dialect]
        self._salt = scope.to_bytes(8)

    def token(self, term: str) -> str:
        data = term.encode(errors="surrogatepass")
        return hashlib.blake2b(data, digest_size=_TOKEN_BYTES, salt=self._salt).hexdigest()

    def add(self, terms_by_node: Mapping[int, Iterable[str]]) -> None:
        held = {key: set(map(self.token, terms)) for key, terms in terms_by_node.items()}
        rows = [{"key": key, "tokens": " ".join(sorted(own))} for key, own in held.items()]
        self._connection.execute(sa.text(self._dialect.insert), rows)
        gained = Counter(token for own in held.values() for token in own)
        insert = self._database.insert(tokens)
        total = {"nodes": tokens.c.nodes + insert.excluded.nodes}
        self._connection.execute(
            insert.on_conflict_do_update(index_elements=["token"], set_=total),
            [{"token": token, "nodes": count} for token, count in gained.items()],
        )

    def remove(self, keys: Collection[int]) -> None:
        held = self._connection.scalars(sa.select(_text.c.tokens).where(_text.c.rowid.in_(keys)))
        lost = Counter(token for text in held for token in _split(text))
        if not lost:
            return
        rows = [{"gone": token, "count": count} for token, count in lost.items()]
        is_it, count = (
            tokens.c.token == sa.bindparam("gone"),
            sa.bindparam("count", type_=sa.Integer),
        )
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
        either = (self._dialect.either.join(group) for group in groups)
        query = self._dialect.both.join(f"({one})" for one in either)
        latest = "" if limit is None else f" ORDER BY rowid DESC LIMIT {limit:d}"
        found = self._connection.execute(sa.text(self._dialect.select + latest), {"query": query})
        return {key: _split(text) for key, text in found.all()}


def _split(text: str) -> list[str]:
    return text.replace("'", "").split()  # PostgreSQL quotes each one.
