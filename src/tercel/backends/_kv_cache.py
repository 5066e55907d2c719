"""The tuned engine's KV caches: several prompts' keys and values, kept at once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tercel.models import Architecture, Floats

# Attention reads all the room that there is, and changing it is a copy.
_ROOM_STEP = 64
_MAX_SPARE_ROOM = 192
_MAX_CACHES = 4
_MAX_IDLE_BYTES = 400 << 20
# Cutting back fewer tokens of a stable prefix than this costs less than another cache.
_WORTH_KEEPING_TOKENS = 16


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two sequences share at their start."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


class KVCache:
    """The keys and values of `tokens`, the first `stable` of which later prompts will share."""

    def __init__(self, shape: Architecture) -> None:
        self.tokens: list[int] = []
        self.stable = 0
        # An array for each layer's keys and for its values, so a copy takes little extra memory.
        self._arrays = [np.zeros((1, shape.kv_heads, 0, shape.head), np.float32)] * 2 * shape.layers

    @property
    def room(self) -> int:
        return int(self._arrays[0].shape[2])

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def cut(self, length: int) -> None:
        del self.tokens[length:]
        self.stable = min(self.stable, length)

    def reserve(self, length: int) -> None:
        """Have room for `length` tokens, and not much more."""
        # Every array is looked at, since Ctrl-C may have come between two of them.
        if not all(array.shape[2] == self.room for array in self._arrays) or not (
            length <= self.room <= length + _MAX_SPARE_ROOM
        ):
            self._fill_from(self, len(self.tokens), length)

    def copy_from(self, other: KVCache, length: int) -> None:
        self._fill_from(other, length, length)
        self.tokens = other.tokens[:length]

    def write(self, layer: int, start: int, keys: Floats, values: Floats) -> list[Floats]:
        """Put in new keys and values, given by token, and return the layer's, by head."""
        held = self._arrays[2 * layer : 2 * layer + 2]
        for array, new in zip(held, (keys, values), strict=True):
            array[0, :, start : start + len(new)] = new.swapaxes(0, 1)
        return held

    def save(self, path: Path, length: int) -> None:
        """Write the first `length` tokens' keys and values, and nothing of those after them."""
        with path.open("wb") as file:
            for array in self._arrays:
                file.write(np.ascontiguousarray(array[:, :, :length]).data)

    def load(self, path: Path, tokens: Sequence[int]) -> bool:
        """Take the keys and values of `tokens` from a file, unless it has another number."""
        self.cut(0)
        self.reserve(len(tokens))
        parts = [array[:, :, : len(tokens)] for array in self._arrays]
        if path.stat().st_size != sum(part.nbytes for part in parts):
            return False
        with path.open("rb") as file:
            for part in parts:
                part[:] = np.fromfile(file, np.float32, part.size).reshape(part.shape)
        self.tokens = list(tokens)
        return True

    def _fill_from(self, source: KVCache, length: int, room: int) -> None:
        room += -room % _ROOM_STEP
        for index, old in enumerate(source._arrays):
            new = np.zeros((*old.shape[:2], room, old.shape[3]), np.float32)
            new[:, :, :length] = old[:, :, :length]
            self._arrays[index] = new


class KVCaches:
    """A few caches, so that one prompt does not push out another's prefix."""

    def __init__(self, shape: Architecture) -> None:
        self._shape = shape
        self._caches = [KVCache(shape)]  # The most recently used is last.

    def held(self, tokens: Sequence[int]) -> int:
        """How much of `tokens` need not be read."""
        return max(shared_length(cache.tokens, tokens) for cache in self._caches)

    def take(self, tokens: Sequence[int]) -> KVCache:
        """A cache that holds as much of `tokens` as any, and whose other tokens may be lost."""
        # Of equals, the one that has least to lose.
        best = max(self._caches, key=lambda c: (shared_length(c.tokens, tokens), -c.stable))
        shared = shared_length(best.tokens, tokens)
        if best.stable - shared >= _WORTH_KEEPING_TOKENS:
            source, best = best, KVCache(self._shape)
            best.copy_from(source, shared)
        idle = [cache for cache in self._caches if cache is not best]
        while len(idle) >= _MAX_CACHES or sum(c.size_bytes for c in idle) > _MAX_IDLE_BYTES:
            del idle[0]
        self._caches = [*idle, best]
        return best
