"""Which workers are alive.

DBOS can hand a dead worker's work to the others, but cannot tell that it is dead. So each worker
holds a lock for as long as it lives, under a name that is never used again. The system releases
the lock however the process ends, and there is no clock to be wrong.

`hold` takes this worker's lock, and says whether it was held already.
"""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout

from tercel.storage import open_engine

# A machine that vanishes closes no connection. With these, the server notices in about a minute.
_SESSION = {"tcp_keepalives_idle": 30, "tcp_keepalives_interval": 10, "tcp_keepalives_count": 3}


class FileLocks:
    """Lock files, in a folder beside a SQLite database."""

    def __init__(self, database: Path, worker: str) -> None:
        self._folder = database.with_name(f"{database.name}-workers")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._own = self._lock(worker)

    def hold(self) -> bool:
        if self._own.is_locked:
            return True
        self._own.acquire()
        return False

    def is_gone(self, worker: str) -> bool:
        lock = self._lock(worker)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._remove(lock)
        return True

    def leave(self) -> None:
        self._remove(self._own)

    def _lock(self, worker: str) -> FileLock:
        return FileLock(self._folder / f"{_key(worker):x}", thread_local=False)

    def _remove(self, lock: FileLock) -> None:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


class AdvisoryLocks:
    """Advisory locks, each of which lasts as long as its connection."""

    def __init__(self, address: sa.URL, worker: str) -> None:
        self._engine = open_engine(address)
        self._key = _key(worker)
        self._connection: sa.Connection | None = None

    def hold(self) -> bool:
        if self._connection is not None:
            try:
                self._connection.exec_driver_sql("SELECT 1")
                return True
            except sa.exc.SQLAlchemyError:
                self.leave()
        connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        try:
            for name, value in _SESSION.items():
                connection.execute(sa.select(sa.func.set_config(name, str(value), False)))
            connection.execute(sa.select(sa.func.pg_advisory_lock(self._key)))
        except BaseException:
            connection.invalidate()
            raise
        self._connection = connection
        return False

    def is_gone(self, worker: str) -> bool:
        with self._engine.begin() as connection:
            taking = sa.select(sa.func.pg_try_advisory_xact_lock(_key(worker)))
            return bool(connection.scalar(taking))

    def leave(self) -> None:
        if self._connection is not None:
            self._connection.invalidate()  # Back in the pool, it would keep its lock.
            self._connection.close()
            self._connection = None
        self._engine.dispose()


Locks = FileLocks | AdvisoryLocks


def _key(worker: str) -> int:
    return int.from_bytes(hashlib.sha256(worker.encode()).digest()[:8]) >> 1
