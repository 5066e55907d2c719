"""The tuned engine's weights: 8 bits each, with a scale for each row.

The engine multiplies them by activations that it rounds to 8 bits too, with a scale for each
token. A few channels of an activation are far larger than the rest, and rounding beside them would
wipe the rest out. So both sides are first turned by one orthogonal matrix, which leaves their
product as it was and spreads each large channel over all of them.

The file is the arrays of `_layout` one after another, so it is used in place, through a map. A
matrix is stored by columns, as the kernels take it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tercel.models._checkpoint import Architecture, Tensor

Floats = NDArray[np.float32]

ZERO_POINT = 128
"""What the engine adds to each activation, since the CPU's dot product takes one unsigned side."""

_ALIGNMENT = 64
_VALUES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Rotation:
    """Signs, then the Kronecker product of two small matrices, which is cheap to apply."""

    signs: Floats
    left: Floats
    right: Floats

    def apply(self, rows: Floats) -> Floats:
        return self._mix(rows * self.signs)

    def undo(self, rows: Floats) -> Floats:
        return self._mix(rows) * self.signs  # Each matrix is its own inverse.

    def _mix(self, rows: Floats) -> Floats:
        turned = rows.reshape(-1, len(self.right)) @ self.right
        return (self.left @ turned.reshape(len(rows), len(self.left), -1)).reshape(rows.shape)


@cache
def rotation(width: int) -> Rotation:
    small = max(size for size in range(1, math.isqrt(width) + 1) if width % size == 0)
    # Scrambled signs keep a vector with a common offset from gathering in one channel.
    bits = (np.arange(width, dtype=np.uint64) ** 2 * 2654435761 >> 16) & 1
    return Rotation(1 - 2 * bits.astype(np.float32), _hartley(small), _hartley(width // small))


def _hartley(size: int) -> Floats:
    """An orthogonal matrix of any size, none of whose entries is large."""
    angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size))
    matrix: Floats = ((np.cos(angles) + np.sin(angles)) / math.sqrt(size)).astype(np.float32)
    return matrix


@dataclass(frozen=True)
class Int8Model:
    """A converted model's settings. `special` has the ids of tokens by role, such as `bos`."""

    architecture: Architecture
    chat_template: str | None
    special: Mapping[str, int]
    adds_bos: bool

    @classmethod
    def read(cls, path: Path) -> Int8Model:
        fields = json.loads(path.read_bytes())
        return cls(**fields | {"architecture": Architecture(**fields["architecture"])})

    def arrays(self, path: Path) -> dict[str, NDArray[Any]]:
        """Map the file. A matrix `NAME` comes with `NAME.scale` and `NAME.offset`, by row."""
        # Copy on write, since OpenVINO shares only memory that is writable. Nothing writes to it.
        data, start, arrays = np.asarray(np.memmap(path, np.uint8, "c")), 0, {}
        for name, dtype, shape in _layout(self.architecture):
            size = math.prod(shape) * dtype.itemsize
            arrays[name] = data[start : start + size].view(dtype).reshape(shape, order="F")
            start += size + -size % _ALIGNMENT
        return arrays


def _layout(architecture: Architecture) -> Iterator[tuple[str, np.dtype[Any], tuple[int, ...]]]:
    for name, shape in architecture.shapes().items():
        yield name, np.dtype("<f4" if len(shape) == 1 else "i1"), shape
        if len(shape) == 2:
            yield f"{name}.scale", np.dtype("<f4"), shape[:1]
            yield f"{name}.offset", np.dtype("<f4"), shape[:1]


def write_int8(
    file: BinaryIO,
    architecture: Architecture,
    tensors: Mapping[str, Tensor],
    advance: Callable[[int], None],
) -> None:
    """Write the weights, and tell `advance` of each number of values that is done."""
    for name, shape in architecture.shapes().items():
        scales, offsets, done = [], [], 0
        matrix = np.empty(shape, np.int8, order="F")
        for rows in tensors[name].read(max(_VALUES_AT_ONCE // shape[-1], 1)):
            if len(shape) == 1:
                file.write(rows.astype("<f4").tobytes())
            else:
                values, scale = _quantise(rotation(shape[-1]).apply(rows))
                matrix[done : (done := done + len(rows))] = values
                scales.append(scale)
                offsets.append(-ZERO_POINT * values.sum(axis=1))
            advance(rows.size)
        if len(shape) == 2:
            file.write(matrix.T.data)
        del matrix
        for parts in (scales, offsets):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(b"".join(part.astype("<f4").tobytes() for part in parts))
        file.write(bytes(-file.tell() % _ALIGNMENT))


def _quantise(rows: Floats) -> tuple[Floats, Floats]:
    # Without VNNI, a CPU adds the products of two neighbours in 16 bits. Keeping the sum of each
    # pair within 128 keeps that from overflowing, so every CPU gets the same whole numbers.
    pairs = rows[:, :-1:2] + rows[:, 1::2]
    largest = np.maximum(np.abs(rows).max(axis=1), np.abs(pairs).max(axis=1, initial=0))
    scale = np.maximum(largest / 127, np.float32(1e-30))
    return np.rint(rows / scale[:, None]), scale
