"""The dimensions of a Llama-style model, and the tensors that they call for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tercel.models._checkpoint import Checkpoint, Damaged, Tensor, Unconvertible

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "llama": "llama",
    "SmolLM3ForCausalLM": "smollm3",
    "smollm3": "smollm3",
}
_UNSUPPORTED_SETTINGS = (
    "quantization_config",
    "attention_bias",
    "mlp_bias",
    "rope_interleaved",
    "sliding_window",
)
# SmolLM3 has no rotary positions in every fourth layer. llama.cpp knows no other pattern.
_NO_ROPE_INTERVAL = 4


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
        if kind not in _FAMILIES:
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
            family=_FAMILIES[kind],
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
        found, matched = checkpoint.tensors(), {}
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
        return {
            name: shape for _, name, shape in self._slots() if not (self.tied and name == "output")
        }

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
