"""Safetensors to GGUF, and at 8 bits to the tuned engine's files too.

Quantisation works within a row, so a tensor passes through a few rows at a time and memory does
not grow with the model. Whatever the settings can rule out is ruled out before the weights are
asked for, since asking may download them.

A GGUF file does not describe how text is split before merging. It names one of the splitters
built into llama.cpp, and a wrong name still loads and reads almost all text the same way. So a
tokenizer is converted only if its pipeline is exactly one that we know the name of.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType, quants
from gguf.constants import GGML_QUANT_SIZES, GGML_QUANT_VERSION
from threadpoolctl import threadpool_limits

from tercel._machine import suits_tuned_engine
from tercel.models._cache import Entry, Manifest, TunedFiles, require_memory, require_space
from tercel.models._checkpoint import Architecture, Checkpoint, Damaged, Tensor, Unconvertible
from tercel.models._int8 import Floats, Int8Model, write_int8
from tercel.models._progress import progress
from tercel.models._specs import DEFAULT_QUANT

Json = Mapping[str, Any]
Vocabulary = tuple[str | None, dict[str, int], bool]

# `gguf` also writes ternary types and MXFP4, which ruin weights that were not trained for them.
QUANTS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16", "F32")

_VALUES_AT_ONCE = 1 << 16
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPLIT = {"pattern": {"Regex": _LLAMA3_WORDS}, "behavior": "Isolated", "invert": False}
_SPLITTERS = {
    "llama-bpe": [{"type": "Split", **_LLAMA3_SPLIT}, {**_BYTE_LEVEL, "use_regex": False}],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
    "gpt-2": [_BYTE_LEVEL],
}
# With this splitter, and no other, llama.cpp takes a word whole if the vocabulary has it.
_IGNORES_MERGES = "llama-bpe"
_BPE_VARIATIONS = ("dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
_TEMPLATE_FILE = "chat_template.jinja"


def convert(
    checkpoint: Checkpoint, entry: Entry, spec: str, name: str, source: str, quant: str
) -> Manifest:
    """Make the model's files, and commit them to `entry`. Or else leave none."""
    target, tuned = entry.work / f"{name}-{quant}.gguf", TunedFiles.within(entry.work)
    has_tuned = quant == DEFAULT_QUANT and suits_tuned_engine()
    files = [target, *tuned] if has_tuned else [target]
    try:
        config = checkpoint.read_json("config.json", required=True)
        shards = checkpoint.shards()
        architecture = Architecture.from_config(checkpoint.name, config)
        writer = GGUFWriter(target, architecture.family)
        _write_metadata(writer, name, quant, architecture)
        vocabulary = _write_vocabulary(writer, checkpoint, config)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        reason = f"a setting is missing or malformed ({type(error).__name__}: {error})"
        raise Damaged(checkpoint.name, reason) from error

    for path in files:
        path.unlink(missing_ok=True)  # Left by a process that was killed.
    shapes = architecture.shapes()
    gguf_bytes = sum(_size_bytes(tensor, shape, quant) for tensor, shape in shapes.items())
    tuned_bytes = sum(map(math.prod, shapes.values())) if has_tuned else 0
    if download_bytes := sum(map(checkpoint.bytes_to_download, shards)):
        require_memory(checkpoint.name, gguf_bytes)
    require_space(entry.work, download_bytes + gguf_bytes + tuned_bytes)
    tensors = architecture.tensors(checkpoint)
    architecture = replace(architecture, tied="output" not in tensors)

    total_bytes = sum(tensor.size_bytes for tensor in tensors.values())
    total_values = sum(math.prod(tensor.shape) for tensor in tensors.values()) * (1 + has_tuned)
    done_values = 0

    def advance(values: int) -> None:
        nonlocal done_values
        done_values += values
        update(total_bytes * done_values // total_values)

    with ExitStack() as leftovers, progress(f"Converting {name} to {quant}", total_bytes) as update:
        for path in files:
            leftovers.callback(path.unlink, missing_ok=True)
        _write_header(writer, tensors, quant)
        with target.open("ab") as file:
            for tensor_name, tensor in tensors.items():
                file.write(bytes(-file.tell() % writer.data_alignment))
                file.writelines(_encode(tensor_name, tensor, architecture.head, quant, advance))
            file.write(bytes(-file.tell() % writer.data_alignment))
        if has_tuned:
            # The products are small, and threads would spend their time waiting on each other.
            with tuned.weights.open("wb") as file, threadpool_limits(1, "blas"):
                write_int8(file, architecture, tensors, advance)
            tuned.settings.write_text(json.dumps(asdict(Int8Model(architecture, *vocabulary))))
            tuned.tokenizer.write_bytes(_compact_tokenizer(checkpoint))
        made = {path.name: path for path in files}
        return entry.commit(spec, made, source=source, quant=quant, converted=True)


def _write_metadata(writer: GGUFWriter, name: str, quant: str, architecture: Architecture) -> None:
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
        shape, storage = tensor.shape, _storage(name, tensor.shape, quant)
        size_bytes = _size_bytes(name, shape, quant)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size_bytes, storage)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _encode(
    name: str, tensor: Tensor, head_width: int, quant: str, advance: Callable[[int], None]
) -> Iterator[bytes]:
    width, storage = tensor.shape[-1], _storage(name, tensor.shape, quant)
    is_rotary = name.endswith(("attn_q", "attn_k"))
    head = head_width if is_rotary else 1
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


def _write_vocabulary(writer: GGUFWriter, checkpoint: Checkpoint, config: Json) -> Vocabulary:
    """Add the tokenizer. Return the chat template, the special ids, and whether BOS is added."""
    tokenizer = checkpoint.read_json("tokenizer.json", required=True)
    settings = checkpoint.read_json("special_tokens_map.json")
    settings |= checkpoint.read_json("tokenizer_config.json")

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(checkpoint.name, tokenizer))
    tokens, kinds = _tokens(checkpoint.name, tokenizer, config["vocab_size"])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(_merges(tokenizer))

    special = _special_ids(tokens, settings, config, checkpoint.read_json("generation_config.json"))
    for role, token_id in special.items():
        getattr(writer, f"add_{role}_token_id")(token_id)
    adds_bos = _adds_bos(checkpoint.name, tokenizer, special.get("bos"))
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(False)

    template = settings.get("chat_template")
    if _TEMPLATE_FILE in checkpoint.files:
        template = checkpoint.read_text(_TEMPLATE_FILE)
    if template:
        writer.add_chat_template(template)
    if isinstance(template, list):
        template = next((one["template"] for one in template if one["name"] == "default"), None)
    return template, special, adds_bos


def _compact_tokenizer(checkpoint: Checkpoint) -> bytes:
    """`tokenizer.json` in the form that loads fastest, and never pads or cuts a text."""
    tokenizer = checkpoint.read_json("tokenizer.json")
    tokenizer.update(padding=None, truncation=None)
    tokenizer["model"]["merges"] = _merges(tokenizer)
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")).encode()


def _merges(tokenizer: Json) -> list[str]:
    pairs = tokenizer["model"]["merges"]
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]


def _splitter(model: str, tokenizer: Json) -> str:
    bpe = tokenizer["model"]
    if bpe.get("type", "BPE") != "BPE" or any(bpe.get(key) for key in _BPE_VARIATIONS):
        raise Unconvertible(model, "its tokenizer is not plain byte-level BPE")
    if any(_steps(tokenizer.get("normalizer"), "normalizers")):
        raise Unconvertible(model, "its tokenizer normalises text, which the engine would not")
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    ]
    for step in steps:
        if step["type"] == "ByteLevel":
            step.setdefault("use_regex", True)
    for name, known in _SPLITTERS.items():
        if steps == known and bool(bpe.get("ignore_merges")) == (name == _IGNORES_MERGES):
            return name
    raise Unconvertible(model, "its tokenizer splits text in a way that tercel does not know")


def _steps(component: Any, key: str) -> Iterator[Any]:
    if component and component["type"] == "Sequence":
        for step in component[key]:
            yield from _steps(step, key)
    elif component:
        yield component


def _tokens(model: str, tokenizer: Json, size: int) -> tuple[list[str], list[int]]:
    known = {i: (text, TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    for token in tokenizer.get("added_tokens") or ():
        if token.get("lstrip") or token.get("rstrip") or token.get("single_word"):
            raise Unconvertible(model, f"its tokenizer has a spacing rule for {token['content']}")
        kind = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
        known[token["id"]] = (token["content"], kind)
    if max(known) >= size:
        raise Damaged(model, f"its tokenizer has more than the {size} tokens of config.json")
    # The embedding is often padded past the last token.
    rows = [known.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _special_ids(tokens: list[str], settings: Json, *configs: Json) -> dict[str, int]:
    def candidates(role: str) -> list[int]:
        named = settings.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        found: list[Any] = [tokens.index(text)] if text in tokens else []
        for config in configs:
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return [i for i in dict.fromkeys(found) if isinstance(i, int) and 0 <= i < len(tokens)]

    roles = ("bos", "unk", "pad", "sep", "mask")
    special = {role: found[0] for role in roles if (found := candidates(role))}
    # A model may end its turn in several ways, and GGUF has three places for them.
    return special | dict(zip(("eos", "eot", "eom"), candidates("eos"), strict=False))


def _adds_bos(model: str, tokenizer: Json, bos_id: int | None) -> bool:
    layout: list[Any] = ["text"]
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            layout = [
                step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
                if "SpecialToken" in item
                else "text"
                for item in step["single"]
            ]
        elif step["type"] != "ByteLevel":
            raise Unconvertible(model, f"its tokenizer has a {step['type']} step")
    if layout not in (["text"], [[bos_id], "text"]):
        raise Unconvertible(model, "its tokenizer adds tokens other than BOS to every text")
    return len(layout) == 2
