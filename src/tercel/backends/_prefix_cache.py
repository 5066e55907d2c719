"""A bounded folder of engine states, each saved just after reading a prompt's stable start.

A file is named `KEY-CRC.v1`. The key covers the model, the engine and the text, so a file is
never valid for anything else; the checksum catches damage that the engine would load without
complaint. The cache only saves time: whatever goes wrong with it, the text is read again.
"""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("tercel")

_SUFFIX = ".v1"
_ABANDONED_SECONDS = 3600


class PrefixCache:
    def __init__(self, folder: Path, identity: str, max_bytes: int) -> None:
        self.folder = folder
        self._identity = identity
        self._max_bytes = max_bytes
        self._verified: set[str] = set()
        self._has_warned = False

    def prepare(self) -> bool:
        """Make the folder, bring it within the bound, and say whether the cache can be used."""
        if not self._max_bytes:
            return False
        try:
            self._make_folder()
        except OSError as error:
            self._warn(error.strerror)
            return False
        with suppress(OSError):  # A read-only cache can still be restored from.
            self._evict()
        return True

    def key(self, text: str) -> str:
        data = f"{self._identity}\0{text}".encode(errors="surrogatepass")
        return hashlib.sha256(data).hexdigest()[:32]

    def restore(self, text: str, load: Callable[[str, Path], bool]) -> bool:
        """Hand `text` and its file to `load`. A file that fails is deleted."""
        for path in self.folder.glob(f"{self.key(text)}-*{_SUFFIX}"):
            with suppress(OSError):
                intact = path.name in self._verified or path.stem.endswith(_checksum(path))
                if intact and load(text, path):
                    self._verified.add(path.name)
                    with suppress(OSError):
                        os.utime(path)
                    return True
                path.unlink()
        return False

    def save(self, text: str, write: Callable[[str, Path], bool]) -> None:
        """Have `write` fill a file with the state of `text`, then publish it whole."""
        partial = self.folder / f"{secrets.token_hex(8)}.partial"
        try:
            self._make_folder()  # Caches get cleared under running programs.
            partial.touch(0o600)
            if not write(text, partial):
                self._warn("it is full or read-only")
            elif partial.stat().st_size <= self._max_bytes:
                name = f"{self.key(text)}-{_checksum(partial)}{_SUFFIX}"
                partial.replace(self.folder / name)
                self._verified.add(name)
                self._evict()
        except OSError as error:
            self._warn(error.strerror)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _warn(self, reason: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "prompts cannot be cached in %s, so each start is slower: %s."
            logger.warning(message, self.folder, reason)

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _evict(self) -> None:
        files = []
        for path in filter(Path.is_file, self.folder.iterdir()):
            with suppress(FileNotFoundError):  # Another process may be evicting too.
                files.append((path.stat(), path))
        total = 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if path.suffix == ".partial":
                stale = time.time() - stat.st_mtime > _ABANDONED_SECONDS
            else:
                total += stat.st_size
                stale = total > self._max_bytes
            if stale:
                with suppress(OSError):  # Windows keeps a file that another process is reading.
                    path.unlink()


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
