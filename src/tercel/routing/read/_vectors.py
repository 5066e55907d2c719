"""The vectors of texts that come back, such as tools' descriptions, in memory and on disk.

The file only saves time: whatever goes wrong with it, the texts are encoded again.
"""

from __future__ import annotations

import hashlib
import logging
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from tercel._runtime import holding
from tercel._settings import cache_dir
from tercel.models import Encoder

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

logger = logging.getLogger("tercel")

_FILE = "vectors.v1.sqlite"
_MAX_VECTORS = 50_000
# Fewer texts than this are encoded about as quickly as they are stored.
_MIN_FOR_DISK = 64

_memory: dict[bytes, NDArray[np.float32]] = {}
_lock = threading.Lock()


def encode_once(encoder: Encoder, texts: Sequence[str]) -> NDArray[np.float32]:
    import numpy as np

    keys = [
        hashlib.sha256(f"{encoder.name}\0{text}".encode(errors="replace")).digest()
        for text in texts
    ]
    with holding(_lock):
        if len(_memory) > _MAX_VECTORS:
            _memory.clear()
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in _memory}
        if use_disk := len(new) >= _MIN_FOR_DISK:
            # One text is encoded in any case, to know what a sound row of the file looks like.
            _load(list(new), len(encoder.encode(texts[:1])[0]))
            new = {key: text for key, text in new.items() if key not in _memory}
        if len(new) >= _MIN_FOR_DISK:
            logger.info("Indexing the tools; later runs will find them cached")
        if new:
            vectors = np.asarray(encoder.encode(list(new.values())), np.float32)
            _memory.update(zip(new, vectors, strict=True))
            if use_disk:
                _store(list(new))
        return np.stack([_memory[key] for key in keys])


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    cache_dir().mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(cache_dir() / _FILE)) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB)")
        yield connection


def _load(keys: Sequence[bytes], width: int) -> None:
    import numpy as np

    try:
        with _database() as database:
            for key in keys:
                for (data,) in database.execute("SELECT vector FROM vectors WHERE key = ?", (key,)):
                    if isinstance(data, bytes) and len(data) == 4 * width:
                        vector = np.frombuffer(data, np.float32)
                        if np.abs(vector).max() <= 1.001 and abs(vector @ vector - 1) < 0.01:
                            _memory[key] = vector
    except (OSError, sqlite3.OperationalError):
        pass  # Read-only or busy, which is no reason to throw the file away.
    except (sqlite3.DatabaseError, ValueError):
        with suppress(OSError):
            (cache_dir() / _FILE).unlink()


def _store(keys: Sequence[bytes]) -> None:
    with suppress(OSError, sqlite3.Error), _database() as database:
        rows = [(key, _memory[key].tobytes()) for key in keys]
        database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
        database.execute(
            "DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?",
            (_MAX_VECTORS,),
        )
