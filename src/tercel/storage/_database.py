"""One database, opened, brought up to date, and shared between threads.

A migration is a file `_migrations/versions/NNNN_name.py` whose `revision` is its number. The
numbers are read from the names, so a database that is current opens without importing Alembic.
"""

from __future__ import annotations

import logging
import math
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy import exc

from tercel._settings import needs_extra, require_type
from tercel.errors import StorageError, TercelConfigError

DatabaseLike = str | os.PathLike[str] | None

_BUSY_SECONDS = 30
_POOL_SIZE = 8
_POSTGRESQL_DEFAULTS = {
    "client_encoding": "utf8",
    "connect_timeout": "10",
    # By the system's defaults, a server that vanishes without a word is missed after two hours.
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_FORMS = "write sqlite:///FILE, postgresql://USER@HOST/NAME, or the path of a file."
_CLOCKS = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
}


class Database:
    """Opens `url`, and migrates it to this version of tercel. Many processes may do so at once.

    Args:
        url: a SQLAlchemy URL for SQLite or PostgreSQL, or the path of a SQLite file. `None` is
            `tercel.db` in `TERCEL_DATA`, or else in the user's data folder.

    Attributes:
        name: the URL without its secrets, for people to read.
        dialect: `sqlite` or `postgresql`.
        now: the database's clock, in seconds since 1970, as SQL. Machines' own clocks differ.
        has_failed: set by each failure, for whoever then finds the database well to clear.
    """

    def __init__(self, url: DatabaseLike = None) -> None:
        require_type("the database", url, str | os.PathLike | None, "a URL or a path")
        address = read_url(url)
        self.dialect = address.get_backend_name()
        self.name = address.set(query={}).render_as_string()
        self.now = sa.literal_column(_CLOCKS[self.dialect], sa.Double)
        self.has_failed = False
        self._is_file = self.dialect == "sqlite" and not is_in_memory(address)
        # SQLite's own way to wait for its one writer is to sleep and try again.
        self._writing = threading.Lock()
        self._reading = self._writing if is_in_memory(address) else nullcontext()
        self._syncing = threading.Lock()
        self._syncs_begun = self._syncs_done = 0
        self._engine = open_engine(address)
        self._scrubber = Scrubber(self)
        try:
            migrate(self)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection for queries. Each one sees all that was committed before it."""
        with self._explaining(), self._reading, self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write(
        self, *, wait_seconds: float | None = None, durable: bool = True
    ) -> Iterator[sa.Connection]:
        """A transaction, committed when the block ends. Blocks must not be nested.

        Args:
            wait_seconds: how long to wait for SQLite's other writers; 30 by default.
            durable: wait for the disk, as PostgreSQL always does. Any commit outlives the
                process, but only such a one, and those before it, are sure to outlive a power cut.
        """
        if self.dialect == "postgresql":
            with self._explaining(), self._engine.begin() as connection:
                yield connection
            return
        with self._as_writer(wait_seconds) as connection, connection.begin():
            # One that starts as a reader fails at once if another process writes first.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
        if durable:
            self.sync()

    def sync(self) -> None:
        """Return once all that has been committed is on the disk.

        With `synchronous = FULL`, SQLite would sync while it holds its one write lock, so every
        writer would wait for the syncs of all before it. Here, all who wait share the next one.
        """
        if not self._is_file:
            return
        needed = self._syncs_begun + 1  # One that is under way may have missed our commit.
        with self._syncing:
            if self._syncs_done < needed:
                self._syncs_begun += 1
                try:
                    _sync_log(self._engine.url)
                except OSError as error:
                    self.has_failed = True
                    message = f"the database {self.name} failed: {error.strerror}."
                    raise StorageError(message, hint=_SQLITE_HINTS[sqlite3.SQLITE_IOERR]) from error
                self._syncs_done = self._syncs_begun

    def rebuild(self, max_bytes: float = math.inf) -> bool:
        """Write a SQLite file anew, by way of its log; false if it is over `max_bytes`.

        `secure_delete` is not enough: copies of rows stay behind in pages that were split.
        Writers wait.
        """
        if self._is_file:
            with self._as_writer() as connection:
                size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                if connection.exec_driver_sql(size).scalar_one() > max_bytes:
                    return False
                connection.exec_driver_sql("VACUUM")
        return True

    def empty_log(self, wait_seconds: float = _BUSY_SECONDS) -> bool:
        """Empty a SQLite file's log, which has old pages; false if another connection keeps it."""
        if not self._is_file:
            return True
        with self._as_writer() as connection:  # The wait is for readers, not for our own writers.
            _set_patience(connection.connection, wait_seconds)
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]

    def scrub_soon(self) -> None:
        """See to `rebuild` and `empty_log` after a deletion, without waiting for any reader."""
        if self._is_file:
            self._scrubber.request()

    def close(self) -> None:
        """Close the connections. A later use opens new ones."""
        self._scrubber.finish()
        if not is_in_memory(self._engine.url):  # Its connection is the database.
            self._engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _as_writer(self, wait_seconds: float | None = None) -> Iterator[sa.Connection]:
        """SQLite's one writer. The wait is one in all, or each in a queue would add its own."""
        patience = _BUSY_SECONDS if wait_seconds is None else wait_seconds
        deadline = time.monotonic() + patience
        if not self._writing.acquire(timeout=patience):
            self.has_failed = True
            raise StorageError(f"the database {self.name} is locked.", hint=LOCKED)
        try:
            with self._explaining(), self._engine.connect() as connection:
                driver = connection.connection
                driver.execute("PRAGMA synchronous = NORMAL")  # See `sync`.
                _set_patience(driver, deadline - time.monotonic())
                try:
                    yield connection
                finally:
                    if driver.is_valid:
                        _set_patience(driver, _BUSY_SECONDS)
        finally:
            self._writing.release()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (exc.DBAPIError, exc.TimeoutError, sqlite3.Error) as error:
            self.has_failed, cause = True, getattr(error, "orig", error)
            if self._is_file and sqlite_code(cause) == sqlite3.SQLITE_READONLY:
                self._engine.dispose()  # A connection stays read-only after its file no longer is.
            raise explain(self.name, cause) from error


def upsert(dialect: str, table: sa.Table) -> Any:
    """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def _sync_log(address: sa.URL) -> None:
    # SQLite has no lock on the log, which closing it would drop. It removes the log only after it
    # has moved all of it into the file, and synced that.
    path = Path(f"{Path(address.database or '').resolve()}-wal")
    with suppress(FileNotFoundError), path.open("r+b", buffering=0) as log:
        if sys.platform == "darwin":  # There, a plain sync stops at the disk's cache.
            import fcntl

            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(log, fcntl.F_FULLFSYNC)
                return
        os.fsync(log)


def _set_patience(driver: sa.PoolProxiedConnection, seconds: float) -> None:
    driver.execute(f"PRAGMA busy_timeout = {max(round(seconds * 1000), 0)}")


def read_url(url: DatabaseLike) -> sa.URL:
    text = os.fspath(data_dir() / "tercel.db" if url is None else url)
    if not text.strip():
        raise TercelConfigError("the database's URL is empty.", hint=_FORMS)
    if "://" not in text:
        return sa.URL.create("sqlite", database=text)
    try:
        address = sa.make_url(text.strip())
    except (exc.ArgumentError, ValueError):
        # It is not quoted: where it cannot be read, a password in it cannot be found.
        raise TercelConfigError("the database's URL cannot be read.", hint=_FORMS) from None
    kind = address.get_backend_name()
    if kind == "sqlite":
        return address.set(drivername="sqlite")
    if kind in ("postgres", "postgresql"):
        return address.set(drivername="postgresql+psycopg")
    raise TercelConfigError(f'tercel cannot store in "{kind}".', hint=_FORMS)


def data_dir() -> Path:
    if folder := os.environ.get("TERCEL_DATA", "").strip():
        return Path(folder)
    from platformdirs import user_data_path

    return user_data_path("tercel", appauthor=False)


def is_in_memory(address: sa.URL) -> bool:
    return address.drivername == "sqlite" and address.database in (None, "", ":memory:")


def open_engine(address: sa.URL) -> sa.Engine:
    """An engine with tercel's settings, and none of its tables. A new SQLite file is private."""
    if address.drivername == "sqlite":
        return _open_sqlite(address)
    with needs_extra("PostgreSQL", "postgres"):
        return sa.create_engine(
            address.set(query={**_POSTGRESQL_DEFAULTS, **address.query}),
            isolation_level="READ COMMITTED",
            hide_parameters=True,
            pool_pre_ping=True,
            pool_size=_POOL_SIZE,
        )


def _open_sqlite(address: sa.URL) -> sa.Engine:
    pooling: dict[str, Any] = {"poolclass": sa.StaticPool}
    if not is_in_memory(address):
        address = address.set(database=str(private_file(address.database or "")))
        pooling = {"pool_size": _POOL_SIZE, "max_overflow": -1, "pool_use_lifo": True}
    options = {"isolation_level": None, "check_same_thread": False, "timeout": _BUSY_SECONDS}
    engine = sa.create_engine(address, connect_args=options, hide_parameters=True, **pooling)
    sa.event.listen(engine, "connect", prepare_sqlite)
    if is_in_memory(address):
        sa.event.listen(engine, "handle_error", _keep_connection)
    return engine


def _keep_connection(context: sa.engine.ExceptionContext) -> None:
    """After Ctrl-C SQLAlchemy would drop the connection, which here is the database itself."""
    context.is_disconnect = False


def private_file(name: str) -> Path:
    """Make the file, if it is new, so that only its owner can read the conversations in it."""
    try:
        path = Path(name).expanduser().absolute()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
    except (OSError, ValueError, RuntimeError) as error:
        message = f"cannot make the database {name}: {error}."
        raise StorageError(message, hint=NOT_WRITABLE) from error
    return path


def prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # This one statement does not wait by itself.
            if sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the disk's cache.
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")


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


VERSION_TABLE = "tercel_version"

_FOLDER = Path(__file__).with_name("_migrations")
_POSTGRESQL_LOCK = int.from_bytes(b"tercel")
_alembic_lock = threading.Lock()  # Alembic keeps the running migration in module globals.


def migrate(database: Database) -> None:
    """Apply what is missing, all or nothing. Raises `StorageError` for a newer database."""
    with database.read() as connection:
        if _is_current(connection, database.name):
            return
    from alembic import command, config

    settings = config.Config()
    settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    with _alembic_lock, database.write() as connection:
        if database.dialect == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_LOCK)))
        if not _is_current(connection, database.name):
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")


def _is_current(connection: sa.Connection, name: str) -> bool:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return False
    found = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    known = sorted(file.name[:4] for file in _FOLDER.glob("versions/[0-9]*.py"))
    if found is not None and found not in known:
        raise StorageError(
            f"the database {name} was written by a newer tercel: its version is {found}, and "
            f"this one knows up to {known[-1]}.",
            hint="upgrade tercel, or use another database. Nothing was changed.",
        )
    return bool(found == known[-1])


_MIN_REST_SECONDS = 1.0
_REST_FACTOR = 20  # Writers wait during an attempt, so attempts get a small share of the time.
_READER_SECONDS = 0.05
_MAX_REBUILT_BYTES = 128 << 20  # Rebuilding much more could outlast the holds of running turns.

_log = logging.getLogger("tercel.storage")


class Scrubber:
    """Empties the log at once if it can, and rebuilds the file later, once for many deletions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._must_rebuild = False
        self._rest_seconds = _MIN_REST_SECONDS

    def request(self) -> None:
        with self._lock:
            with suppress(StorageError):  # The later attempt reports it.
                self._database.empty_log(0)
            self._must_rebuild = True
            self._schedule()

    def finish(self) -> None:
        """Make the attempt that is due now, and no more. With no turn running, any size will do."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._timer or self._must_rebuild:
                self._timer = None
                self._attempt(math.inf)

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(self._rest_seconds, self._run)
            self._timer.daemon = True
            self._timer.start()

    def _run(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():  # `finish` came first.
                return
            self._timer, started = None, time.monotonic()
            is_over = self._attempt(_MAX_REBUILT_BYTES)
            self._rest_seconds = max(_MIN_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))
            if not is_over:
                self._schedule()

    def _attempt(self, max_bytes: float) -> bool:
        """False if another connection was in the way."""
        database = self._database
        try:
            # While a reader keeps the log, each rebuild would only add a copy of the file to it.
            if not database.empty_log(_READER_SECONDS):
                return False
            if self._must_rebuild:
                self._must_rebuild = not database.rebuild(max_bytes)
            return database.empty_log(_READER_SECONDS)
        except StorageError as error:
            _log.warning("deleted text may remain on the disk: %s", error.message)
            return True
