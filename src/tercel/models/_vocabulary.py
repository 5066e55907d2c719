"""A publisher's tokenizer, written as GGUF metadata.

A GGUF file does not describe how text is split before merging. It names one of the splitters
built into llama.cpp, and a wrong name still loads and reads almost all text the same way. So a
tokenizer is converted only if its pipeline is exactly one that we know the name of.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gguf import GGUFWriter, TokenType

from tercel.models._checkpoint import Checkpoint, Damaged, Unconvertible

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


class Vocabulary(NamedTuple):
    """What an engine needs beside the tokens themselves. `special` has ids by role, as `bos`."""

    chat_template: str | None
    special: dict[str, int]
    adds_bos: bool


def write_vocabulary(
    writer: GGUFWriter, checkpoint: Checkpoint, config: Mapping[str, Any]
) -> Vocabulary:
    """Add the tokens, the merges, the special tokens and the chat template."""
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
    return Vocabulary(template, special, adds_bos)


def compact_tokenizer(checkpoint: Checkpoint) -> bytes:
    """`tokenizer.json` in the form that loads fastest, and never pads or cuts a text."""
    tokenizer = checkpoint.read_json("tokenizer.json")
    tokenizer.update(padding=None, truncation=None)
    tokenizer["model"]["merges"] = _merges(tokenizer)
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")).encode()


def _merges(tokenizer: Mapping[str, Any]) -> list[str]:
    pairs = tokenizer["model"]["merges"]
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]


def _splitter(model: str, tokenizer: Mapping[str, Any]) -> str:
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


def _tokens(model: str, tokenizer: Mapping[str, Any], size: int) -> tuple[list[str], list[int]]:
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


def _special_ids(
    tokens: list[str], settings: Mapping[str, Any], *configs: Mapping[str, Any]
) -> dict[str, int]:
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


def _adds_bos(model: str, tokenizer: Mapping[str, Any], bos_id: int | None) -> bool:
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
