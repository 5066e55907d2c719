"""One database, opened, brought up to date, and shared between threads.

A new one is made from `_tables.py`. A migration is a file `_migrations/versions/NNNN_name.py`,
whose number is read from its name, so a database that is current opens without importing Alembic.
"""

from __future__ import annotations

import logging
import math
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy import exc

from tercel._settings import needs_extra, require_type, user_path
from tercel.errors import StorageError, TercelConfigError
from tercel.storage._tables import DAMAGED, FULL_TEXT, metadata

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
_LOCKED = "another program is writing to it; end that one's transaction."
NOT_WRITABLE = (
    "let this user write to the file, its folder and its -wal and -shm files, "
    "or use another with --db or TERCEL_DATA."
)
_SQLITE_HINTS = {
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_CANTOPEN: NOT_WRITABLE,
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_FULL: "free some space on its disk.",
    sqlite3.SQLITE_IOERR: "check that its disk works, and has room.",
    sqlite3.SQLITE_NOTADB: f"check the path. If it is right, {DAMAGED}",
    sqlite3.SQLITE_READONLY: NOT_WRITABLE,
}

VERSION_TABLE = "tercel_version"
_FOLDER = Path(__file__).with_name("_migrations")
_POSTGRESQL_LOCK = int.from_bytes(b"tercel")
_alembic_lock = threading.Lock()  # Alembic keeps the running migration in module globals.

_MIN_REST_SECONDS = 1.0
_REST_FACTOR = 20  # Writers wait during a scrub, so scrubs get a small share of the time.
_READER_SECONDS = 0.05
_MAX_REBUILT_BYTES = 128 << 20  # Rebuilding much more could outlast the holds of running turns.

log = logging.getLogger("tercel.storage")


class Connections:
    """Reads and writes of a database, whatever its tables. Each failure is a `StorageError`.

    Args:
        url: a SQLAlchemy URL for SQLite or PostgreSQL, or the path of a SQLite file. `None` is
            `tercel.db` in `TERCEL_DATA`, or else in the user's data folder.

    Attributes:
        name: the URL without its secrets, for people to read.
        dialect: `sqlite` or `postgresql`.
        is_file: it is SQLite, and not in memory. Only then can it be rebuilt, or its log emptied.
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
        self.is_file = self.dialect == "sqlite" and not is_in_memory(address)
        # SQLite's own way to wait for its one writer is to sleep and try again.
        self._writing = threading.Lock()
        self._reading = self._writing if is_in_memory(address) else nullcontext()
        self._syncing = threading.Lock()
        self._syncs_begun = self._syncs_done = 0
        self.engine = open_engine(address)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection for queries. Each one sees all that was committed before it."""
        with self._explaining(), self._reading, self.engine.connect() as connection:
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
            with self._explaining(), self.engine.begin() as connection:
                yield connection
            return
        with self._as_writer(wait_seconds) as connection, connection.begin():
            # One that starts as a reader fails at once if another process writes first.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
        if durable:
            self.sync()

    def rows(self, query: sa.Executable, values: dict[str, Any] | None = None) -> Sequence[Any]:
        """All that one query finds."""
        with self.read() as connection:
            return connection.execute(query, values).all()

    def change(self, statement: sa.Executable, *, durable: bool = True) -> int:
        """Commit one statement, and return how many rows it wrote."""
        with self.write(durable=durable) as connection:
            return connection.execute(statement.execution_options(preserve_rowcount=True)).rowcount

    def sync(self) -> None:
        """Return once all that has been committed is on the disk.

        With `synchronous = FULL`, SQLite would sync while it holds its one write lock, so every
        writer would wait for the syncs of all before it. Here, all who wait share the next one.
        """
        if not self.is_file:
            return
        needed = self._syncs_begun + 1  # One that is under way may have missed our commit.
        with self._syncing:
            if self._syncs_done < needed:
                self._syncs_begun += 1
                try:
                    _sync_log(self.engine.url)
                except OSError as error:
                    self.has_failed = True
                    message = f"the database {self.name} failed: {error.strerror}."
                    raise StorageError(message, hint=_SQLITE_HINTS[sqlite3.SQLITE_IOERR]) from error
                self._syncs_done = self._syncs_begun

    def close(self) -> None:
        """Close the connections. A later use opens new ones."""
        if not is_in_memory(self.engine.url):  # Its connection is the database.
            self.engine.dispose()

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
            raise StorageError(f"the database {self.name} is locked.", hint=_LOCKED)
        try:
            with self._explaining(), self.engine.connect() as connection:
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
            if self.is_file and _sqlite_code(cause) == sqlite3.SQLITE_READONLY:
                self.engine.dispose()  # A connection stays read-only after its file no longer is.
            # PostgreSQL's later lines may quote a row. So does sqlite3, of broken UTF-8.
            reason, quoting, _ = str(cause).partition("\n")[0].partition(" with text ")
            hint = DAMAGED if quoting else _SQLITE_HINTS.get(_sqlite_code(cause))
            message = f"the database {self.name} failed: {reason.rstrip('.')}."
            raise StorageError(message, hint=hint) from error


class Database(Connections):
    """Opens `url`, and migrates it to this version of tercel. Many processes may do so at once."""

    def __init__(self, url: DatabaseLike = None) -> None:
        super().__init__(url)
        self._scrubbing = threading.Lock()
        self._timer: threading.Timer | None = None
        self._must_rebuild, self._rest_seconds = False, _MIN_REST_SECONDS
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def rebuild(self, max_bytes: float = math.inf) -> bool:
        """Write a SQLite file anew, by way of its log; false if it is over `max_bytes`.

        `secure_delete` is not enough: copies of rows stay behind in pages that were split.
        Writers wait.
        """
        with self._as_writer() as connection:
            size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            if connection.exec_driver_sql(size).scalar_one() > max_bytes:
                return False
            connection.exec_driver_sql("VACUUM")
        return True

    def empty_log(self, wait_seconds: float = _BUSY_SECONDS) -> bool:
        """Empty a SQLite file's log, which has old pages; false if another connection keeps it."""
        with self._as_writer() as connection:  # The wait is for readers, not for our own writers.
            _set_patience(connection.connection, wait_seconds)
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]

    def scrub_soon(self) -> None:
        """After a deletion, empty the log if no reader keeps it, and rebuild the file later."""
        if self.is_file:
            with self._scrubbing:
                with suppress(StorageError):  # The later attempt reports it.
                    self.empty_log(0)
                self._must_rebuild = True
                self._schedule()

    def close(self) -> None:
        """Make the scrub that is due, at any size since no turn runs, and close the connections."""
        with self._scrubbing:
            if self._timer:
                self._timer.cancel()
            if self._timer or self._must_rebuild:
                self._timer = None
                self._scrub(math.inf)
        super().close()

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(self._rest_seconds, self._scrub_on_time)
            self._timer.daemon = True
            self._timer.start()

    def _scrub_on_time(self) -> None:
        with self._scrubbing:
            if self._timer is not threading.current_thread():  # `close` came first.
                return
            self._timer, started = None, time.monotonic()
            is_over = self._scrub(_MAX_REBUILT_BYTES)
            self._rest_seconds = max(_MIN_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))
            if not is_over:
                self._schedule()

    def _scrub(self, max_bytes: float) -> bool:
        """False if another connection was in the way."""
        try:
            # While a reader keeps the log, each rebuild would only add a copy of the file to it.
            if not self.empty_log(_READER_SECONDS):
                return False
            self._must_rebuild = self._must_rebuild and not self.rebuild(max_bytes)
            return self.empty_log(_READER_SECONDS)
        except StorageError as error:
            log.warning("deleted text may remain on the disk: %s", error.message)
            return True

    def _migrate(self) -> None:
        """Apply what is missing, all or nothing."""
        latest = max(file.name[:4] for file in _FOLDER.glob("versions/[0-9]*.py"))
        with self.read() as connection:
            if self._version(connection, latest) == latest:
                return
        from alembic import command, config

        with _alembic_lock, self.write() as connection:
            if self.dialect == "postgresql":
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_LOCK)))
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
            if self._version(connection, latest):
                command.upgrade(settings, "head")
                return
            metadata.create_all(connection, checkfirst=False)
            for statement in FULL_TEXT[self.dialect]:
                connection.exec_driver_sql(statement)
            command.stamp(settings, "head")

    def _version(self, connection: sa.Connection, latest: str) -> str | None:
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return None
        found: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if found and found > latest:
            raise StorageError(
                f"the database {self.name} was written by a newer tercel: its version is {found}, "
                f"and this one knows up to {latest}.",
                hint="upgrade tercel, or use another database. Nothing was changed.",
            )
        return found


def upsert(
    dialect: str,
    table: sa.Table,
    *,
    replace: Sequence[str] = (),
    add: Sequence[str] = (),
    **conflict: Any,
) -> Any:
    """An INSERT. Where the row is there already, some columns are `replace`d or `add`ed to.

    `conflict` may have the `index_elements`, by default the primary key, and a `where`.
    """
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    changes = {name: insert.excluded[name] for name in replace}
    changes |= {name: table.c[name] + insert.excluded[name] for name in add}
    conflict.setdefault("index_elements", list(table.primary_key))
    return insert.on_conflict_do_update(set_=changes, **conflict)


def _sync_log(address: sa.URL) -> None:
    # SQLite has no lock on the log, which closing it would drop. It removes the log only after it
    # has moved all of it into the file, and synced that.
    path = Path(f"{Path(address.database or '').resolve()}-wal")
    with suppress(FileNotFoundError), path.open("r+b", buffering=0) as wal:
        if sys.platform == "darwin":  # There, a plain sync stops at the disk's cache.
            import fcntl

            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(wal, fcntl.F_FULLFSYNC)
                return
        os.fsync(wal)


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
        return user_path(folder)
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
    if is_in_memory(address):  # After Ctrl-C, SQLAlchemy would drop what is the database itself.
        sa.event.listen(
            engine, "handle_error", lambda fault: setattr(fault, "is_disconnect", False)
        )
    return engine


def private_file(name: str) -> Path:
    """Make the file, if it is new, so that only its owner can read the conversations in it."""
    try:
        path = user_path(name).absolute()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
    except (OSError, ValueError) as error:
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
            if _sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the disk's cache.
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")


def _sqlite_code(error: BaseException) -> int:
    """The primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
