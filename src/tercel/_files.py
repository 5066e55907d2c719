"""Writing users' files: privately, since they hold requests, and so that a failure spares them."""

from __future__ import annotations

import errno
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tercel.errors import StorageError, TercelConfigError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def private(path: str, flags: int) -> int:
    """An `opener` for `open`, under which only its owner can read a new file."""
    return os.open(path, flags, 0o600)


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, by one that only its owner can read, or leave it as it was."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_bytes(content)
            return
        target = path.resolve()
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with open(partial, "wb", opener=private) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # Some file systems tell only now that they are full.
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def json_lines(values: Iterable[object], indent: int | None = None) -> bytes:
    text = "".join(json.dumps(one, ensure_ascii=False, indent=indent) + "\n" for one in values)
    return text.encode(errors="backslashreplace")  # A lone surrogate gets JSON's escape for it.


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write `path`. A full disk is no mistake of the caller's."""
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}."
        if error.errno in _NO_ROOM:
            hint = "free some space, or name a file on another disk."
            raise StorageError(message, hint=hint) from error
        raise TercelConfigError(message) from error
