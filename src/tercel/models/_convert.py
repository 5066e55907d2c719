"""Safetensors to GGUF, and at 8 bits to the tuned engine's files too.

Quantisation works within a row, so a tensor passes through a few rows at a time and memory does
not grow with the model. Whatever the settings can rule out is ruled out before the weights are
asked for, since asking may download them.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType, quants
from gguf.constants import GGML_QUANT_SIZES
from threadpoolctl import threadpool_limits

from tercel.models._architecture import Architecture
from tercel.models._cache import DEFAULT_QUANT, TunedFiles, require_space
from tercel.models._checkpoint import Checkpoint, Damaged, Tensor
from tercel.models._int8 import Floats, Int8Model, write_int8
from tercel.models._machine import require_memory, suits_tuned_engine
from tercel.models._progress import Progress
from tercel.models._vocabulary import compact_tokenizer, write_vocabulary

# `gguf` also writes ternary types and MXFP4, which ruin weights that were not trained for them.
QUANTS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16", "F32")

_VALUES_AT_ONCE = 1 << 16
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])


def convert(checkpoint: Checkpoint, folder: Path, *, name: str, quant: str) -> list[Path]:
    """Write the model's files into `folder`, and list them, the GGUF first. Or else leave none."""
    target, tuned = folder / f"{name}-{quant}.gguf", TunedFiles.within(folder)
    has_tuned = quant == DEFAULT_QUANT and suits_tuned_engine()
    files = [target, *tuned] if has_tuned else [target]
    try:
        config = checkpoint.read_json("config.json", required=True)
        shards = checkpoint.shards()
        architecture = Architecture.from_config(checkpoint.name, config)
        writer = GGUFWriter(target, architecture.family)
        _write_identity(writer, name, quant)
        _write_architecture(writer, architecture)
        vocabulary = write_vocabulary(writer, checkpoint, config)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        reason = f"a setting is missing or malformed ({type(error).__name__}: {error})"
        raise Damaged(checkpoint.name, reason) from error

    _remove(files)
    shapes = architecture.shapes()
    gguf_bytes = sum(_size_bytes(tensor, shape, quant) for tensor, shape in shapes.items())
    tuned_bytes = sum(map(math.prod, shapes.values())) if has_tuned else 0
    if download_bytes := sum(map(checkpoint.bytes_to_download, shards)):
        require_memory(checkpoint.name, gguf_bytes)
    require_space(folder, download_bytes + gguf_bytes + tuned_bytes)
    tensors = architecture.tensors(checkpoint)
    architecture = replace(architecture, tied="output" not in tensors)

    total_bytes = sum(tensor.size_bytes for tensor in tensors.values())
    total_values = sum(math.prod(tensor.shape) for tensor in tensors.values()) * (1 + has_tuned)
    try:
        with Progress(f"Converting {name} to {quant}", total_bytes) as progress:
            done_values = 0

            def advance(values: int) -> None:
                nonlocal done_values
                done_values += values
                progress.update(total_bytes * done_values // total_values)

            _write_header(writer, tensors, quant)
            with _appending(target) as file:
                for tensor_name, tensor in tensors.items():
                    file.write(bytes(-file.tell() % writer.data_alignment))
                    file.writelines(_encode(tensor_name, tensor, architecture, quant, advance))
                file.write(bytes(-file.tell() % writer.data_alignment))
            if has_tuned:
                # The products are small, and threads would spend their time waiting on each other.
                with _appending(tuned.weights) as file, threadpool_limits(1, "blas"):
                    write_int8(file, architecture, tensors, advance)
                with _appending(tuned.settings) as file:
                    file.write(Int8Model(architecture, *vocabulary).to_json())
                with _appending(tuned.tokenizer) as file:
                    file.write(compact_tokenizer(checkpoint))
    except BaseException:
        _remove(files)
        raise
    return files


def _remove(files: list[Path]) -> None:
    for path in files:
        path.unlink(missing_ok=True)


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    with path.open("ab") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_identity(writer: GGUFWriter, name: str, quant: str) -> None:
    writer.add_type("model")
    writer.add_name(name)
    # Some servers show only these pieces of a name such as "SmolLM2-1.7B-Instruct".
    pieces = re.fullmatch(r"(.+?)[-_](\d+(?:\.\d+)?[MB])(?:[-_](.+))?", name, re.IGNORECASE)
    writer.add_basename(pieces[1] if pieces else name)
    if pieces:
        writer.add_size_label(pieces[2])
        writer.add_finetune(pieces[3] or "")
    writer.add_file_type(LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)


def _write_architecture(writer: GGUFWriter, architecture: Architecture) -> None:
    writer.add_vocab_size(architecture.vocabulary)
    writer.add_block_count(architecture.layers)
    writer.add_context_length(architecture.context)
    writer.add_embedding_length(architecture.width)
    writer.add_feed_forward_length(architecture.inner)
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head)
    writer.add_value_length(architecture.head)
    writer.add_rope_dimension_count(architecture.head)
    writer.add_rope_freq_base(architecture.rope_theta)
    writer.add_layer_norm_rms_eps(architecture.epsilon)


def _storage(name: str, shape: tuple[int, ...], quant: str) -> GGMLQuantizationType:
    kind = GGMLQuantizationType[quant]
    block, _ = GGML_QUANT_SIZES[kind]
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    if shape[-1] % block:
        return GGMLQuantizationType.F16
    # The embedding is usually the output layer too, where an error costs most.
    return GGMLQuantizationType.Q8_0 if name == "token_embd" and block > 1 else kind


def _size_bytes(name: str, shape: tuple[int, ...], quant: str) -> int:
    return math.prod(quants.quant_shape_to_byte_shape(shape, _storage(name, shape, quant)))


def _write_header(writer: GGUFWriter, tensors: Mapping[str, Tensor], quant: str) -> None:
    for name, tensor in tensors.items():
        writer.add_tensor_info(
            f"{name}.weight",
            tensor.shape,
            np.dtype(np.float32),
            _size_bytes(name, tensor.shape, quant),
            _storage(name, tensor.shape, quant),
        )
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _encode(
    name: str,
    tensor: Tensor,
    architecture: Architecture,
    quant: str,
    advance: Callable[[int], None],
) -> Iterator[bytes]:
    width, storage = tensor.shape[-1], _storage(name, tensor.shape, quant)
    is_rotary = name.endswith(("attn_q", "attn_k"))
    head = architecture.head if is_rotary else 1
    for rows in tensor.read(max(_VALUES_AT_ONCE // (width * head), 1) * head):
        if is_rotary:
            # transformers rotates row i of a head with row i + head/2; llama.cpp, with row i + 1.
            rows = rows.reshape(-1, 2, head // 2, width).swapaxes(1, 2).reshape(rows.shape)
        is_q8_0 = storage is GGMLQuantizationType.Q8_0
        yield _q8_0(rows) if is_q8_0 else quants.quantize(rows, storage).tobytes()
        advance(rows.size)


def _q8_0(rows: Floats) -> bytes:
    """As `gguf` does it, and several times as fast."""
    # NumPy reduces across long rows much faster than along short ones.
    columns = np.ascontiguousarray(rows.reshape(-1, 32).T)
    scale = np.abs(columns).max(axis=0) / 127
    blocks = np.empty(len(scale), _Q8_0_BLOCK)
    blocks["scale"] = scale
    values = rows.reshape(-1, 32) * (1 / np.maximum(scale, 1e-30))[:, None]
    # Halves go away from zero, and the cast cuts off the rest.
    blocks["values"] = values + np.copysign(np.nextafter(np.float32(0.5), 0), values)
    return blocks.tobytes()
