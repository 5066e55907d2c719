"""Bringing a database up to date.

A migration is a file `_migrations/versions/NNNN_name.py` whose `revision` is its number. The
numbers are read from the names, so a database that is current opens without importing Alembic.
"""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from tercel.errors import StorageError

if TYPE_CHECKING:
    from tercel.storage._database import Database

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
