"""Writing turns: one at a time in each session, and each whole or not at all.

A turn takes a hold on its session, which is a token and a deadline in the session's row. One
thread renews the deadlines of all the holds in this process, so those of a dead process lapse. The
commit checks the token, so a process that stalled past its deadline cannot write out of turn.
"""

from __future__ import annotations

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy import bindparam

from tercel.storage._database import Database
from tercel.storage._errors import StorageError
from tercel.storage._keys import Key, KeyTakenError
from tercel.storage._sessions import SESSION, Data, Pause, Session
from tercel.storage._tables import keys, messages, pauses, sessions, usage
from tercel.wire._hawk import is_valid_id

HOLD_SECONDS = 10.0

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 3600
_KEEP_SECONDS = 7 * 86400
_AMOUNTS = ("requests", "tokens_in", "tokens_out", "tool_calls")

_IS_SESSION = sessions.c.id == bindparam("session")
_HELD = sessions.update().where(_IS_SESSION, sessions.c.holder == bindparam("token"))
_LET_GO = _HELD.values(holder=None, held_until=None)
_ADD_SESSION = sessions.insert()
_ADD_MESSAGES = messages.insert()
_WITHDRAW = pauses.delete().where(pauses.c.session_id == bindparam("session"))

_log = logging.getLogger("tercel.storage")


@dataclass(eq=False)
class Hold:
    """The right to write the next turn of `session`, which is as it was when the hold was taken.

    Attributes:
        is_stored: the session has its row.
        lock: keeps `Turns.reveal` apart from the hold's end.
    """

    session: Session
    token: str
    key: Key | None
    stop: Callable[[], None]
    is_stored: bool = True
    lock: threading.RLock = field(default_factory=threading.RLock)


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
        spend = database.insert(usage)
        self._spend = spend.on_conflict_do_update(
            index_elements=["day", "model"],
            set_={name: usage.c[name] + spend.excluded[name] for name in _AMOUNTS},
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
        token, now = secrets.token_hex(16), time.time()
        with self._database.write() as connection:
            if new:
                session = Session(session_id, {}, now, None, 0, 0, 0)
                connection.execute(self._open, session._asdict() | {"token": token})
            elif connection.execute(self._take, {"session": session_id, "token": token}).rowcount:
                session = Session(*connection.execute(SESSION, {"session": session_id}).one())
            else:
                return None
            if key:
                row = key._asdict() | {"session_id": session_id, "holder": token, "created_at": now}
                try:
                    connection.execute(keys.insert(), row)
                except sa.exc.IntegrityError:
                    raise KeyTakenError from None
        return self._kept(Hold(session, token, key, stop))

    def begin_unseen(self, session_id: str, stop: Callable[[], None]) -> Hold:
        """Hold a new session that nobody knows of. Only its commit or `reveal` writes it."""
        session = Session(session_id, {}, time.time(), None, 0, 0, 0)
        return self._kept(Hold(session, session_id, None, stop, is_stored=False))

    def reveal(self, hold: Hold) -> None:
        """Write an unseen session, before anyone is told its id. Any thread may call this."""
        with hold.lock:
            if not hold.is_stored and hold.token in self._holds:
                with self._database.write() as connection:
                    connection.execute(self._open, hold.session._asdict() | {"token": hold.token})
                hold.is_stored = True

    def consume(self, hold: Hold, pause_id: str) -> bool:
        """End a pause, before anything comes of it. Only one caller is ever told true."""
        with self._database.write() as connection:
            if not connection.execute(_HELD.values(held_until=self._deadline), _of(hold)).rowcount:
                raise HoldLostError
            return connection.execute(pauses.delete().where(pauses.c.id == pause_id)).rowcount > 0

    def commit(self, hold: Hold, turn: TurnRecord) -> None:
        """Store `turn` and let the session go. Raises `HoldLostError`, having stored nothing."""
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
        amounts = zip(_AMOUNTS, (1, turn.tokens_in, turn.tokens_out, turn.tool_calls), strict=True)
        spent = {"day": now.date().isoformat(), "model": turn.model, **dict(amounts)}
        with hold.lock:
            self.abandon(hold)
            with self._database.write() as connection:
                if not hold.is_stored:
                    connection.execute(_ADD_SESSION, session._asdict() | changes)
                elif not connection.execute(_LET_GO, _of(hold) | changes).rowcount:
                    raise HoldLostError
                connection.execute(_ADD_MESSAGES, rows)
                if turn.is_new and session.message_count:
                    connection.execute(_WITHDRAW, {"session": session.id})
                if turn.pause:
                    connection.execute(pauses.insert(), turn.pause._asdict())
                if hold.key and turn.reply is not None:
                    own = keys.update().where(keys.c.digest == hold.key.digest)
                    connection.execute(own.values(reply=turn.reply))
                connection.execute(self._spend, spent)  # Last, since every turn waits for this row.

    def release(self, hold: Hold) -> None:
        """Let the session go after a turn that had no effect, so that its key may be used again."""
        self.abandon(hold)
        with self._database.write() as connection:
            connection.execute(_LET_GO, _of(hold))
            if hold.key:
                connection.execute(keys.delete().where(keys.c.digest == hold.key.digest))

    def abandon(self, hold: Hold) -> None:
        """Stop renewing `hold`. Unless it is committed or released, it lapses."""
        with hold.lock, self._lock:
            self._holds.pop(hold.token, None)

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
                if not (holds := list(self._holds.values())):
                    self._is_keeping = False
                    return
            try:
                is_due = (now := time.monotonic()) - renewed >= self._hold_seconds / 5
                self._tend([hold for hold in holds if hold.is_stored], renew=is_due)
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
