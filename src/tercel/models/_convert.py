"""Safetensors to GGUF, for the Llama architecture.

Quantisation works within a row, so a tensor passes through a few rows at a time and memory does
not grow with the model. Whatever the settings can rule out is ruled out before the weights are
asked for, since asking may download them.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType, quants
from gguf.constants import GGML_QUANT_SIZES

from tercel.models._cache import require_space
from tercel.models._checkpoint import Checkpoint, Damaged, Tensor, Unconvertible
from tercel.models._progress import Progress
from tercel.models._vocabulary import write_vocabulary

DEFAULT_QUANT = "Q4_0"
# `gguf` also writes ternary types and MXFP4, which ruin weights that were not trained for them.
QUANTS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16", "F32")

_VALUES_AT_ONCE = 1 << 18
_EMBEDDING = "token_embd"
_UNSUPPORTED_SETTINGS = (
    "quantization_config",
    "attention_bias",
    "mlp_bias",
    "rope_interleaved",
    "sliding_window",
)


@dataclass(frozen=True)
class _Slot:
    """A tensor that the architecture calls for. `rotary_heads` is set for queries and keys."""

    source: str
    target: str
    shape: tuple[int, ...]
    rotary_heads: int = 0

    def storage(self, quant: str) -> GGMLQuantizationType:
        kind = GGMLQuantizationType[quant]
        block, _ = GGML_QUANT_SIZES[kind]
        if len(self.shape) == 1:
            return GGMLQuantizationType.F32
        if self.shape[-1] % block:
            return GGMLQuantizationType.F16
        # The embedding is usually the output layer too, where an error costs most.
        return GGMLQuantizationType.Q8_0 if self.target == _EMBEDDING and block > 1 else kind

    def size_bytes(self, quant: str) -> int:
        return math.prod(quants.quant_shape_to_byte_shape(self.shape, self.storage(quant)))


def convert(checkpoint: Checkpoint, target: Path, *, name: str, quant: str) -> None:
    """Write `checkpoint` to `target`. After a failure, `target` is gone."""
    writer = GGUFWriter(target, "llama")
    try:
        config = checkpoint.read_json("config.json", required=True)
        checkpoint.shards()
        _check_architecture(checkpoint.name, config)
        _write_identity(writer, name, quant)
        slots = _write_architecture(writer, config)
        write_vocabulary(writer, checkpoint, config)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        reason = f"a setting is missing or malformed ({type(error).__name__}: {error})"
        raise Damaged(checkpoint.name, reason) from error
    tensors = _match_tensors(checkpoint, slots, tied=config.get("tie_word_embeddings", False))

    target.unlink(missing_ok=True)
    require_space(target.parent, sum(slot.size_bytes(quant) for slot in tensors))
    try:
        _write_header(writer, tensors, quant)
        total_bytes = sum(tensor.size_bytes for tensor in tensors.values())
        with (
            Progress(f"Converting {name} to {quant}", total_bytes) as progress,
            target.open("ab") as file,
        ):
            done_bytes = 0
            for slot, tensor in tensors.items():
                _align(file, writer.data_alignment)
                for data in _encode(slot, tensor, quant):
                    file.write(data)
                    progress.update(done_bytes)
                done_bytes += tensor.size_bytes
            _align(file, writer.data_alignment)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        target.unlink(missing_ok=True)
        raise


def _check_architecture(model: str, config: Mapping[str, Any]) -> None:
    kind = (config.get("architectures") or [config.get("model_type")])[0]
    if kind not in ("LlamaForCausalLM", "llama"):
        raise Unconvertible(model, f"tercel converts the Llama architecture, and this is {kind}")
    for setting in _UNSUPPORTED_SETTINGS:
        if config.get(setting):
            raise Unconvertible(model, f"it uses {setting}")
    rope = _rope(config)
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise Unconvertible(model, f"it uses {scaling} RoPE scaling")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise Unconvertible(model, "it uses partial_rotary_factor")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise Unconvertible(model, f"it uses the {activation} activation")


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    # transformers 5 moved these settings into `rope_parameters`.
    return {
        "rope_theta": config.get("rope_theta", 10_000),
        **(config.get("rope_parameters") or {}),
        **(config.get("rope_scaling") or {}),
    }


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


def _write_architecture(writer: GGUFWriter, config: Mapping[str, Any]) -> list[_Slot]:
    """Add the model's dimensions, and return the tensors that they call for."""
    width, inner = int(config["hidden_size"]), int(config["intermediate_size"])
    layers, vocabulary = int(config["num_hidden_layers"]), int(config["vocab_size"])
    heads = int(config["num_attention_heads"])
    kv_heads = int(config.get("num_key_value_heads") or heads)
    head = int(config.get("head_dim") or width // heads)

    writer.add_vocab_size(vocabulary)
    writer.add_block_count(layers)
    writer.add_context_length(int(config["max_position_embeddings"]))
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(float(_rope(config)["rope_theta"]))
    writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))

    layer = (
        ("input_layernorm", "attn_norm", (width,), 0),
        ("self_attn.q_proj", "attn_q", (heads * head, width), heads),
        ("self_attn.k_proj", "attn_k", (kv_heads * head, width), kv_heads),
        ("self_attn.v_proj", "attn_v", (kv_heads * head, width), 0),
        ("self_attn.o_proj", "attn_output", (width, heads * head), 0),
        ("post_attention_layernorm", "ffn_norm", (width,), 0),
        ("mlp.gate_proj", "ffn_gate", (inner, width), 0),
        ("mlp.up_proj", "ffn_up", (inner, width), 0),
        ("mlp.down_proj", "ffn_down", (width, inner), 0),
    )
    return [
        _Slot("model.embed_tokens.weight", _EMBEDDING, (vocabulary, width)),
        *(
            _Slot(f"model.layers.{i}.{source}.weight", f"blk.{i}.{target}", shape, rotary_heads)
            for i in range(layers)
            for source, target, shape, rotary_heads in layer
        ),
        _Slot("model.norm.weight", "output_norm", (width,)),
        _Slot("lm_head.weight", "output", (vocabulary, width)),
    ]


def _match_tensors(
    checkpoint: Checkpoint, slots: list[_Slot], *, tied: bool
) -> dict[_Slot, Tensor]:
    found = checkpoint.tensors()
    matched = {}
    for slot in slots:
        tensor = found.pop(slot.source, None)
        if tensor is None and tied and slot.target == "output":
            continue
        if tensor is None or tensor.shape != slot.shape:
            raise Damaged(checkpoint.name, f"it has no {slot.source} of shape {slot.shape}")
        matched[slot] = tensor
    for name in found:
        # Old checkpoints store these frequencies, which the engine computes.
        if not name.endswith("rotary_emb.inv_freq"):
            raise Unconvertible(checkpoint.name, f"the Llama architecture has no place for {name}")
    return matched


def _write_header(writer: GGUFWriter, tensors: Mapping[_Slot, Tensor], quant: str) -> None:
    for slot in tensors:
        writer.add_tensor_info(
            f"{slot.target}.weight",
            slot.shape,
            np.dtype(np.float32),
            slot.size_bytes(quant),
            slot.storage(quant),
        )
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _encode(slot: _Slot, tensor: Tensor, quant: str) -> Iterator[bytes]:
    width = slot.shape[-1]
    head = slot.shape[0] // slot.rotary_heads if slot.rotary_heads else 1
    for rows in tensor.read(max(_VALUES_AT_ONCE // (width * head), 1) * head):
        if slot.rotary_heads:
            # transformers rotates row i of a head with row i + head/2; llama.cpp, with row i + 1.
            rows = rows.reshape(-1, 2, head // 2, width).swapaxes(1, 2).reshape(rows.shape)
        yield quants.quantize(rows, slot.storage(quant)).tobytes()


def _align(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(-file.tell() % alignment))
