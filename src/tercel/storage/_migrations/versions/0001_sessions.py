"""Sessions, their messages and pauses, idempotency keys, and usage by day."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tercel_sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("about", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("updated_at", sa.Double),
        sa.Column("turns", sa.Integer, nullable=False),
        sa.Column("message_count", sa.Integer, nullable=False),
        sa.Column("tool_calls", sa.Integer, nullable=False),
        sa.Column("holder", sa.Text),
        sa.Column("held_until", sa.Double),
        sa.Column("must_stop", sa.Boolean, nullable=False),
    )
    op.create_index(
        "tercel_sessions_by_use",
        "tercel_sessions",
        ["updated_at", "id", "message_count", "tool_calls"],
    )
    op.create_table(
        "tercel_messages",
        sa.Column("session_id", sa.Text, _of_session(), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("data", sa.Text, nullable=False),
    )
    op.create_table(
        "tercel_pauses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("session_id", sa.Text, _of_session(), nullable=False, unique=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("calls", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
    )
    op.create_table(
        "tercel_keys",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False, index=True),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
        sa.Column("reply", sa.Text),
    )
    op.create_table(
        "tercel_usage",
        sa.Column("day", sa.Text, primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("tokens_in", sa.BigInteger, nullable=False),
        sa.Column("tokens_out", sa.BigInteger, nullable=False),
        sa.Column("tool_calls", sa.BigInteger, nullable=False),
    )


def _of_session() -> sa.ForeignKey:
    return sa.ForeignKey("tercel_sessions.id", ondelete="CASCADE")
