"""The memory graph: scopes, nodes, edges, vectors and the full-text index."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_FULL_TEXT = {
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


def upgrade() -> None:
    op.create_table(
        "tercel_memory_scopes",
        sa.Column("key", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
    )
    op.create_table(
        "tercel_memory_nodes",
        sa.Column("key", sa.Integer, primary_key=True),
        sa.Column("scope", sa.Integer, _of("scopes"), nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("is_live", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("digest", sa.Text, index=True),
        sa.Column("type", sa.Text),
        sa.Column("project", sa.Text),
        sa.Column("data", sa.Text),
        sa.UniqueConstraint("scope", "id", name="tercel_memory_nodes_by_id"),
        sa.Index("tercel_memory_nodes_by_change", "scope", "revision"),
        sa.Index("tercel_memory_nodes_by_age", "scope", "is_live", "created_at", "key"),
    )
    op.create_table(
        "tercel_memory_edges",
        sa.Column("scope", sa.Integer, _of("scopes"), primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("source", sa.Integer, _of("nodes"), nullable=False),
        sa.Column("target", sa.Integer, _of("nodes"), nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.UniqueConstraint("source", "type", "target", name="tercel_memory_edges_by_source"),
        sa.Index("tercel_memory_edges_by_target", "target", "type"),
    )
    op.create_table(
        "tercel_memory_vectors",
        sa.Column("node", sa.Integer, _of("nodes"), primary_key=True),
        sa.Column("encoder", sa.Text, primary_key=True),
        sa.Column("vector", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "tercel_memory_tokens",
        sa.Column("token", sa.Text, primary_key=True),
        sa.Column("nodes", sa.Integer, nullable=False),
    )
    for statement in _FULL_TEXT[op.get_bind().dialect.name]:
        op.execute(statement)


def _of(table: str) -> sa.ForeignKey:
    return sa.ForeignKey(f"tercel_memory_{table}.key")
