"""Sessions from outside a turn: making, reading, searching, counting and erasing them."""

from __future__ import annotations

import json
import re
import time
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import accumulate, groupby, takewhile
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from tercel.storage._database import Database, upsert
from tercel.storage._marks import drop_marks
from tercel.storage._tables import keys, messages, pauses, sessions, traces, usage
from tercel.wire.hawk import is_valid_id

Data = dict[str, Any]
PauseKind = Literal["approval", "client", "retry"]

AMOUNTS = ("requests", "tokens_in", "tokens_out", "tool_calls")
"""What is counted for each model and day, in UTC."""

ERASED = "[erased]"
"""What stands in the place of each text of a turn that was erased."""

_ASCII_RUN = re.compile(r"[ -~]+(?![\u0300-\u036f])")  # Less a letter that an accent follows.
_BLANKS: Data = {"arguments": {}, "hint": None}
_BLANKS |= dict.fromkeys(("content", "result", "message", "reason"), ERASED)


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
    """A turn that waits for approval of `calls`, for a client's results of them, or for a retry."""

    id: str
    session_id: str
    kind: PauseKind
    created_at: float
    calls: list[Data]
    state: Data


class Trace(NamedTuple):
    """A turn that told a fact: its session, and the position and text of its first message."""

    session_id: str
    name: str
    position: int
    prompt: str


class Stats(NamedTuple):
    """The counts are of the sessions that remain; `spent` includes deleted ones."""

    sessions: int
    messages: int
    tool_calls: int
    spent: Sequence[Any]


_SESSIONS = sa.select(*(sessions.c[name] for name in Session._fields))
_IS_LISTED = sessions.c.updated_at > 0

# Those that each turn needs are built once: building one costs more than running it.
SESSION = _SESSIONS.where(sessions.c.id == sa.bindparam("session"))
_SPAN = (
    messages.c.session_id == sa.bindparam("session"),
    messages.c.position >= sa.bindparam("start"),
    messages.c.position < sa.bindparam("end"),
)
_add_usage = cache(lambda dialect: upsert(dialect, usage, add=AMOUNTS))
_MESSAGES = sa.select(messages.c.data).where(*_SPAN).order_by(messages.c.position)
_SIZE = sa.func.length(messages.c.data) + sa.func.coalesce(sa.func.length(messages.c.outcome), 0)
_WITHHELD = sa.select(traces.c.position).where(
    traces.c.session_id == sa.bindparam("session"), traces.c.position >= sa.bindparam("start")
)


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_held = sessions.c.held_until > database.now

    def create(self, session_id: str, about: Data) -> Session:
        now = time.time()
        session = Session(session_id, about, now, now, 0, 0, 0)
        self._database.change(sessions.insert().values(session._asdict()))
        return session

    def get(self, session_id: str) -> Session | None:
        rows = is_valid_id(session_id) and self._database.rows(SESSION, {"session": session_id})
        return Session(*rows[0]) if rows else None

    def is_running(self, session_id: str) -> bool:
        query = sa.select(sessions.c.id).where(sessions.c.id == session_id, self._is_held)
        return bool(self._database.rows(query))

    def update(self, session_id: str, changes: Data) -> None:
        """Change some of a session's `about`, even during a turn."""
        row = sessions.update().where(sessions.c.id == session_id)
        with self._database.write() as connection:
            locked = row.values(turns=sessions.c.turns).returning(sessions.c.about)
            if (about := connection.scalar(locked)) is not None:
                connection.execute(row.values(about=about | changes))

    def page(self, offset: int, limit: int, text: str = "") -> tuple[list[Session], int]:
        """Some sessions, the last used first, and how many there are in all.

        Args:
            text: only those that have it, in any case, in their name or in a message.
        """
        order = sessions.c.updated_at.desc(), sessions.c.id.desc()
        query = _SESSIONS.where(_IS_LISTED).order_by(*order)
        with self._database.read() as connection:
            if text:
                found = _search(connection, query, text)
                return found[offset:][:limit], len(found)
            rows = connection.execute(query.offset(offset).limit(limit)).all()
            total = connection.execute(sa.select(sa.func.count()).where(_IS_LISTED)).scalar_one()
        return [Session(*row) for row in rows], total

    def messages(self, session: Session, offset: int, limit: int, max_chars: int) -> list[Data]:
        """Messages with their outcomes: as many as fit in `max_chars`, and at least one."""
        span = _span(session.id, offset, min(offset + limit, session.message_count))
        with self._database.read() as connection:
            with connection.execute(_MESSAGES.with_only_columns(_SIZE), span) as sizes:
                fitting = [*takewhile(lambda used: used <= max_chars, accumulate(sizes.scalars()))]
            query = _MESSAGES.add_columns(messages.c.outcome).limit(len(fitting) or 1)
            rows = connection.execute(query, span).all()
        return [data | {"outcome": outcome} if outcome else data for data, outcome in rows]

    def history(self, session_id: str, start: int, end: int) -> tuple[list[Data], set[int]]:
        """Messages without their outcomes, and where the turns start that told a forgotten fact."""
        if start >= end:
            return [], set()
        span = _span(session_id, start, end)
        with self._database.read() as connection:
            found = connection.scalars(_MESSAGES, span).all()
            return list(found), set(connection.scalars(_WITHHELD, span))

    def conversations(self, scope: str) -> Iterator[tuple[str, list[Data]]]:
        """Each session of a memory's scope, with its messages."""
        said = sa.select(messages.c.session_id, messages.c.data).join(sessions)
        query = said.where(sessions.c.scope == scope).order_by(*messages.primary_key)
        with self._database.read() as connection:
            for session_id, rows in groupby(connection.execute(query), lambda row: row[0]):
                yield session_id, [row.data for row in rows]

    def withhold(self, turns: Collection[tuple[str, int, str]]) -> None:
        """Keep turns from the model. Each is a session, a position and the fact that it told."""
        if not turns:
            return
        fact = sa.bindparam("fact", type_=sa.Text)
        # The session may have been deleted since it was read.
        there = sa.select(messages.c.session_id, messages.c.position, fact).where(*_SPAN)
        add = upsert(self._database.dialect, traces, replace=["fact"])
        rows = [_span(name, at, at + 1) | {"fact": told} for name, at, told in turns]
        with self._database.write() as connection:
            connection.execute(add.from_select(list(traces.c), there), rows)

    def withheld(self, scope: str, facts: Collection[str]) -> set[tuple[str, int]]:
        """The session and position of each turn that is withheld for one of `facts`."""
        query = sa.select(traces).join(sessions, sessions.c.id == traces.c.session_id)
        rows = self._database.rows(query.where(sessions.c.scope == scope))
        return {(row.session_id, row.position) for row in rows if row.fact in facts}

    def describe(self, turns: Iterable[tuple[str, int]]) -> list[Trace]:
        """Those of `turns` that are still there, and not erased."""
        query = _MESSAGES.add_columns(sessions.c.about).join_from(messages, sessions)
        return [
            Trace(name, about.get("name", ""), at, data["content"])
            for name, at in sorted(turns)
            for data, about in self._database.rows(query, _span(name, at, at + 1))
            if data["content"] != ERASED
        ]

    def erase(self, turns: Collection[Trace], has_fact: Callable[[str], bool]) -> None:
        """Take the texts and values out of `turns`, and out of all that was made from them.

        What stays of a turn is who spoke, and which tools ran. Its session's marks go.
        """
        with self._removing({turn.session_id for turn in turns}) as connection:
            for session_id, group in groupby(turns, lambda turn: turn.session_id):
                _erase(connection, session_id, list(group), has_fact)
        self._database.scrub_soon()

    def spend(self, model: str, *amounts: int) -> None:
        """Add the `AMOUNTS` of a request that has no session. It waits only briefly for a lock."""
        with self._database.write(wait_seconds=1, durable=False) as connection:
            add_usage(connection, model, *amounts)

    def delete(self, session_id: str) -> bool:
        """Remove a session with all of its text and marks, and say whether there was one."""
        if not is_valid_id(session_id):
            return False
        with self._removing([session_id]) as connection:
            found = connection.execute(sessions.delete().where(sessions.c.id == session_id))
            is_its = keys.c.session_id == session_id
            connection.execute(keys.delete().where(is_its, ~keys.c.is_spent))
            connection.execute(keys.update().where(is_its).values(reply=None))
        if found.rowcount:
            self._database.scrub_soon()
        return found.rowcount > 0

    def find_pause(self, kind: PauseKind, ids: Iterable[str]) -> Pause | None:
        """The pause that has any of `ids`."""
        wanted = pauses.c.kind == kind, pauses.c.id.in_(list(filter(is_valid_id, ids)))
        return next(map(Pause._make, self._database.rows(sa.select(pauses).where(*wanted))), None)

    def approvals(self, session_id: str | None = None) -> Sequence[Any]:
        """The pauses that wait for a person, the oldest first, without their large `state`."""
        columns = sa.select(pauses.c.id, pauses.c.session_id, pauses.c.created_at, pauses.c.calls)
        # A running turn's is only in case it dies.
        is_running = sa.exists().where(sessions.c.id == pauses.c.session_id, self._is_held)
        query = columns.where(pauses.c.kind == "approval", ~is_running)
        if session_id is not None:
            query = query.where(has_id(pauses.c.session_id, session_id))
        return self._database.rows(query.order_by(pauses.c.created_at))

    def stats(self, days: int) -> Stats:
        """For today, in UTC, and the `days - 1` before it."""
        today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        start = today - timedelta(days=days - 1)
        sums = sa.func.sum(sessions.c.message_count), sa.func.sum(sessions.c.tool_calls)
        totals = sa.select(sa.func.count(), *sums).where(sessions.c.updated_at >= start.timestamp())
        spent = sa.select(usage).where(usage.c.day >= start.date().isoformat())
        ((count, said, called),) = self._database.rows(totals)
        rows = self._database.rows(spent.order_by(*usage.primary_key))
        return Stats(count, said or 0, called or 0, rows)

    @contextmanager
    def _removing(self, session_ids: Collection[str]) -> Iterator[sa.Connection]:
        """A write that takes these sessions' marks with it."""
        drop_marks(session_ids)  # First, so that after a failure it can all be done again.
        with self._database.write() as connection:
            yield connection
        drop_marks(session_ids)  # Any that was made meanwhile.


def has_id(column: sa.ColumnElement[str], given: str) -> sa.ColumnElement[bool]:
    """For an id from a client. PostgreSQL would refuse one with a NUL, rather than find nothing."""
    return column == given if is_valid_id(given) else sa.false()


def add_usage(connection: sa.Connection, model: str, *amounts: int) -> None:
    """Add to what `model` has spent today, in the order of `AMOUNTS`."""
    row = dict(zip(AMOUNTS, map(int, amounts), strict=True))
    today = datetime.now(UTC).date().isoformat()
    connection.execute(_add_usage(connection.dialect.name), {"day": today, "model": model, **row})


def _span(session_id: str, start: int, end: int) -> Data:
    return {"session": session_id, "start": start, "end": end}


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _search(connection: sa.Connection, listed: sa.Executable, text: str) -> list[Session]:
    # The columns hold JSON, in which SQL can find only ASCII. So it only narrows the search.
    piece = json.dumps(max(_ASCII_RUN.findall(text), key=len, default=""))[1:-1]
    raw = sa.type_coerce(messages.c.data, sa.Text)  # An escaped "ß" may stand for the piece's "ss".
    may_have = sa.or_(*(raw.icontains(one, autoescape=True) for one in (piece, "\\u")))
    said = sa.select(messages.c.session_id, messages.c.data).where(may_have)
    text = _caseless(text)  # Only now: this turns some other letters into ASCII ones.
    ids = {name for name, data in connection.execute(said) if text in _caseless(data["content"])}
    found = (Session(*row) for row in connection.execute(listed))
    return [one for one in found if one.id in ids or text in _caseless(one.about.get("name", ""))]


def _erase(
    connection: sa.Connection, session_id: str, turns: list[Trace], has_fact: Callable[[str], bool]
) -> None:
    # A running turn has read these texts and would store them again, so it loses its hold.
    session = sessions.update().where(sessions.c.id == session_id)
    freed = session.values(holder=None, held_until=None).returning(sessions.c.about)
    if (about := connection.scalar(freed)) is None:
        return
    name = about.get("name", "").removesuffix("…")
    if has_fact(name) or any(" ".join(turn.prompt.split()).startswith(name) for turn in turns):
        connection.execute(session.values(about=about | {"name": ""}))
    starts, is_told = {turn.position for turn in turns}, False
    is_its = messages.c.session_id == session_id
    rows = sa.select(messages).where(is_its, messages.c.position >= min(starts))
    for row in connection.execute(rows.order_by(messages.c.position)).all():
        is_told = row.position in starts or (is_told and row.data["role"] != "user")
        if is_told:
            blank = {"data": _blank(row.data), "outcome": _blank(row.outcome)}
            one = messages.update().where(is_its, messages.c.position == row.position)
            connection.execute(one.values(blank))
    connection.execute(keys.update().where(keys.c.session_id == session_id).values(reply=None))
    waiting = pauses.c.session_id == session_id
    state = " ".join(strings_in(connection.scalar(sa.select(pauses.c.state).where(waiting))))
    if is_told or has_fact(state) or any(turn.prompt in state for turn in turns):
        connection.execute(pauses.delete().where(waiting))


def _blank(value: Any) -> Any:
    """A stored message or outcome, without any field that can hold what was said."""
    if isinstance(value, list):
        return list(map(_blank, value))
    if not isinstance(value, dict):
        return value
    return {
        name: _BLANKS[name] if inner and name in _BLANKS else _blank(inner)
        for name, inner in value.items()
    }


def strings_in(value: Any) -> Iterator[str]:
    """The keys, texts and numbers of a JSON value."""
    if isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from strings_in(inner)
    elif value is not None:
        yield str(value)
