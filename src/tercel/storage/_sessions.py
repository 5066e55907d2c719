"""Sessions from outside a turn: making, reading, counting and deleting them."""

from __future__ import annotations

import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from tercel.storage._database import Database, upsert
from tercel.storage._tables import keys, messages, pauses, sessions, usage
from tercel.wire.hawk import is_valid_id

Data = dict[str, Any]
PauseKind = Literal["approval", "client"]

AMOUNTS = ("requests", "tokens_in", "tokens_out", "tool_calls")
"""What `Spent` counts."""


class Session(NamedTuple):
    """`about` is the caller's own: a name, a model and the like."""

    id: str
    about: Data
    created_at: float
    updated_at: float | None
    turns: int
    message_count: int
    tool_calls: int


class Pause(NamedTuple):
    """A turn that waits, for a person's approval of `calls` or for a client's results of them."""

    id: str
    session_id: str
    kind: PauseKind
    created_at: float
    calls: list[Data]
    state: Data


class Approval(NamedTuple):
    """A pause for a person, without the `state`, which holds its whole conversation."""

    id: str
    session_id: str
    created_at: float
    calls: list[Data]


class Spent(NamedTuple):
    """What one model was asked on one day, in UTC."""

    day: str
    model: str
    requests: int
    tokens_in: int
    tokens_out: int
    tool_calls: int


class Stats(NamedTuple):
    """The counts are of the sessions that remain; `spent` includes deleted ones."""

    sessions: int
    messages: int
    tool_calls: int
    spent: list[Spent]


_SESSIONS = sa.select(*(sessions.c[name] for name in Session._fields))
_IS_LISTED = sessions.c.updated_at > 0

# Those that each turn needs are built once: building one costs more than running it.
SESSION = _SESSIONS.where(sessions.c.id == sa.bindparam("session"))
_MESSAGES = (
    sa.select(messages.c.data, messages.c.outcome)
    .where(messages.c.session_id == sa.bindparam("session"))
    .where(messages.c.position >= sa.bindparam("start"), messages.c.position < sa.bindparam("end"))
    .order_by(messages.c.position)
)


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, session_id: str, about: Data) -> Session:
        now = time.time()
        session = Session(session_id, about, now, now, 0, 0, 0)
        with self._database.write() as connection:
            connection.execute(sessions.insert(), session._asdict())
        return session

    def get(self, session_id: str) -> Session | None:
        if not is_valid_id(session_id):
            return None
        with self._database.read() as connection:
            row = connection.execute(SESSION, {"session": session_id}).first()
        return None if row is None else Session(*row)

    def page(self, offset: int, limit: int) -> tuple[list[Session], int]:
        """Some sessions, the last used first, and how many there are in all."""
        order = sessions.c.updated_at.desc(), sessions.c.id.desc()
        query = _SESSIONS.where(_IS_LISTED).order_by(*order).offset(offset).limit(limit)
        with self._database.read() as connection:
            rows = connection.execute(query).all()
            total = connection.execute(sa.select(sa.func.count()).where(_IS_LISTED)).scalar_one()
        return [Session(*row) for row in rows], total

    def messages(self, session: Session, offset: int = 0, limit: int | None = None) -> list[Data]:
        """The messages that `session` had when it was read, which are whole turns."""
        end = session.message_count if limit is None else min(offset + limit, session.message_count)
        if offset >= end:
            return []
        span = {"session": session.id, "start": offset, "end": end}
        with self._database.read() as connection:
            rows = connection.execute(_MESSAGES, span).all()
        return [data | {"outcome": outcome} if outcome else data for data, outcome in rows]

    def spend(
        self, model: str, tokens_in: int, tokens_out: int, tool_calls: int, requests: int = 1
    ) -> None:
        """Count a request that belongs to no session."""
        with self._database.write(durable=False) as connection:
            add_usage(connection, model, requests, tokens_in, tokens_out, tool_calls)

    def delete(self, session_id: str) -> bool:
        """Remove a session and all of its text, and say whether there was one."""
        if not is_valid_id(session_id):
            return False
        with self._database.write() as connection:
            found = connection.execute(sessions.delete().where(sessions.c.id == session_id))
            replies = keys.update().where(keys.c.session_id == session_id)
            connection.execute(replies.values(reply=None))
        if found.rowcount:
            self._database.scrub_soon()
        return found.rowcount > 0

    def find_pause(self, kind: PauseKind, ids: Iterable[str]) -> Pause | None:
        """The pause that has any of `ids`."""
        wanted = pauses.c.kind == kind, pauses.c.id.in_(list(filter(is_valid_id, ids)))
        with self._database.read() as connection:
            row = connection.execute(sa.select(pauses).where(*wanted)).first()
        return None if row is None else Pause(*row)

    def approvals(self, session_id: str | None = None) -> list[Approval]:
        """What waits for a person, the oldest first."""
        columns = sa.select(*(pauses.c[name] for name in Approval._fields))
        query = columns.where(pauses.c.kind == "approval").order_by(pauses.c.created_at)
        if session_id is not None:
            if not is_valid_id(session_id):
                return []
            query = query.where(pauses.c.session_id == session_id)
        with self._database.read() as connection:
            return [Approval(*row) for row in connection.execute(query)]

    def stats(self, days: int) -> Stats:
        """For today, in UTC, and the `days - 1` before it."""
        today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        start = today - timedelta(days=days - 1)
        sums = sa.func.sum(sessions.c.message_count), sa.func.sum(sessions.c.tool_calls)
        totals = sa.select(sa.func.count(), *sums).where(sessions.c.updated_at >= start.timestamp())
        spent = sa.select(usage).where(usage.c.day >= start.date().isoformat())
        with self._database.read() as connection:
            count, said, called = connection.execute(totals).one()
            rows = connection.execute(spent.order_by(usage.c.day, usage.c.model)).all()
        return Stats(count, said or 0, called or 0, [Spent(*row) for row in rows])


def add_usage(connection: sa.Connection, model: str, *amounts: int) -> None:
    """Add to what `model` has spent today, in the order of `AMOUNTS`."""
    row = dict(zip(AMOUNTS, map(int, amounts), strict=True))
    today = datetime.now(UTC).date().isoformat()
    connection.execute(_add_usage(connection.dialect.name), {"day": today, "model": model, **row})


@cache
def _add_usage(dialect: str) -> Any:
    add = upsert(dialect, usage)
    totals = {name: usage.c[name] + add.excluded[name] for name in AMOUNTS}
    return add.on_conflict_do_update(index_elements=["day", "model"], set_=totals)
