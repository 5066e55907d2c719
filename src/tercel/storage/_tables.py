"""The tables as they are now. Each change here needs a migration."""

from __future__ import annotations

import json
from typing import Any

import sqlalchemy as sa

from tercel.errors import StorageError
from tercel.storage._errors import DAMAGED


class Json(sa.TypeDecorator[Any]):
    """Any JSON value, as ASCII text. Users' text goes in such columns and no others.

    PostgreSQL refuses NUL in `text` and in `jsonb`, and both databases refuse a lone surrogate.
    """

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        try:
            return None if value is None else json.loads(value)
        except (TypeError, ValueError):  # SQLite has no checksums, so damage may get this far.
            raise StorageError("a value in the database is damaged.", hint=DAMAGED) from None


def _of_session() -> sa.ForeignKey:
    return sa.ForeignKey("tercel_sessions.id", ondelete="CASCADE")


metadata = sa.MetaData()

# Times are seconds since 1970. A session whose first turn is yet to be stored has no `updated_at`,
# and is neither listed nor counted. The last three columns are its hold: see `_turns.py`.
sessions = sa.Table(
    "tercel_sessions",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("about", Json, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("updated_at", sa.Double),
    sa.Column("turns", sa.Integer, nullable=False, default=0),
    sa.Column("message_count", sa.Integer, nullable=False, default=0),
    sa.Column("tool_calls", sa.Integer, nullable=False, default=0),
    sa.Column("holder", sa.Text),
    sa.Column("held_until", sa.Double),
    sa.Column("must_stop", sa.Boolean, nullable=False, default=False),
    # It holds the counts too, so that statistics never read the table.
    sa.Index("tercel_sessions_by_use", "updated_at", "id", "message_count", "tool_calls"),
)

messages = sa.Table(
    "tercel_messages",
    metadata,
    sa.Column("session_id", sa.Text, _of_session(), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("data", Json, nullable=False),
)

pauses = sa.Table(
    "tercel_pauses",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("session_id", sa.Text, _of_session(), nullable=False, unique=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("calls", Json, nullable=False),
    sa.Column("state", Json, nullable=False),
)

# A key outlives its session, or deleting that would let a repeat run its tools again.
keys = sa.Table(
    "tercel_keys",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("session_id", sa.Text, nullable=False, index=True),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("reply", Json),
)

usage = sa.Table(
    "tercel_usage",
    metadata,
    sa.Column("day", sa.Text, primary_key=True),
    sa.Column("model", Json, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("tokens_in", sa.BigInteger, nullable=False),
    sa.Column("tokens_out", sa.BigInteger, nullable=False),
    sa.Column("tool_calls", sa.BigInteger, nullable=False),
)
