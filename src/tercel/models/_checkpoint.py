"""A model as `transformers` saves it: JSON settings beside safetensors files."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.errors import ModelLoadError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000
_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}


class Unconvertible(ModelLoadError):
    """Converting this model would change what it computes, or how it reads text."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(
            f"cannot convert {model}: {reason}.",
            hint="use a GGUF build of it: hf:OWNER/REPO-GGUF, or the path of a .gguf file.",
        )


class Damaged(ModelLoadError):
    """One of the model's files is not what its name says."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(
            f"{model} is damaged or incomplete: {reason}.",
            hint='download its files again. In a git clone, run "git lfs pull".',
        )


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def read(self, rows_at_once: int) -> Iterator[NDArray[np.float32]]:
        """Yield the rows in groups. A memory map would count the whole file as resident."""
        dtype, width = _DTYPES[self.dtype], self.shape[-1]
        rows = math.prod(self.shape[:-1])
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, rows, rows_at_once):
                count = min(rows_at_once, rows - start)
                values = np.frombuffer(file.read(count * width * dtype.itemsize), dtype)
                if self.dtype == "BF16":  # The upper half of a float32.
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                yield values.astype(np.float32, copy=False).reshape(count, width)


@dataclass(frozen=True)
class Checkpoint:
    """`locate` gives the path of one of `files`, once `bytes_to_download` of it have arrived."""

    name: str
    files: Collection[str]
    locate: Callable[[str], Path]
    bytes_to_download: Callable[[str], int] = lambda file: 0

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        if file not in self.files:
            if required:
                raise Unconvertible(self.name, f"it has no {file}")
            return {}
        try:
            return dict(json.loads(self.read_text(file)))
        except (ValueError, TypeError) as error:
            raise Damaged(self.name, f"{file} is not a JSON object") from error

    def read_text(self, file: str) -> str:
        path = self.locate(file)
        try:
            return path.read_text("utf-8")
        except (OSError, ValueError) as error:
            raise Damaged(self.name, f"cannot read {file} ({error})") from error

    def shards(self) -> list[str]:
        """Name the files that hold the weights."""
        if _WEIGHTS in self.files:
            return [_WEIGHTS]
        if _INDEX not in self.files:
            raise Unconvertible(self.name, f"it has neither a GGUF file nor {_WEIGHTS}")
        shards = sorted(set(self.read_json(_INDEX)["weight_map"].values()))
        for shard in shards:
            if shard not in self.files:
                raise Damaged(self.name, f"{shard} is missing")
        return shards

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for shard in self.shards():
            path = self.locate(shard)
            try:
                tensors.update(self._read_header(path))
            except (OSError, ValueError, TypeError, KeyError, struct.error) as error:
                raise Damaged(self.name, f"cannot read {shard} ({error})") from error
        return tensors

    def _read_header(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > _MAX_HEADER_BYTES:
                raise ValueError("it is not a safetensors file")
            header = dict(json.loads(file.read(length)))
        header.pop("__metadata__", None)
        file_bytes = path.stat().st_size
        for name, item in header.items():
            if item["dtype"] not in _DTYPES:
                raise Unconvertible(self.name, f"{name} is stored as {item['dtype']}")
            start, end = item["data_offsets"]
            tensor = Tensor(path, 8 + length + start, item["dtype"], tuple(item["shape"]))
            if start < 0 or end - start != tensor.size_bytes:
                raise ValueError(f"{name} has the wrong size")
            if tensor.offset + tensor.size_bytes > file_bytes:
                raise ValueError("it is cut short")
            yield name, tensor
