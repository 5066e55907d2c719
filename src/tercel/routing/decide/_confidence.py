"""Probabilities from signals, by logistic models that `benchmarks/calibration.py` fits.

    worth_checking   that a call is wanted, from what writing it showed
    wanted           the same, with the model's check
    probed           the same, with a linear probe of the model's hidden state at the check
    right            that a wanted call has the right values
    implied          that the request implies a value which it does not hold

A model's probabilities lean in a way of their own, so each family that was measured has its
weights. For any other, and for a backend with no odds, a check counts only as a yes or a no.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from tercel.models import Encoder
from tercel.routing.english import split_name
from tercel.routing.read import encode_once
from tercel.tools import Tool

Signals = Mapping[str, float]

IN_WORDS = "in_words"
READS = "reads.all-MiniLM-L6-v2"
CHECKS = ("described", "mentioned")
_LOG_ODDS_OF_READING = 10.0


def family_for(profile: str, has_odds: bool) -> str:
    return profile if has_odds and profile in _weights() else IN_WORDS


def probability(family: str, model: str, signals: Signals) -> float:
    weights = _weights()[family][model]
    known = {"bias": 1.0, **(as_words(signals) if family == IN_WORDS else signals)}
    total = sum(weight * known.get(name, 0.0) for name, weight in weights.items())
    return 1 / (1 + math.exp(-total))


def probe(family: str, hidden: Any) -> float | None:
    """The check's hidden state tells a request from a mention better than its answer does."""
    import numpy as np

    weights = _probe(family)
    if hidden is None or len(weights) != len(hidden) + 1:
        return None
    return float(np.dot(weights[1:], hidden) + weights[0])


def leans_to_reading(tool: Tool, encoder: Encoder) -> float:
    """In log-odds, by a probe of its name and description that `benchmarks/effects.py` fits."""
    if not READS.endswith(f".{encoder.name.rpartition('/')[2]}"):
        return 0.0
    texts = [split_name(tool.name).lower(), tool.description.partition(". ")[0]]
    vector = encode_once(encoder, [text for text in texts if text]).mean(axis=0)
    return _LOG_ODDS_OF_READING * ((probe(READS, vector) or 0.0) - 0.5)


def as_words(signals: Signals) -> dict[str, float]:
    """`signals`, with each check as 1 for a yes and -1 for a no."""
    return {
        name: (value > 0) - (value < 0) if name in CHECKS else value
        for name, value in signals.items()
    }


def log_odds(probability: float) -> float:
    bounded = min(max(probability, 1e-3), 1 - 1e-3)
    return math.log(bounded / (1 - bounded))


@cache
def _probe(family: str) -> list[float]:
    """A bias, and then a weight for each channel."""
    file = files(__package__).joinpath(f"probe.{family}.txt")
    return list(map(float, file.read_text(encoding="utf-8").split())) if file.is_file() else []


@cache
def _weights() -> dict[str, dict[str, dict[str, float]]]:
    text = files(__package__).joinpath("weights.json").read_text(encoding="utf-8")
    weights: dict[str, dict[str, dict[str, float]]] = json.loads(text)
    return weights
