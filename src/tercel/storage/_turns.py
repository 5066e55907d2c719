"""Writing turns: one at a time in each session, and each whole or not at all.

A turn takes a hold on its session, which is a token and a deadline in the session's row. One
thread renews the deadlines of all the holds in this process, so those of a dead process lapse. The
commit checks the token, so a process that stalled past its deadline cannot write out of turn.

When the database fails, the write that would end a hold can be left as a debt. The same thread
keeps trying it, and no turn begins before all debts are paid. So they cannot pile up, and a
session's next turn sees the one before it.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from tercel.errors import StorageError
from tercel.storage._database import Database, upsert
from tercel.storage._sessions import AMOUNTS, SESSION, Data, Pause, Session
from tercel.storage._tables import keys, messages, pauses, sessions, usage
from tercel.wire.hawk import is_valid_id

HOLD_SECONDS = 10.0

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 3600
_KEEP_SECONDS = 7 * 86400
_BRIEF_SECONDS = 1.0
_PROBE_CHARS = 16 << 10  # Several pages: a full database may still have room in one of its own.

_IS_SESSION = sessions.c.id == bindparam("session")
_HELD = sessions.update().where(_IS_SESSION, sessions.c.holder == bindparam("token"))
_LET_GO = _HELD.values(holder=None, held_until=None)
_ADD_MESSAGES = messages.insert()
_WITHDRAW = pauses.delete().where(pauses.c.session_id == bindparam("session"))

_log = logging.getLogger("tercel.storage")


@dataclass(eq=False)
class Hold:
    """The right to write the next turn of `session`, which is as it was when the hold was taken.

    A write whose connection broke may have been committed all the same. The last two attributes
    let the next write find out.

    Attributes:
        debt: the write that ends it, if the database has yet to take that.
        was_offered: a commit has been tried.
        unspent: the pause that a failed `consume` may have ended.
    """

    session: Session
    token: str
    key: Key | None
    stop: Callable[[], None]
    debt: Callable[..., None] | None = None
    was_offered: bool = False
    unspent: Pause | None = None


@dataclass(frozen=True, kw_only=True)
class TurnRecord:
    """All that a turn leaves behind.

    Attributes:
        is_new: it began with a prompt, and so withdraws the pause that its session may have.
        reply: what a repeat with the hold's key gets. With none, the request counts as died.
    """

    messages: Sequence[Data]
    about: Data
    model: str
    is_new: bool = True
    tokens_in: int = 0
    tokens_out: int = 0
    tool_calls: int = 0
    pause: Pause | None = None
    reply: Data | None = None


class HoldLostError(Exception):
    """The session was deleted, or taken over after the hold had lapsed."""


class Turns:
    def __init__(self, database: Database, hold_seconds: float = HOLD_SECONDS) -> None:
        self._database = database
        self._hold_seconds = hold_seconds
        self._holds: dict[str, Hold] = {}
        self._lock = threading.Lock()
        self._is_keeping = False
        self._swept = -math.inf
        self._deadline = database.now + hold_seconds
        is_free = sa.or_(sessions.c.holder.is_(None), sessions.c.held_until <= database.now)
        taken = {"holder": bindparam("token"), "held_until": self._deadline, "must_stop": False}
        self._open = sessions.insert().values(taken)
        self._take = sessions.update().where(_IS_SESSION, is_free).values(taken)
        spend = upsert(database.dialect, usage)
        self._spend = spend.on_conflict_do_update(
            index_elements=["day", "model"],
            set_={name: usage.c[name] + spend.excluded[name] for name in AMOUNTS},
        )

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
            new: make the session.

        Raises:
            KeyTakenError: and nothing is held.
        """
        self.catch_up()
        token, now, hold = secrets.token_hex(16), time.time(), None
        mine = {"session": session_id, "token": token}
        try:
            # Were a key forgotten in a power cut, a repeat would run its tools again.
            with self._database.write(durable=key is not None) as connection:
                if new:
                    session = Session(session_id, {}, now, None, 0, 0, 0)
                    connection.execute(self._open, session._asdict() | {"token": token})
                elif connection.execute(self._take, mine).rowcount:
                    session = Session(*connection.execute(SESSION, {"session": session_id}).one())
                else:
                    return None
                if key:
                    row = {"session_id": session_id, "holder": token, "created_at": now}
                    try:
                        connection.execute(keys.insert(), key._asdict() | row)
                    except sa.exc.IntegrityError:
                        raise KeyTakenError from None
                hold = Hold(session, token, key, stop)
        except StorageError:
            if hold:
                self._owe(hold, partial(self._release, hold))
            raise
        return self._kept(hold)

    def recall(self, key: Key) -> Earlier | None:
        """What became of the first request with `key`, if there was one."""
        is_ours = any(hold.key == key for hold in self._own())
        earlier = recall(self._database, key)
        # Its hold lapses while the database takes no renewal, but it has not died.
        if earlier and earlier.state == "died" and is_ours:
            return earlier._replace(state="running")
        return earlier

    def consume(self, hold: Hold, pause: Pause) -> bool:
        """End a pause, before anything comes of it. Only one caller is ever told true."""
        with self._database.write(durable=True) as connection:
            if not connection.execute(_HELD.values(held_until=self._deadline), _of(hold)).rowcount:
                raise HoldLostError
            if not connection.execute(pauses.delete().where(pauses.c.id == pause.id)).rowcount:
                return False
            hold.unspent = pause
        hold.unspent = None
        return True

    def commit(self, hold: Hold, turn: TurnRecord, wait_seconds: float | None = None) -> None:
        """Store `turn` and let the session go. Raises `HoldLostError`, having stored nothing.

        After a `StorageError` the session is still held, and the same call may be made again.
        """
        session, now = hold.session, datetime.now(UTC)
        changes = {
            "about": turn.about,
            "updated_at": now.timestamp(),
            "turns": session.turns + turn.is_new,
            "message_count": session.message_count + len(turn.messages),
            "tool_calls": session.tool_calls + turn.tool_calls,
        }
        rows = [
            {"session_id": session.id, "position": position, "data": data}
            for position, data in enumerate(turn.messages, session.message_count)
        ]
        amounts = zip(AMOUNTS, (1, turn.tokens_in, turn.tokens_out, turn.tool_calls), strict=True)
        spent = {"day": now.date().isoformat(), "model": turn.model, **dict(amounts)}
        is_repeat, hold.was_offered = hold.was_offered, True
        with self._database.write(wait_seconds=wait_seconds) as connection:
            if connection.execute(_LET_GO, _of(hold) | changes).rowcount:
                connection.execute(_ADD_MESSAGES, rows)
                if turn.is_new and session.message_count:
                    connection.execute(_WITHDRAW, {"session": session.id})
                if turn.pause:
                    connection.execute(pauses.insert(), turn.pause._asdict())
                if hold.key and turn.reply is not None:
                    own = keys.update().where(keys.c.digest == hold.key.digest)
                    connection.execute(own.values(reply=turn.reply))
                connection.execute(self._spend, spent)  # Last, since every turn waits for this row.
            elif not (is_repeat and _has_message(connection, rows[-1])):
                raise HoldLostError
        self.abandon(hold)

    def commit_later(self, hold: Hold, turn: TurnRecord) -> None:
        """Keep `turn`, whose commit has failed, and store it as soon as the database allows."""
        self._owe(hold, partial(self.commit, hold, turn))

    def release(self, hold: Hold) -> None:
        """Let the session go after a turn that had no effect, so that its key may be used again.

        If the database fails, this happens later.
        """
        try:
            self._release(hold, _BRIEF_SECONDS)
        except StorageError:
            self._owe(hold, partial(self._release, hold))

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
                reason = str(error) or "its session was deleted or taken over."
                _log.warning("a turn of %s is given up: %s", hold.session.id, reason)
            hold.debt = None
            self.abandon(hold)

    def check(self) -> None:
        """Raise `StorageError` unless a turn could be stored now. It waits only briefly."""
        self.catch_up(_BRIEF_SECONDS)
        row = dict.fromkeys(("digest", "fingerprint", "session_id", "holder"), secrets.token_hex())
        with self._database.write(wait_seconds=_BRIEF_SECONDS) as connection:
            connection.execute(keys.insert(), row | {"created_at": 0, "reply": " " * _PROBE_CHARS})
            connection.execute(keys.delete().where(keys.c.digest == row["digest"]))
        self._database.has_failed = False

    def close(self) -> None:
        """Make a last attempt at the debts, and log those that remain."""
        try:
            self.catch_up(_BRIEF_SECONDS)
        except StorageError as error:
            owing = [hold for hold in self._own() if hold.debt]
            for hold in owing:
                hold.debt = None
                self.abandon(hold)
            if lost := ", ".join(hold.session.id for hold in owing if hold.was_offered):
                _log.error("the last turn is not stored in %s: %s", lost, error.message)

    def stop(self, session_id: str) -> bool:
        """Ask the session's running turn to stop, in whichever process. Say if there is one."""
        own = [hold for hold in self._own() if hold.session.id == session_id]
        for hold in own:
            hold.stop()
        if own or not is_valid_id(session_id):
            return bool(own)
        running = sessions.update().where(_IS_SESSION, sessions.c.held_until > self._database.now)
        with self._database.write() as connection:
            asked = connection.execute(running.values(must_stop=True), {"session": session_id})
            return asked.rowcount > 0

    @property
    def held(self) -> int:
        """How many sessions this process holds."""
        return len(self._holds)

    def _release(self, hold: Hold, wait_seconds: float | None) -> None:
        with self._database.write(wait_seconds=wait_seconds) as connection:
            if connection.execute(_LET_GO, _of(hold)).rowcount and hold.unspent:
                restore = upsert(self._database.dialect, pauses).on_conflict_do_nothing()
                connection.execute(restore, hold.unspent._asdict())
            if hold.key:
                is_ours = keys.c.digest == hold.key.digest, keys.c.holder == hold.token
                connection.execute(keys.delete().where(*is_ours, keys.c.reply.is_(None)))
        self.abandon(hold)

    def _owe(self, hold: Hold, debt: Callable[..., None]) -> None:
        hold.debt = debt
        self._kept(hold)

    def _kept(self, hold: Hold) -> Hold:
        with self._lock:
            self._holds[hold.token] = hold
            if not self._is_keeping:
                threading.Thread(target=self._keep, name="tercel-holds", daemon=True).start()
                self._is_keeping = True
        return hold

    def _own(self) -> list[Hold]:
        with self._lock:
            return list(self._holds.values())

    def _keep(self) -> None:
        renewed = time.monotonic()
        while True:
            time.sleep(min(_TICK_SECONDS, self._hold_seconds / 5))
            with self._lock:
                if not self._holds:
                    self._is_keeping = False
                    return
            with suppress(StorageError):  # The request that left the debt has reported it.
                self.catch_up(_BRIEF_SECONDS)
            try:
                is_due = (now := time.monotonic()) - renewed >= self._hold_seconds / 5
                self._tend(self._own(), renew=is_due)
                renewed = now if is_due else renewed
                self._sweep()
            except StorageError as error:
                _log.debug("holds were not renewed: %s", error.message)

    def _tend(self, holds: Sequence[Hold], *, renew: bool) -> None:
        if not holds:
            return
        are_ours = (
            sessions.c.id.in_([hold.session.id for hold in holds]),
            sessions.c.holder.in_([hold.token for hold in holds]),
        )
        if renew:
            with self._database.write() as connection:
                renewal = sessions.update().where(*are_ours).values(held_until=self._deadline)
                connection.execute(renewal)
        wanted = sa.select(sessions.c.holder).where(*are_ours, ~sessions.c.must_stop)
        with self._database.read() as connection:
            may_go_on = set(connection.scalars(wanted))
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
        with self._database.write() as connection:
            connection.execute(sessions.delete().where(*is_unused, is_free))
            connection.execute(keys.delete().where(keys.c.created_at < old))


def _of(hold: Hold) -> Data:
    return {"session": hold.session.id, "token": hold.token}


def _has_message(connection: sa.Connection, row: Data) -> bool:
    same = (messages.c[name] == value for name, value in row.items())
    return connection.execute(sa.select(messages.c.position).where(*same)).first() is not None


class Key(NamedTuple):
    digest: str
    fingerprint: str

    @classmethod
    def of(cls, key: str, request: object) -> Key:
        """Neither is stored. With a plain hash of the request, a blocked text could be guessed."""
        secret, text = json.dumps(key).encode(), json.dumps(request, sort_keys=True).encode()
        return cls(hashlib.sha256(secret).hexdigest(), hmac.digest(secret, text, "sha256").hex())


class Earlier(NamedTuple):
    """The first request with a key: `done`, with its `reply`; `running`; `died`; or `other`, if
    it was a different request."""

    state: Literal["done", "running", "died", "other"]
    session_id: str
    reply: Data | None = None


class KeyTakenError(Exception):
    """Another request got to the key first."""


def recall(database: Database, key: Key) -> Earlier | None:
    is_held = sa.and_(
        sessions.c.id == keys.c.session_id,
        sessions.c.holder == keys.c.holder,
        sessions.c.held_until > database.now,
    )
    query = (
        sa.select(keys.c.fingerprint, keys.c.session_id, keys.c.reply, sessions.c.holder)
        .select_from(keys.outerjoin(sessions, is_held))
        .where(keys.c.digest == key.digest)
    )
    with database.read() as connection:
        row = connection.execute(query).first()
    if row is None:
        return None
    if row.fingerprint != key.fingerprint:
        return Earlier("other", row.session_id)
    if row.reply is not None:
        return Earlier("done", row.session_id, row.reply)
    return Earlier("running" if row.holder else "died", row.session_id)
