"""The database that sessions and memory share: SQLite by default, or PostgreSQL."""

from tercel.storage._database import Database
from tercel.storage._errors import StorageError

__all__ = ["Database", "StorageError"]
