"""How far the tuned engine's predictions are from those of the unquantised model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks import datasets, harness
from tercel import Message, TercelConfigError
from tercel.backends import EmbeddedBackend
from tercel.backends._tuned_engine import TunedEngine
from tercel.models._checkpoint import Architecture, Checkpoint, Tensor
from tercel.routing.prompt._prompts import calling_prompt

PROSE = (
    "The ferry left an hour late, and nobody on the quay could say why. By the time we cleared the "
    "harbour wall the wind had gone round to the north, and the crew were lashing down the last of "
    "the crates. My grandmother, who had made the crossing every spring for forty years, unpacked "
    "her sandwiches and began to explain how the island had lost its school. There had been nine "
    "children in 1974, she said, then five, and then only the keeper's twins. When the light was "
    "made automatic the keeper moved to the mainland, and the council sold the building to a "
    "painter who never came. These days it holds the weather station, two generators and most of "
    "the lifeboat's spare rope. Tides here rise by almost six metres, so boats that are moored in "
    "the inner basin sit on the mud twice a day, and their owners plan everything from breakfast "
    "to funerals around a small printed table."
)


def exact_logits(
    shape: Architecture, tensors: Mapping[str, Tensor], texts: Sequence[Sequence[int]]
) -> list[np.ndarray]:
    """The logits after each token of each text, in float32 from the publisher's weights."""

    def times(states: np.ndarray, name: str) -> np.ndarray:
        return np.hstack([states @ rows.T for rows in tensors[name].read(1024)])

    def norm(states: np.ndarray, name: str) -> np.ndarray:
        scale = np.sqrt((states**2).mean(axis=1, keepdims=True) + np.float32(shape.epsilon))
        return states / scale * next(tensors[name].read(1))

    tokens, places = np.concatenate(texts), np.concatenate([np.arange(len(t)) for t in texts])
    owner = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    hidden = (owner[:, None] != owner) | (places[:, None] < places)
    angles = np.outer(places, shape.rope_theta ** (-np.arange(0, shape.head, 2) / shape.head))
    cos, sin = (np.tile(f(angles), 2).astype(np.float32) for f in (np.cos, np.sin))

    def heads(states: np.ndarray, name: str, rope: bool) -> np.ndarray:
        split = times(states, name).reshape(len(states), -1, shape.head).swapaxes(0, 1)
        if rope:
            low, high = np.split(split, 2, axis=2)
            split = split * cos + np.concatenate([-high, low], axis=2) * sin
        return np.repeat(split, shape.heads // len(split), axis=0)

    states = next(tensors["token_embd"].read(shape.vocabulary))[tokens]
    for layer in range(shape.layers):
        block, rope = f"blk.{layer}.", shape.has_rope(layer)
        normed = norm(states, block + "attn_norm")
        queries, keys = (heads(normed, block + name, rope) for name in ("attn_q", "attn_k"))
        scores = queries @ keys.swapaxes(1, 2) * np.float32(shape.head**-0.5)
        seen = softmax(np.where(hidden, -np.inf, scores)) @ heads(normed, block + "attn_v", False)
        states = states + times(seen.swapaxes(0, 1).reshape(len(states), -1), block + "attn_output")
        normed = norm(states, block + "ffn_norm")
        gate = times(normed, block + "ffn_gate")
        inner = gate * (1 + np.tanh(gate / 2)) / 2 * times(normed, block + "ffn_up")
        states = states + times(inner, block + "ffn_down")
    logits = times(norm(states, "output_norm"), "output" if "output" in tensors else "token_embd")
    return [logits[owner == index] for index in range(len(texts))]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def divergence(exact: np.ndarray, rounded: np.ndarray) -> float:
    """The mean KL divergence over the positions, in nats."""
    p, q = softmax(exact) + 1e-30, softmax(rounded) + 1e-30
    return float((p * np.log(p / q)).sum(axis=1).mean())


def read_checkpoint(folder: Path) -> tuple[Architecture, dict[str, Tensor]]:
    files = {path.name: path for path in folder.iterdir()}
    checkpoint = Checkpoint(folder.name, files, files.__getitem__)
    shape = Architecture.from_config(folder.name, checkpoint.read_json("config.json"))
    return shape, shape.tensors(checkpoint)


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder with the model's safetensors")
    options = parser.parse_args(argv)
    backend = EmbeddedBackend(options.model)
    if not isinstance(engine := backend._load(), TunedEngine):
        raise TercelConfigError(f"{options.model} does not run on the tuned engine here.")
    case = next(case for case in datasets.everyday("tune", ("home",)) if case.needs_call)
    prompt = calling_prompt([Message("user", case.query)], case.tools, backend.profile.form)
    texts = {"Prose": PROSE, "The router's prompt": backend.render(prompt.calls.messages)}
    tokens = [engine.tokenize([text])[: options.size] for text in texts.values()]
    rows = []
    exact = exact_logits(*read_checkpoint(options.checkpoint), tokens)
    for name, ids, theirs in zip(texts, tokens, exact, strict=True):
        ours = engine.logits(ids)
        same = (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean()
        rows.append([name, str(len(ids)), f"{divergence(theirs, ours):.4f}", f"{same:.1%}"])
    harness.print_table((options.model, "Tokens", "KL divergence", "Same first choice"), rows)


if __name__ == "__main__":
    harness.run(main)
