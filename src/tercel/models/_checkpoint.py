"""A model as `transformers` saves it: JSON settings beside safetensors files.

`Architecture` holds the dimensions of a Llama-style model, and the tensors that they call for.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.errors import ModelLoadError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_FAMILIES = {"LlamaForCausalLM": "llama", "SmolLM3ForCausalLM": "smollm3"}
_UNSUPPORTED_SETTINGS = (
    "quantization_config",
    "attention_bias",
    "mlp_bias",
    "rope_interleaved",
    "sliding_window",
)
# SmolLM3 has no rotary positions in every fourth layer. llama.cpp knows no other pattern.
_NO_ROPE_INTERVAL = 4


class Unconvertible(ModelLoadError):
    """Converting this model would change what it computes, or how it reads text."""

    def __init__(self, model: str, reason: str) -> None:
        hint = "use a GGUF build of it: hf:OWNER/REPO-GGUF, or the path of a .gguf file."
        super().__init__(f"cannot convert {model}: {reason}.", hint=hint)


class Damaged(ModelLoadError):
    """One of the model's files is not what its name says."""

    def __init__(self, model: str, reason: str) -> None:
        hint = 'download its files again. In a git clone, run "git lfs pull".'
        super().__init__(f"{model} is damaged or incomplete: {reason}.", hint=hint)


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_DTYPES[self.dtype]).itemsize

    def read(self, rows_at_once: int) -> Iterator[NDArray[np.float32]]:
        """Yield the rows in groups. A memory map would count the whole file as resident."""
        dtype, width = np.dtype(_DTYPES[self.dtype]), self.shape[-1]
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
        if required and file not in self.files:
            raise Unconvertible(self.name, f"it has no {file}")
        try:
            return dict(json.loads(self.read_text(file))) if file in self.files else {}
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
        if missing := [shard for shard in shards if shard not in self.files]:
            raise Damaged(self.name, f"{missing[0]} is missing")
        return shards

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for shard in self.shards():
            path = self.locate(shard)
            try:
                yield from self._read_header(path)
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise Damaged(self.name, f"cannot read {shard} ({error})") from error

    def _read_header(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
                raise ValueError("it is not a safetensors file")
            header = dict(json.loads(file.read(length)))
        header.pop("__metadata__", None)
        for name, item in header.items():
            if item["dtype"] not in _DTYPES:
                raise Unconvertible(self.name, f"{name} is stored as {item['dtype']}")
            start, end = item["data_offsets"]
            tensor = Tensor(path, 8 + length + start, item["dtype"], tuple(item["shape"]))
            if start < 0 or end - start != tensor.size_bytes:
                raise ValueError(f"{name} has the wrong size")
            if tensor.offset + tensor.size_bytes > path.stat().st_size:
                raise ValueError("it is cut short")
            yield name, tensor


@dataclass(frozen=True)
class Architecture:
    """`family` is llama.cpp's name for it. `tied` says that the embedding is the output layer."""

    family: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    context: int
    rope_theta: float
    epsilon: float
    tied: bool

    @classmethod
    def from_config(cls, model: str, config: Mapping[str, Any]) -> Architecture:
        """Read `config.json`, and refuse whatever the engines would compute differently."""
        kind = (config.get("architectures") or [config.get("model_type")])[0]
        if (family := _FAMILIES.get(kind, kind)) not in _FAMILIES.values():
            reason = f"tercel converts the Llama and SmolLM3 architectures, and this is {kind}"
            raise Unconvertible(model, reason)
        for setting in _UNSUPPORTED_SETTINGS:
            if config.get(setting):
                raise Unconvertible(model, f"it uses {setting}")
        # transformers 5 moved these settings into `rope_parameters`.
        rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise Unconvertible(model, f"it uses {scaling} RoPE scaling")
        if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise Unconvertible(model, "it uses partial_rotary_factor")
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise Unconvertible(model, f"it uses the {activation} activation")
        width, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
        found = cls(
            family=family,
            layers=int(config["num_hidden_layers"]),
            width=width,
            inner=int(config["intermediate_size"]),
            heads=heads,
            kv_heads=int(config.get("num_key_value_heads") or heads),
            head=int(config.get("head_dim") or width // heads),
            vocabulary=int(config["vocab_size"]),
            context=int(config["max_position_embeddings"]),
            rope_theta=float(rope.get("rope_theta", config.get("rope_theta", 10_000))),
            epsilon=float(config.get("rms_norm_eps", 1e-6)),
            tied=bool(config.get("tie_word_embeddings")),
        )
        rotary = [found.has_rope(layer) for layer in range(found.layers)]
        interval = config.get("no_rope_layer_interval", _NO_ROPE_INTERVAL)
        if (config.get("no_rope_layers") or rotary) != rotary or interval != _NO_ROPE_INTERVAL:
            raise Unconvertible(model, "it uses no_rope_layers other than every fourth")
        return found

    def has_rope(self, layer: int) -> bool:
        return self.family != "smollm3" or (layer + 1) % _NO_ROPE_INTERVAL != 0

    def tensors(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """The checkpoint's tensors by their GGUF names. A tied model may have no `output`."""
        found, matched = dict(checkpoint.tensors()), {}
        for source, name, shape in self._slots():
            tensor = found.pop(f"{source}.weight", None)
            if tensor is None and self.tied and name == "output":
                continue
            if tensor is None or tensor.shape != shape:
                raise Damaged(checkpoint.name, f"it has no {source}.weight of shape {shape}")
            matched[name] = tensor
        for name in found:
            # Old checkpoints store these frequencies, which the engines compute.
            if not name.endswith("rotary_emb.inv_freq"):
                raise Unconvertible(checkpoint.name, f"its architecture has no place for {name}")
        return matched

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, by its GGUF name."""
        slots = self._slots()
        return {name: shape for _, name, shape in slots if name != "output" or not self.tied}

    def _slots(self) -> list[tuple[str, str, tuple[int, ...]]]:
        width, queries, keys = self.width, self.heads * self.head, self.kv_heads * self.head
        layer = (
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (queries, width)),
            ("self_attn.k_proj", "attn_k", (keys, width)),
            ("self_attn.v_proj", "attn_v", (keys, width)),
            ("self_attn.o_proj", "attn_output", (width, queries)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (self.inner, width)),
            ("mlp.up_proj", "ffn_up", (self.inner, width)),
            ("mlp.down_proj", "ffn_down", (width, self.inner)),
        )
        return [
            ("model.embed_tokens", "token_embd", (self.vocabulary, width)),
            *(
                (f"model.layers.{index}.{source}", f"blk.{index}.{name}", shape)
                for index in range(self.layers)
                for source, name, shape in layer
            ),
            ("model.norm", "output_norm", (width,)),
            ("lm_head", "output", (self.vocabulary, width)),
        ]
