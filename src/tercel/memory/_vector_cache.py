"""One scope's vectors in this process, kept level with the database.

Every change to a node is stamped with the scope's revision, so whatever any process did since the
last look is one indexed query away.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.storage._memory import Scope
from tercel.storage._memory_nodes import Change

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
