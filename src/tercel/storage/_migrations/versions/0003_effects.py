"""Outcomes apart from messages, traces of forgotten facts, stored responses, and Snowball stems."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

from tercel.storage._memory import TextIndex

revision = "0003"
down_revision = "0002"

_BATCH = 2000
_MAX_NOTE_CHARS = 4000


def upgrade() -> None:
    op.add_column("tercel_sessions", sa.Column("scope", sa.Text))
    op.create_index("ix_tercel_sessions_scope", "tercel_sessions", ["scope"])
    op.add_column("tercel_messages", sa.Column("outcome", sa.Text))
    op.add_column(
        "tercel_keys", sa.Column("is_spent", sa.Boolean, nullable=False, server_default=sa.true())
    )
    op.create_table(
        "tercel_traces",
        sa.Column("session_id", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("fact", sa.Text, primary_key=True, index=True),
        sa.ForeignKeyConstraint(
            ["session_id", "position"],
            ["tercel_messages.session_id", "tercel_messages.position"],
            ondelete="CASCADE",
        ),
    )
    op.create_table(
        "tercel_responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("previous_id", sa.Text),
        sa.Column("root_id", sa.Text, nullable=False, index=True),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
        sa.Column("input", sa.Text, nullable=False),
        sa.Column("response", sa.Text, nullable=False),
    )
    _convert_sessions(op.get_bind())
    _index_memory(op.get_bind())


def _convert_sessions(connection: sa.Connection) -> None:
    set_scope = sa.text("UPDATE tercel_sessions SET scope = :scope WHERE id = :id")
    read = sa.text("SELECT position, data FROM tercel_messages WHERE session_id = :id")
    split = sa.text(
        "UPDATE tercel_messages SET data = :data, outcome = :outcome"
        " WHERE session_id = :id AND position = :position"
    )
    for name, about in connection.execute(sa.text("SELECT id, about FROM tercel_sessions")).all():
        scope = _load(about).get("metadata", {}).get("memory_scope", "project")
        connection.execute(set_scope, {"id": name, "scope": _dump(scope)})
        for position, text in connection.execute(read, {"id": name}).all():
            if outcome := (data := _load(text)).pop("outcome", None):
                if data.get("note") and len(data["content"]) > _MAX_NOTE_CHARS:
                    outcome["content"] = data["content"]
                    data["content"] = data["content"][:_MAX_NOTE_CHARS]
                parts = {"data": _dump(data), "outcome": _dump(outcome)}
                connection.execute(split, {"id": name, "position": position, **parts})


def _index_memory(connection: sa.Connection) -> None:
    op.execute("DELETE FROM tercel_memory_text")
    op.execute("DELETE FROM tercel_memory_tokens")
    read = sa.text(
        "SELECT key, type, project, data FROM tercel_memory_nodes"
        " WHERE scope = :scope AND is_live ORDER BY key"
    )
    for scope in connection.scalars(sa.text("SELECT key FROM tercel_memory_scopes")).all():
        for rows in connection.execute(read, {"scope": scope}).partitions(_BATCH):
            nodes = {
                key: (kind, _load(project) or None, {"content": ""} | _load(data))
                for key, kind, project, data in rows
            }
            TextIndex(connection, scope).add(nodes)


def _load(text: str | None) -> Any:
    try:
        return json.loads(text or "{}")
    except ValueError:  # A damaged value must not keep the rest from opening.
        return {}


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
