"""What can go wrong with a database."""

from __future__ import annotations

from tercel.errors import TercelError


class StorageError(TercelError):
    """The database cannot be opened, read or written. The message never quotes stored text."""

    code = "E_STORAGE"
