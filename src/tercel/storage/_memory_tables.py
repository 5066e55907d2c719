"""The memory graph's tables as they are now. Each change here needs a migration."""

from __future__ import annotations

import sqlalchemy as sa

from tercel.storage._tables import Json

metadata = sa.MetaData()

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

# How many live nodes have each token. The full-text table itself is in `_memory_text.py`.
tokens = sa.Table(
    "tercel_memory_tokens",
    metadata,
    sa.Column("token", sa.Text, primary_key=True),
    sa.Column("nodes", sa.Integer, nullable=False),
)
