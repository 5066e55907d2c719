"""Fit the weights behind the router's confidence, on tuning cases only."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.datasets import CALL_CATEGORIES, everyday, with_one_tool
from benchmarks.harness import add_bfcl, note, parser_for, require_data, run
from tercel import CallError, Router
from tercel.evals import Case, load_bfcl
from tercel.routing._confidence import Refusal

# Each signal may only push its own way, which keeps a fit on a few hundred cases sensible.
FITS = {
    "nearness": 1,
    "named": 1,
    "explained": 1,
    "opening": 1,
    "lead": 1,
    "derived": -1,
    "labelled": 1,
    "alone": -1,
    "found": 1,
    "calls": 1,
    "undone": -1,
    "value_odds": 1,
    "name_logodds": 1,
}
RIGHT = {
    "nearness": 1,
    "explained": 1,
    "derived": -1,
    "spare_values": -1,
    "undone": -1,
    "calls": -1,
    "value_odds": 1,
    "name_logodds": 1,
}
NEEDS_ODDS = ("value_odds", "name_logodds")
PENALTY = 1.0


@dataclass(frozen=True)
class Row:
    signals: Mapping[str, float]
    needs_call: bool
    right: bool | None
    """Whether the calls were right; `None` where none were made."""


def observe(router: Router, cases: Iterable[Case]) -> list[Row]:
    rows = []
    for case in cases:
        try:
            decision = router.decide(case.messages, case.tools, answer=False)
        except CallError:
            continue
        if decision.explanation:
            right = case.is_right(decision.calls) if decision.calls else None
            rows.append(Row(decision.explanation.signals, case.needs_call, right))
    return rows


def fit_logistic(
    examples: Sequence[tuple[Mapping[str, float], bool]], signs: Mapping[str, int]
) -> dict[str, float]:
    """Ridge logistic regression on standardised signals, by projected gradient descent."""
    x = np.array([[signals[name] for name in signs] for signals, _ in examples])
    y = np.array([label for _, label in examples], float)
    mean, spread = x.mean(axis=0), np.maximum(x.std(axis=0), 1e-6)
    z, direction = (x - mean) / spread, np.array(list(signs.values()))
    weights, bias = np.zeros(len(signs)), 0.0
    for _ in range(2000):
        error = 1 / (1 + np.exp(-(z @ weights + bias))) - y
        weights -= 0.5 * (z.T @ error + PENALTY * weights) / len(y)
        weights = direction * np.maximum(direction * weights, 0)
        bias -= 0.5 * error.mean()
    weights /= spread
    named = {"bias": bias - weights @ mean, **dict(zip(signs, weights, strict=True))}
    return {name: round(float(weight), 2) for name, weight in named.items() if round(weight, 2)}


def fit(rows: Sequence[Row]) -> dict[str, dict[str, dict[str, float]]]:
    judged = [row for row in rows if "nearness" in row.signals]
    fits = [(row.signals, row.needs_call) for row in judged]
    right = [(row.signals, row.right) for row in judged if row.needs_call and row.right is not None]
    weights = {}
    for name, hidden in (("with_odds", ()), ("without_odds", NEEDS_ODDS)):
        weights[name] = {
            model: fit_logistic(examples, {k: v for k, v in signs.items() if k not in hidden})
            for model, examples, signs in (("fits", fits, FITS), ("right", right, RIGHT))
        }
    rates = {}
    for kind in get_args(Refusal):
        outcomes = [not row.needs_call for row in rows if kind in row.signals]
        # Three right refusals and a wrong one are assumed, for the kinds that are seldom seen.
        rates[kind] = round((sum(outcomes) + 3) / (len(outcomes) + 4), 2)
    return {**weights, "refusals": {"right": rates}}


def write(weights: Mapping[str, object]) -> Path:
    path = Path(str(files("tercel.routing").joinpath("_confidence.json")))
    path.write_text(json.dumps(weights, indent=2) + "\n", encoding="utf-8")
    return path


def main() -> None:
    add_bfcl(parser := parser_for(__doc__))
    options = parser.parse_args()
    data, cases = require_data(options.data), everyday("tune") + everyday("hard")
    cases += with_one_tool(everyday("tune"))
    for category in (*CALL_CATEGORIES, "live_simple", "irrelevance"):
        cases += load_bfcl(data, category, split="tune", size=options.size, seed=options.seed)
    note(f"Deciding {len(cases)} tuning cases")
    note(f"Wrote {write(fit(observe(Router(options.model, min_confidence=0), cases)))}")


if __name__ == "__main__":
    run(main)
