"""The tables as they are now. Each change here needs a migration."""

from __future__ import annotations

import json
from typing import Any

import sqlalchemy as sa

from tercel.errors import StorageError

DAMAGED = "stop tercel, then restore a backup, or move the database aside to start with a new one."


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
# and is neither listed nor counted. `holder`, `held_until` and `must_stop` are its hold: see
# `_turns.py`. `scope` is that of the memory that its turns worked in.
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
    sa.Column("scope", Json, index=True),
    # It holds the counts too, so that statistics never read the table.
    sa.Index("tercel_sessions_by_use", "updated_at", "id", "message_count", "tool_calls"),
)

# The `outcome` of a turn has its calls' whole results, so it is apart from what the model reads.
messages = sa.Table(
    "tercel_messages",
    metadata,
    sa.Column("session_id", sa.Text, _of_session(), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("data", Json, nullable=False),
    sa.Column("outcome", Json),
)

# The turns that told a fact which is now forgotten: each by its first message, with the node's id.
traces = sa.Table(
    "tercel_traces",
    metadata,
    sa.Column("session_id", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("fact", sa.Text, primary_key=True, index=True),
    sa.ForeignKeyConstraint(
        ["session_id", "position"], [messages.c.session_id, messages.c.position], ondelete="CASCADE"
    ),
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

# A key `is_spent` once its request has a reply, or may have had an effect. It then outlives its
# session, or deleting that would let a repeat run its tools again.
keys = sa.Table(
    "tercel_keys",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("session_id", sa.Text, nullable=False, index=True),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("reply", Json),
    sa.Column("is_spent", sa.Boolean, nullable=False, server_default=sa.true()),
)

responses = sa.Table(
    "tercel_responses",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("previous_id", sa.Text),
    sa.Column("root_id", sa.Text, nullable=False, index=True),
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("input", Json, nullable=False),
    sa.Column("response", Json, nullable=False),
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


# Each write to a scope starts by raising its `revision`. That locks the row, so the writes to one
# scope take turns, and commit in the order of their revisions. `size` counts its live nodes.
scopes = sa.Table(
    "tercel_memory_scopes",
    metadata,
    sa.Column("key", sa.Integer, primary_key=True),
    sa.Column("name", Json, nullable=False, unique=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("size", sa.Integer, nullable=False),
)

# A row is never deleted: its id is what keeps an import from bringing the node back. Erasing it
# empties `type`, `project` and `data`. `revision` is the scope's when it or its vectors changed.
nodes = sa.Table(
    "tercel_memory_nodes",
    metadata,
    sa.Column("key", sa.Integer, primary_key=True),
    sa.Column("scope", sa.Integer, sa.ForeignKey(scopes.c.key), nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("is_live", sa.Boolean, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("digest", sa.Text, index=True),
    sa.Column("type", sa.Text),
    sa.Column("project", Json),
    sa.Column("data", Json),
    sa.UniqueConstraint("scope", "id", name="tercel_memory_nodes_by_id"),
    sa.Index("tercel_memory_nodes_by_change", "scope", "revision"),
    sa.Index("tercel_memory_nodes_by_age", "scope", "is_live", "created_at", "key"),
)

edges = sa.Table(
    "tercel_memory_edges",
    metadata,
    sa.Column("scope", sa.Integer, sa.ForeignKey(scopes.c.key), primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("source", sa.Integer, sa.ForeignKey(nodes.c.key), nullable=False),
    sa.Column("target", sa.Integer, sa.ForeignKey(nodes.c.key), nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.UniqueConstraint("source", "type", "target", name="tercel_memory_edges_by_source"),
    sa.Index("tercel_memory_edges_by_target", "target", "type"),
)

# A node has one for each encoder, so processes that use different ones do not undo each other.
vectors = sa.Table(
    "tercel_memory_vectors",
    metadata,
    sa.Column("node", sa.Integer, sa.ForeignKey(nodes.c.key), primary_key=True),
    sa.Column("encoder", Json, primary_key=True),
    sa.Column("vector", sa.LargeBinary, nullable=False),
)

# How many live nodes have each token.
tokens = sa.Table(
    "tercel_memory_tokens",
    metadata,
    sa.Column("token", sa.Text, primary_key=True),
    sa.Column("nodes", sa.Integer, nullable=False),
)

FULL_TEXT = {
    "sqlite": [
        "CREATE VIRTUAL TABLE tercel_memory_text"
        " USING fts5(tokens, tokenize = ascii, detail = none, columnsize = 0)"
    ],
    "postgresql": [
        "CREATE TABLE tercel_memory_text (rowid integer PRIMARY KEY, tokens tsvector NOT NULL)",
        # Every search reads all of the pending list, which by default grows to 4 MB.
        "CREATE INDEX tercel_memory_text_by_token ON tercel_memory_text"
        " USING gin (tokens) WITH (gin_pending_list_limit = 128)",
    ],
}
