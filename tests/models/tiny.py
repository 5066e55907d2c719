"""Tiny synthetic models, as {path: bytes}."""

import json
import random
import struct

import numpy as np

WIDTH, INNER, HEADS, KV_HEADS, VOCABULARY = 64, 96, 4, 2, 8
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000,
    "tie_word_embeddings": True,
    "vocab_size": VOCABULARY,
}
TOKENIZER = {
    "added_tokens": [
        {"id": 0, "content": "<s>", "special": True},
        {"id": 1, "content": "</s>", "special": True},
        {"id": 5, "content": "<turn>", "special": True},
        {"id": 6, "content": "<think>", "special": False},
    ],
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
    },
    "model": {
        "type": "BPE",
        "vocab": {"<s>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4},
        "merges": [["a", "b"]],
    },
}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def gguf_bytes(seed="", size=2000):
    """Enough like a GGUF file to be stored as one."""
    return b"GGUF" + random.Random(seed).randbytes(size - 4)


def weights(seed=0, inner=INNER):
    """Values that bfloat16, float16 and float32 all hold exactly."""
    layer = "model.layers.0."
    kv = WIDTH // HEADS * KV_HEADS
    shapes = {
        "model.embed_tokens": (VOCABULARY, WIDTH),
        layer + "input_layernorm": (WIDTH,),
        layer + "self_attn.q_proj": (WIDTH, WIDTH),
        layer + "self_attn.k_proj": (kv, WIDTH),
        layer + "self_attn.v_proj": (kv, WIDTH),
        layer + "self_attn.o_proj": (WIDTH, WIDTH),
        layer + "post_attention_layernorm": (WIDTH,),
        layer + "mlp.gate_proj": (inner, WIDTH),
        layer + "mlp.up_proj": (inner, WIDTH),
        layer + "mlp.down_proj": (WIDTH, inner),
        "model.norm": (WIDTH,),
    }
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": rng.integers(-64, 64, shape, np.int8).astype(np.float32) / 64
        for name, shape in shapes.items()
    }


def safetensors_bytes(tensors, dtype="BF16"):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        if dtype == "BF16":
            data = (values.view("<u4") >> 16).astype("<u2").tobytes()
        else:
            data = values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def checkpoint(tensors=None, *, dtype="BF16", sharded=False, config=None, tokenizer=None):
    tensors = tensors or weights()
    settings = {
        "config.json": CONFIG | (config or {}),
        "generation_config.json": {"eos_token_id": [1, 5]},
        "tokenizer.json": TOKENIZER | (tokenizer or {}),
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": {"content": "</s>"},
            "pad_token": "</s>",
            "chat_template": TEMPLATE,
        },
    }
    homes = dict.fromkeys(tensors, "model.safetensors")
    if sharded:
        homes = {n: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, n in enumerate(tensors)}
        settings["model.safetensors.index.json"] = {"weight_map": homes}
    return {name: json.dumps(data).encode() for name, data in settings.items()} | {
        shard: safetensors_bytes({n: t for n, t in tensors.items() if homes[n] == shard}, dtype)
        for shard in sorted(set(homes.values()))
    }


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    """The inverse of `write`."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def runnable(layers, *, family="SmolLM3ForCausalLM", tied=True):
    """A checkpoint that the engines can run: a token for each byte, and weights of a usual size."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, printable), *(chr(256 + n) for n in range(256 - len(printable)))]
    vocabulary = {text: i for i, text in enumerate(["<s>", "</s>", *letters, "ÿÿ"])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = BYTE_LEVEL | {"use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [token | flags for token in TOKENIZER["added_tokens"][:2]],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["ÿ", "ÿ"]]},
    }
    rng = np.random.default_rng(0)
    shapes = {
        name.replace(".0.", f".{layer}."): values.shape
        for layer in range(layers)
        for name, values in weights().items()
    }
    for name in ["model.embed_tokens.weight", *["lm_head.weight"] * (not tied)]:
        shapes[name] = (len(vocabulary), WIDTH)
    tensors = {
        name: rng.normal(1, 0.2, shape) if len(shape) == 1 else rng.normal(0, 0.15, shape)
        for name, shape in shapes.items()
    }
    for name, values in tensors.items():
        if "embed" in name or "lm_head" in name:
            values[[0, 1, *range(2 + 94, len(values))]] *= 0.01  # It writes plain letters.
    config = {
        "architectures": [family],
        "num_hidden_layers": layers,
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 4096,
        "tie_word_embeddings": tied,
    }
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    files = checkpoint(tensors, config=config, tokenizer=tokenizer)
    return files | {"generation_config.json": b"{}"}
