"""What can go wrong with a database."""

from __future__ import annotations

import sqlite3

from tercel.errors import StorageError

DAMAGED = "stop tercel, then restore a backup, or move the database aside to start with a new one."
LOCKED = "another program is writing to it; end that one's transaction."
NOT_WRITABLE = (
    "let this user write to the file, its folder and its -wal and -shm files, "
    "or use another with --db or TERCEL_DATA."
)

_SQLITE_HINTS = {
    sqlite3.SQLITE_BUSY: LOCKED,
    sqlite3.SQLITE_CANTOPEN: NOT_WRITABLE,
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_FULL: "free some space on its disk.",
    sqlite3.SQLITE_IOERR: "check that its disk works, and has room.",
    sqlite3.SQLITE_NOTADB: f"check the path. If it is right, {DAMAGED}",
    sqlite3.SQLITE_READONLY: NOT_WRITABLE,
}


def explain(name: str, error: BaseException) -> StorageError:
    """What a driver's `error` means for the database `name`."""
    # Later lines are PostgreSQL's details, which may quote a row. So does sqlite3, of broken UTF-8.
    reason, quoting, _ = str(error).partition("\n")[0].partition(" with text ")
    hint = DAMAGED if quoting else _SQLITE_HINTS.get(sqlite_code(error))
    return StorageError(f"the database {name} failed: {reason.rstrip('.')}.", hint=hint)


def sqlite_code(error: BaseException) -> int:
    """The primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
