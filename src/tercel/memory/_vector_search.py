"""Search by meaning, which memory can do without.

A node is stored before it is encoded. If the encoder fails, or is changed for another, later
recalls make the vectors that are missing, a few at a time.
"""

from __future__ import annotations

import heapq
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tercel.errors import ModelLoadError, StorageError, TercelError
from tercel.memory._terms import text_of
from tercel.memory._vector_cache import STORED, Nearness, VectorCache
from tercel.messages import well_formed
from tercel.models import Encoder
from tercel.storage._memory import MemoryStore
from tercel.storage._memory_nodes import batches
from tercel.tools._render import describe_exception

_RETRY_SECONDS = 60
_MADE_PER_RECALL = 64
_MADE_PER_WRITE = 1000
_MAX_CACHED_SCOPES = 1000
_MAX_CACHED_VECTORS = 250_000

_log = logging.getLogger("tercel")


class VectorSearch:
    def __init__(self, store: MemoryStore, encoder: Encoder) -> None:
        self._store = store
        self._encoder = encoder
        self._caches: OrderedDict[str, VectorCache] = OrderedDict()
        self._lock = threading.Lock()
        self._failure = ""
        self._retry_at = 0.0
        self._behind: set[str] = set()

    def compare(
        self, scope: str, query: str, kind: str | None, project: str | None
    ) -> tuple[Nearness | None, str | None]:
        """Each node's nearness to `query`, and a warning if some or all have none."""
        try:
            (vector,) = self._encode([query])
        except ModelLoadError as error:
            return None, error.message
        with self._lock:
            cache = self._current(scope, len(vector))
            latest = heapq.nlargest(_MADE_PER_RECALL, cache.missing)
            if not latest:
                return cache.compare(vector, kind, project), None
        with suppress(ModelLoadError, StorageError):  # One who may only read can still recall.
            self._make(scope, latest)
        with self._lock:
            cache = self._current(scope, len(vector))
            return cache.compare(vector, kind, project), self._warn_of(scope, cache)

    def add(self, scope: str, texts: Mapping[int, str]) -> None:
        """Encode nodes that were just stored. A failure is no loss, so it is only a warning."""
        try:
            for keys in batches(texts, _MADE_PER_WRITE):
                self._save(scope, {key: texts[key] for key in keys})
        except ModelLoadError:
            pass
        except StorageError as error:
            _log.warning("the memory is stored, but not yet its vector: %s", error.message)

    def complete(self, scope: str) -> int:
        """Make every missing vector, and return how many that was. Raises if the encoder fails."""
        self._retry_at = 0.0
        (probe,) = self._encode(["a"])
        with self._lock:
            missing = sorted(self._current(scope, len(probe)).missing)
        for keys in batches(missing, _MADE_PER_WRITE):
            self._make(scope, keys)
        return len(missing)

    def drop(self, scope: str | None = None) -> None:
        """Let go of one scope's vectors, or of all."""
        with self._lock:
            for name in list(self._caches) if scope is None else [scope]:
                self._caches.pop(name, None)

    def _current(self, name: str, width: int) -> VectorCache:
        cache = self._caches.pop(name, None)
        with self._store.read(name) as scope:
            if cache is None or cache.width != width or cache.is_spent(scope):
                cache = VectorCache(self._encoder.name, width)
            cache.catch_up(scope)
        held = len(cache) + sum(map(len, self._caches.values()))
        while self._caches and (
            held > _MAX_CACHED_VECTORS or len(self._caches) >= _MAX_CACHED_SCOPES
        ):
            held -= len(self._caches.popitem(last=False)[1])
        self._caches[name] = cache
        return cache

    def _make(self, name: str, keys: Collection[int]) -> None:
        with self._store.read(name) as scope:
            texts = {key: text_of(row.data) for key, row in scope.nodes.live(keys).items()}
        if texts:
            self._save(name, texts)

    def _save(self, name: str, texts: Mapping[int, str]) -> None:
        vectors = self._encode(list(texts.values())).astype(STORED)
        by_key = {key: vector.tobytes() for key, vector in zip(texts, vectors, strict=True)}
        with self._store.write(name) as scope:
            scope.nodes.set_vectors(self._encoder.name, by_key)

    def _encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        # Each try at a hub that cannot be reached may take many seconds.
        if time.monotonic() < self._retry_at:
            raise ModelLoadError(self._failure)
        try:
            vectors = np.asarray(self._encoder.encode(list(map(well_formed, texts))), np.float32)
            if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
                raise ValueError("it did not give one vector for each text")
        except Exception as error:  # An encoder may be anybody's code.
            reason = error.message if isinstance(error, TercelError) else describe_exception(error)
            self._failure = f"memory is searched by words alone, as the encoder failed: {reason}"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            _log.warning("%s", self._failure)
            raise ModelLoadError(self._failure, hint=getattr(error, "hint", None)) from error
        return vectors

    def _warn_of(self, scope: str, cache: VectorCache) -> str | None:
        if not cache.missing:
            return None
        warning = (
            f"{len(cache.missing)} memories have no vector from {self._encoder.name} yet, and are "
            'found by words alone; "tercel memory reindex" makes them all.'
        )
        if scope not in self._behind:
            self._behind.add(scope)
            _log.warning("%s", warning)
        return warning
