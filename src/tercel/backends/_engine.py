"""What the embedded backend asks of an engine, and the prefix cache that both engines use.

That cache is a bounded folder of engine states, each saved just after reading a prompt's stable
start. A file is named `KEY-CRC.v1`. The key covers the model, the engine and the text, so a file is
never valid for anything else; the checksum catches damage that the engine would load without
complaint. The cache only saves time: whatever goes wrong with it, the text is read again.
"""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercel._settings import cache_dir
from tercel.backends._base import Chunk, Request
from tercel.backends._llama import CAPABILITIES

logger = logging.getLogger("tercel")

# After these, a prefix is saved only when it comes again. A caller with new tools for every
# request would otherwise write 100 MB each time.
_EAGER_SAVES = 6
_MAX_REMEMBERED_MISSES = 10_000
_SUFFIX = ".v1"
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class EngineSettings:
    engine: str | None
    threads: int | None
    context: int
    gpu_layers: int | None
    prefix_cache_bytes: int


class Engine(ABC):
    """A loaded model. Hold `lock` over a run of requests that build on one another.

    Attributes:
        properties: the model's `chat_template`, `bos_token` and `eos_token`.
        adds_bos: `tokenize` puts the BOS token first.
    """

    capabilities = CAPABILITIES
    properties: dict[str, Any]
    adds_bos: bool

    def __init__(self, weights: Path, build: object, settings: EngineSettings) -> None:
        """`build` is whatever else a saved state depends on."""
        self.lock = threading.RLock()
        stat = weights.stat()
        identity = repr((weights, stat.st_size, stat.st_mtime_ns, build))
        cache = PrefixCache(cache_dir() / "prefixes", identity, settings.prefix_cache_bytes)
        self._disk = cache if cache.prepare() else None
        self._misses: deque[str] = deque(maxlen=_MAX_REMEMBERED_MISSES)

    @abstractmethod
    def tokenize(self, pieces: Sequence[str]) -> list[int]:
        """The tokens of a prompt, none of which spans two of its `pieces`."""

    @abstractmethod
    def generate(self, prompt: str, request: Request) -> Generator[Chunk, None, None]:
        """`Backend.generate`, for a prompt that has been rendered."""

    @abstractmethod
    def _holds(self, prefix: str) -> bool: ...

    @abstractmethod
    def _read_prefix(self, prefix: str) -> int:
        """Bring `prefix` into the KV cache, and return how many tokens had to be read."""

    @abstractmethod
    def _save(self, prefix: str, path: Path) -> bool:
        """Write the state of `prefix`, which was just read, and say whether that worked."""

    @abstractmethod
    def _restore(self, prefix: str, path: Path) -> bool: ...

    def _warm(self, request: Request) -> int:
        """Take what the disk has of the prefixes, and save the rest. Return the tokens read."""
        if (disk := self._disk) is None:
            return 0
        missing: list[str] = []
        for prefix in reversed(request.prefixes):
            if self._holds(prefix) or disk.restore(prefix, self._restore):
                break
            missing.insert(0, prefix)
        tokens_read = 0
        for prefix in missing:
            if prefix not in request.private and self._worth_saving(disk.key(prefix)):
                if not tokens_read:
                    logger.info("Reading the start of the prompt, to cache it for later runs")
                tokens_read += self._read_prefix(prefix)
                disk.save(prefix, self._save)
        return tokens_read

    def _worth_saving(self, key: str) -> bool:
        if key in self._misses:
            return True
        self._misses.append(key)
        return len(self._misses) <= _EAGER_SAVES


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
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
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
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It may have been cleared.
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
