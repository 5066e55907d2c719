"""Writing turns: one at a time in each session, and true to what happened whenever one stops.

A turn takes a hold on its session, which is a token and a deadline in the session's row. One
thread renews the deadlines of all the holds in this process, so those of a dead process lapse.
Each write checks the token, so a process that stalled past its deadline cannot write out of turn.

While it runs, a turn is saved as it would stand if its process died now. Each save replaces the
last, and so does the commit. After a crash there is nothing to repair.

When the database fails, the write that would end a hold can be left as a debt. The same thread
keeps trying it, and no turn begins before all debts are paid. So they cannot pile up, and a
session's next turn sees the one before it.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from tercel.errors import StorageError
from tercel.storage._database import Database, log, upsert
from tercel.storage._sessions import SESSION, Data, Pause, Session, add_usage, has_id
from tercel.storage._tables import keys, messages, pauses, sessions

HOLD_SECONDS = 10.0

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 3600
_KEEP_SECONDS = 7 * 86400
_BRIEF_SECONDS = 1.0
_PROBE_CHARS = 16 << 10  # Several pages: a full database may still have room in one of its own.

_IS_SESSION = sessions.c.id == bindparam("session")
_HELD = sessions.update().where(_IS_SESSION, sessions.c.holder == bindparam("token"))
_LET_GO = _HELD.values(holder=None, held_until=None).returning(sessions.c.about)
_PAUSE = sa.select(pauses).where(pauses.c.session_id == bindparam("session"))
_WITHDRAW = pauses.delete().where(pauses.c.session_id == bindparam("session"))
_CUT = messages.delete().where(
    messages.c.session_id == bindparam("session"), messages.c.position >= bindparam("end")
)
_OUR_KEY = keys.c.digest == bindparam("key"), keys.c.holder == bindparam("token")
_IS_SAME = sa.and_(
    *(keys.c[one] == sa.literal_column(f"excluded.{one}") for one in ("fingerprint", "session_id"))
)
_IS_UNFINISHED = sa.or_(~keys.c.is_spent, keys.c.digest.in_(sa.select(pauses.c.id)))
_COUNTED = ("updated_at", "turns", "message_count", "tool_calls")


class Key(NamedTuple):
    """An idempotency key, and the request that it came with."""

    digest: str
    fingerprint: str

    @classmethod
    def of(cls, key: str, request: object) -> Key:
        """Neither is stored. With a plain hash of the request, a blocked text could be guessed."""
        secret, text = json.dumps(key).encode(), json.dumps(request, sort_keys=True).encode()
        return cls(hashlib.sha256(secret).hexdigest(), hmac.digest(secret, text, "sha256").hex())


class Earlier(NamedTuple):
    """What became of the first request with a key.

    Attributes:
        state: `done`, with its `reply`; `running`; `unfinished`, if it can be taken up again;
            `died`, if that might repeat an effect; or `other`, if it was a different request.
    """

    state: Literal["done", "running", "unfinished", "died", "other"]
    session_id: str
    reply: Data | None = None


@dataclass(eq=False)
class Hold:
    """The right to write the next turn of `session`.

    Attributes:
        session, pause: as they were when the hold was taken.
        debt: the write that ends it, if the database has yet to take that.
        offered: the last save that was tried. If its connection broke, it may have been committed.
        must_be_kept: a call may have had its effect, or the turn is stored. It cannot be undone.
    """

    session: Session
    pause: Pause | None
    token: str
    key: Key | None
    stop: Callable[[], None]
    debt: Callable[..., None] | None = None
    offered: TurnRecord | None = None
    must_be_kept: bool = False


@dataclass(frozen=True, kw_only=True)
class TurnRecord:
    """All that a turn leaves behind. It withdraws the pause that its session may have had.

    Attributes:
        about: what to change in the session's.
        name: for a session that has none.
        scope: that of the memory that it worked in.
        is_new: it began with a prompt.
        pause: one of the kind `retry` has the key's digest for its id, and lets a repeat go on.
        reply: what a repeat with the hold's key gets.
        may_have_acted: with no `reply`, a repeat must not start the turn again.
    """

    messages: Sequence[Data]
    model: str
    about: Data = field(default_factory=dict)
    name: str = ""
    scope: str | None = None
    is_new: bool = True
    tokens_in: int = 0
    tokens_out: int = 0
    tool_calls: int = 0
    pause: Pause | None = None
    reply: Data | None = None
    may_have_acted: bool = False


class KeyTakenError(Exception):
    """Another request got to the key first."""


class HoldLostError(Exception):
    """The session was deleted, or taken over after the hold had lapsed."""


class Turns:
    """The turns that one process takes.

    Attributes:
        unstored: the sessions of those that had effects, and whose ends could not be stored.
    """

    def __init__(self, database: Database, hold_seconds: float = HOLD_SECONDS) -> None:
        self._database = database
        self.unstored: list[str] = []
        self._hold_seconds = hold_seconds
        self._holds: dict[str, Hold] = {}
        self._lock = threading.Lock()
        self._is_watching = False
        self._swept = -math.inf
        self._deadline = database.now + hold_seconds
        is_free = sa.or_(sessions.c.holder.is_(None), sessions.c.held_until <= database.now)
        taken = {"holder": bindparam("token"), "held_until": self._deadline, "must_stop": False}
        self._open = sessions.insert().values(taken)
        self._take = sessions.update().where(_IS_SESSION, is_free).values(taken)
        self._renew = _HELD.values(held_until=self._deadline).returning(sessions.c.about)
        self._put_messages = upsert(database.dialect, messages, replace=["data", "outcome"])
        claim = upsert(database.dialect, keys, replace=["holder"], where=_IS_SAME & _IS_UNFINISHED)
        self._claim = claim.returning(keys.c.digest)

    def begin(
        self,
        session_id: str,
        stop: Callable[[], None],
        *,
        key: Key | None = None,
        new: bool = False,
    ) -> Hold | None:
        """Take the hold on a session, and `key` with it; `None` if it is held, or is not there.

        Args:
            stop: called, from any thread, when the turn is asked to stop or loses its hold.
            key: an `unfinished` one is taken over, in its own session.
            new: make the session.

        Raises:
            KeyTakenError: and nothing is held.
        """
        self.catch_up()
        token, now, hold = secrets.token_hex(16), time.time(), None
        mine = {"session": session_id, "token": token}
        try:
            # If a power cut takes this, it takes all that the turn wrote later.
            with self._database.write(durable=False) as connection:
                if new:
                    session, pause = Session(session_id, {}, now, None, 0, 0, 0), None
                    connection.execute(self._open, session._asdict() | {"token": token})
                elif connection.execute(self._take, mine).rowcount:
                    session = Session(*connection.execute(SESSION, mine).one())
                    pause = connection.execute(_PAUSE, mine).first()
                else:
                    return None
                if key:
                    row = {"session_id": session_id, "holder": token, "created_at": now}
                    claim = key._asdict() | row | {"is_spent": False}
                    if not connection.execute(self._claim, claim).first():
                        raise KeyTakenError
                hold = Hold(session, Pause(*pause) if pause else None, token, key, stop)
        except StorageError:
            if hold:
                self._watch(hold, partial(self._release, hold))
            raise
        return self._watch(hold)

    def recall(self, key: Key) -> Earlier | None:
        """What became of the first request with `key`, if there was one."""
        is_ours = any(hold.key == key for hold in self._own())
        is_held = sa.and_(
            sessions.c.id == keys.c.session_id,
            sessions.c.holder == keys.c.holder,
            sessions.c.held_until > self._database.now,
        )
        columns = keys.c.fingerprint, keys.c.session_id, keys.c.reply, sessions.c.holder
        query = sa.select(*columns, _IS_UNFINISHED).select_from(keys.outerjoin(sessions, is_held))
        if not (rows := self._database.rows(query.where(keys.c.digest == key.digest))):
            return None
        fingerprint, session_id, reply, holder, is_unfinished = rows[0]
        if fingerprint != key.fingerprint:
            return Earlier("other", session_id)
        if reply is not None:
            self._database.sync()  # The first request may still be waiting for the disk.
            return Earlier("done", session_id, reply)
        # Our own hold lapses while the database takes no renewal, but has not died.
        if holder or is_ours:
            return Earlier("running", session_id)
        return Earlier("unfinished" if is_unfinished else "died", session_id)

    def save(self, hold: Hold, turn: TurnRecord) -> None:
        """Store `turn` as far as it has come. Raises `HoldLostError`, having stored nothing."""
        hold.offered = turn
        with self._database.write(durable=turn.may_have_acted) as connection:
            # A call may start once this returns, so the hold must not be about to lapse.
            if not self._store(connection, hold, turn, self._renew):
                raise HoldLostError
        hold.must_be_kept |= turn.may_have_acted

    def commit(self, hold: Hold, turn: TurnRecord, wait_seconds: float | None = None) -> None:
        """Store `turn` and let the session go. Raises `HoldLostError`, having stored nothing.

        After a `StorageError` the same call may be made again.
        """
        is_repeat, hold.offered = hold.offered is turn, turn
        hold.must_be_kept |= turn.may_have_acted
        with self._database.write(wait_seconds=wait_seconds) as connection:
            if self._store(connection, hold, turn, _LET_GO):
                # Last, since every turn waits for this row.
                amounts = turn.is_new, turn.tokens_in, turn.tokens_out, turn.tool_calls
                add_usage(connection, turn.model, *amounts)
            # An attempt whose connection broke may have been committed all the same.
            elif not (is_repeat and _has_message(connection, _message_rows(hold, turn)[-1])):
                raise HoldLostError
        hold.offered, hold.must_be_kept = None, True
        self.abandon(hold)

    def commit_later(self, hold: Hold, turn: TurnRecord) -> None:
        """Keep `turn`, whose commit has failed, and store it as soon as the database allows."""
        hold.offered, hold.must_be_kept = turn, True
        self._watch(hold, partial(self.commit, hold, turn))

    def release(self, hold: Hold) -> None:
        """Undo a turn that had no effect, so that its key and its session's pause are as they were.

        If the database fails, this happens later.
        """
        try:
            self._release(hold, _BRIEF_SECONDS)
        except StorageError:
            self._watch(hold, partial(self._release, hold))

    def abandon(self, hold: Hold) -> None:
        """Stop renewing `hold`, unless it has a debt. If nothing has ended it, it lapses."""
        with self._lock:
            if hold.debt is None:
                self._holds.pop(hold.token, None)

    def catch_up(self, wait_seconds: float | None = None) -> None:
        """Pay all debts, or raise `StorageError`. Several threads may, as each can be repeated."""
        for hold in self._own():
            if (debt := hold.debt) is None:
                continue
            try:
                debt(wait_seconds)
            except (HoldLostError, StorageError) as error:
                # What the database refuses for its content would hold up every turn for good.
                is_refused = isinstance(error.__cause__, sa.exc.IntegrityError | sa.exc.DataError)
                if isinstance(error, StorageError) and not is_refused:
                    raise
                self._give_up(hold, str(error) or "its session was deleted or taken over.")
            hold.debt = None
            self.abandon(hold)

    def check(self) -> None:
        """Raise `StorageError` unless a turn could be stored now. It waits only briefly."""
        self.catch_up(_BRIEF_SECONDS)
        name = secrets.token_hex()
        message = {"session_id": name, "position": 0, "data": " " * _PROBE_CHARS}
        with self._database.write(wait_seconds=_BRIEF_SECONDS) as connection:
            connection.execute(sessions.insert(), {"id": name, "about": {}, "created_at": 0})
            connection.execute(messages.insert(), message)
            connection.execute(sessions.delete().where(sessions.c.id == name))
        self._database.has_failed = False

    def close(self) -> None:
        """Make a last attempt at the debts, and add the turns that remain to `unstored`."""
        reason = "it did not stop."
        try:
            self.catch_up(_BRIEF_SECONDS)
        except StorageError as error:
            reason = error.message
        for hold in self._own():
            self._give_up(hold, reason)

    def stop(self, session_id: str) -> bool:
        """Ask the session's running turn to stop, in whichever process. Say if there is one."""
        own = [hold for hold in self._own() if hold.session.id == session_id]
        for hold in own:
            hold.stop()
        running = has_id(sessions.c.id, session_id), sessions.c.held_until > self._database.now
        asking = sessions.update().where(*running).values(must_stop=True)
        return bool(own or self._database.change(asking))

    @property
    def held(self) -> int:
        """How many sessions this process holds."""
        return len(self._holds)

    def _store(
        self, connection: sa.Connection, hold: Hold, turn: TurnRecord, update: sa.Update
    ) -> bool:
        """Put `turn` in the place of its last save, if the session is still held."""
        session, rows, mine = hold.session, _message_rows(hold, turn), _bindings(hold)
        end = session.message_count + len(rows)
        counts = time.time(), session.turns + turn.is_new, end, session.tool_calls + turn.tool_calls
        changes = dict(zip(_COUNTED, counts, strict=True), scope=turn.scope)
        # It may have been renamed since the hold was taken.
        if (about := connection.scalar(update, mine | changes)) is None:
            return False
        if (changed := about | turn.about | {"name": about.get("name") or turn.name}) != about:
            connection.execute(sessions.update().where(_IS_SESSION), mine | {"about": changed})
        connection.execute(self._put_messages, rows)
        _end_at(connection, hold, end, turn.pause)
        if hold.key and (turn.may_have_acted or turn.reply is not None):
            spent = {"key": hold.key.digest, "token": hold.token, "is_spent": True}
            connection.execute(keys.update().where(*_OUR_KEY), spent | {"reply": turn.reply})
        return True

    def _release(self, hold: Hold, wait_seconds: float | None) -> None:
        session, mine = hold.session, _bindings(hold)
        before = {name: getattr(session, name) for name in _COUNTED}
        with self._database.write(wait_seconds=wait_seconds) as connection:
            about = connection.scalar(_LET_GO, mine)
            if about is not None and hold.offered:
                if about.get("name") == hold.offered.name:
                    before["about"] = about | {"name": session.about.get("name", "")}
                connection.execute(sessions.update().where(_IS_SESSION), mine | before)
                _end_at(connection, hold, session.message_count, hold.pause)
            if hold.key and not (hold.pause and hold.pause.id == hold.key.digest):
                unused = keys.delete().where(*_OUR_KEY, keys.c.reply.is_(None))
                connection.execute(unused, {"key": hold.key.digest, "token": hold.token})
        self.abandon(hold)

    def _give_up(self, hold: Hold, reason: str) -> None:
        if hold.must_be_kept and hold.offered:
            self.unstored.append(hold.session.id)
            log.error("the end of a turn is not stored in %s: %s", hold.session.id, reason)
        hold.debt = None
        self.abandon(hold)

    def _watch(self, hold: Hold, debt: Callable[..., None] | None = None) -> Hold:
        hold.debt = debt
        with self._lock:
            self._holds[hold.token] = hold
            if not self._is_watching:
                threading.Thread(target=self._watch_all, name="tercel-holds", daemon=True).start()
                self._is_watching = True
        return hold

    def _own(self) -> list[Hold]:
        with self._lock:
            return list(self._holds.values())

    def _watch_all(self) -> None:
        renewed = time.monotonic()
        while True:
            time.sleep(min(_TICK_SECONDS, self._hold_seconds / 5))
            with self._lock:
                if not self._holds:
                    self._is_watching = False
                    return
            with suppress(StorageError):  # The request that left the debt has reported it.
                self.catch_up(_BRIEF_SECONDS)
            try:
                is_due = (now := time.monotonic()) - renewed >= self._hold_seconds / 5
                self._renew_or_stop(self._own(), renew=is_due)
                renewed = now if is_due else renewed
                self._sweep()
            except StorageError as error:
                log.debug("holds were not renewed: %s", error.message)

    def _renew_or_stop(self, holds: Sequence[Hold], *, renew: bool) -> None:
        if not holds:
            return
        are_ours = (
            sessions.c.id.in_([hold.session.id for hold in holds]),
            sessions.c.holder.in_([hold.token for hold in holds]),
        )
        if renew:
            renewal = sessions.update().where(*are_ours).values(held_until=self._deadline)
            self._database.change(renewal, durable=False)
        wanted = sa.select(sessions.c.holder).where(*are_ours, ~sessions.c.must_stop)
        may_go_on = {row.holder for row in self._database.rows(wanted)}
        for hold in holds:
            if hold.token not in may_go_on:
                hold.stop()

    def _sweep(self) -> None:
        """Forget old keys, and old sessions that never got a turn."""
        if time.monotonic() - self._swept < _SWEEP_SECONDS:
            return
        self._swept, old = time.monotonic(), time.time() - _KEEP_SECONDS
        is_unused = sessions.c.updated_at.is_(None), sessions.c.created_at < old
        is_free = sa.func.coalesce(sessions.c.held_until, 0) < old
        with self._database.write(durable=False) as connection:
            connection.execute(sessions.delete().where(*is_unused, is_free))
            connection.execute(keys.delete().where(keys.c.created_at < old))


def _bindings(hold: Hold) -> Data:
    return {"session": hold.session.id, "token": hold.token}


def _end_at(connection: sa.Connection, hold: Hold, end: int, pause: Pause | None) -> None:
    """Leave the session no message from `end` on, and no other pause."""
    connection.execute(_CUT, _bindings(hold) | {"end": end})
    connection.execute(_WITHDRAW, _bindings(hold))
    if pause:
        connection.execute(pauses.insert(), pause._asdict())


def _message_rows(hold: Hold, turn: TurnRecord) -> list[Data]:
    return [
        {
            "session_id": hold.session.id,
            "position": position,
            "data": {name: value for name, value in message.items() if name != "outcome"},
            "outcome": message.get("outcome"),
        }
        for position, message in enumerate(turn.messages, hold.session.message_count)
    ]


def _has_message(connection: sa.Connection, row: Data) -> bool:
    return connection.scalar(sa.select(messages.c.position).filter_by(**row)) is not None
