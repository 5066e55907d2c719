"""Search by meaning, which memory can do without.

A node is stored before it is encoded. If the encoder fails, or is changed for another, later
recalls make the vectors that are missing, a few at a time.

Each process caches the vectors of the scopes that it searches. Every change to a node is stamped
with the scope's revision, so whatever any process did since the last look is one query away.
"""

from __future__ import annotations

import heapq
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.errors import ModelLoadError, StorageError, TercelError
from tercel.messages import well_formed
from tercel.models import Encoder
from tercel.storage import Change, MemoryStore, Scope, batches, text_of
from tercel.tools import describe_exception

# Half precision moves a cosine by less than 0.001.
STORED = np.dtype("<f2")

_GROWTH = 1.25
_DEAD = 0


@dataclass(frozen=True)
class Nearness:
    """The cosine between one query and each node. Nodes that are ruled out have -1."""

    keys: NDArray[np.int64]
    cosines: NDArray[np.float32]
    rows: Mapping[int, int]

    def top(self, count: int) -> list[int]:
        rows = np.arange(len(self.cosines))
        if count < len(rows):
            rows = np.argpartition(self.cosines, -count)[-count:]
        keys: list[int] = self.keys[rows[self.cosines[rows] > -1]].tolist()
        return keys

    def of(self, key: int) -> float | None:
        """`None` for a node that had no vector when the query was made."""
        row = self.rows.get(key, len(self.cosines))
        return float(self.cosines[row]) if row < len(self.cosines) else None


class VectorCache:
    """A node keeps its row for good, so a `Nearness` stays true while the cache moves on.

    Attributes:
        missing: the live nodes that have no vector from this encoder.
    """

    def __init__(self, encoder: str, width: int) -> None:
        self.width = width
        self.missing: set[int] = set()
        self._encoder = encoder
        self._scope = self._revision = 0
        self._rows: dict[int, int] = {}
        self._codes: dict[tuple[str, str | None], int] = {}
        self._keys = np.zeros(0, np.int64)
        self._labels = np.zeros(0, np.int32)
        self._matrix = np.zeros((0, width), np.float32)

    def __len__(self) -> int:
        return len(self._rows)

    def is_spent(self, scope: Scope) -> bool:
        """Whether most of its rows are dead, or the database was put back to an older state."""
        is_other = self._scope not in (0, scope.key) or scope.revision < self._revision
        return is_other or len(self) > 2 * scope.size

    def catch_up(self, scope: Scope) -> None:
        if scope.revision == self._revision:
            return
        self._reserve(scope.size)
        for changes in scope.nodes.changes(self._revision, self._encoder):
            self._apply(changes)
        self._scope, self._revision = scope.key, scope.revision

    def compare(
        self, vector: NDArray[np.float32], kind: str | None, project: str | None
    ) -> Nearness:
        # Not `@`: the threads of BLAS go on spinning, on the cores that the model is about to use.
        cosines = np.vecdot(self._matrix[: len(self)], vector)
        is_allowed = np.zeros(len(self._codes) + 1, bool)
        for (its_kind, its_project), code in self._codes.items():
            is_allowed[code] = kind in (None, its_kind) and project in (None, its_project)
        cosines[~is_allowed[self._labels[: len(self)]]] = -1
        return Nearness(self._keys, cosines, self._rows)

    def _apply(self, changes: Sequence[Change]) -> None:
        rows, vectors = [], []
        self._reserve(len(self) + sum(c.is_live and c.key not in self._rows for c in changes))
        for key, is_live, kind, project, vector in changes:
            self.missing.discard(key)
            if not is_live:
                if (row := self._rows.get(key)) is not None:
                    self._labels[row], self._matrix[row] = _DEAD, 0
            elif vector is None or len(vector) != self.width * STORED.itemsize:
                self.missing.add(key)
            else:
                row = self._rows.setdefault(key, len(self))
                self._keys[row] = key
                self._labels[row] = self._codes.setdefault((kind, project), len(self._codes) + 1)
                rows.append(row)
                vectors.append(vector)
        self._matrix[rows] = np.frombuffer(b"".join(vectors), STORED).reshape(-1, self.width)

    def _reserve(self, rows: int) -> None:
        if rows > len(self._keys):
            size = int(rows * _GROWTH)
            self._keys, self._labels = _grown(self._keys, size), _grown(self._labels, size)
            self._matrix = _grown(self._matrix, size)


def _grown(array: NDArray[Any], size: int) -> NDArray[Any]:
    grown = np.zeros((size, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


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
        with self._store.write(name, durable=False) as scope:  # A lost one is made again.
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
