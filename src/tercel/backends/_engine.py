"""What the embedded backend asks of an engine. `_loading` chooses and starts one."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercel._settings import cache_dir
from tercel.backends._base import Chunk, Request
from tercel.backends._llama import CAPABILITIES
from tercel.backends._prefix_cache import PrefixCache

logger = logging.getLogger("tercel")

# A caller with new tools for every request would otherwise write 100 MB each time.
_EAGER_SAVES = 6
_MAX_REMEMBERED_MISSES = 10_000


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
        self._misses: Counter[str] = Counter()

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
        if len(self._misses) >= _MAX_REMEMBERED_MISSES:
            self._misses = Counter(dict(self._misses.most_common(_EAGER_SAVES)))
        self._misses[key] += 1
        return len(self._misses) <= _EAGER_SAVES or self._misses[key] > 1
