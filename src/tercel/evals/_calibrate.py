"""Fit `min_confidence` to a run.

A run that withheld nothing tells what every threshold would have done: a call below it becomes no
call. A right case scores 1, a refusal 0, and a wrong call minus its cost; the best total wins.
The best threshold always looks good on the cases that chose it, so what is reported is the result
of cross-validation, where each case meets a threshold that was fitted without it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.errors import TercelConfigError
from tercel.evals import _statistics as statistics
from tercel.evals._case import Verdict
from tercel.evals._compare import Change, change
from tercel.evals._run import Run
from tercel.evals._statistics import Estimate
from tercel.evals._summary import Outcome

_FOLDS = 10
_CURVE_STEPS = 50


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The shares of all cases that one threshold gives."""

    min_confidence: float
    right: float
    wrong_calls: float


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The best `min_confidence`, and the cross-validated effect of moving to it from `current`.

    Attributes:
        gain: the change in the mean score. Unless its interval is above 0, these cases do not
            show that the move is worth making.
    """

    min_confidence: float
    current: float
    wrong_call_cost: float
    gain: Estimate
    right: Change
    wrong_calls: Change
    refusals: Change
    curve: tuple[CurvePoint, ...]


def calibrate(run: Run, *, current: float = 0.0, wrong_call_cost: float = 1.0) -> Calibration:
    """Fit the threshold to `run`, which must come from a router with `min_confidence=0`.

    Args:
        current: the threshold in use. It stays unless another does better.
        wrong_call_cost: how much worse a wrong call is than a refusal, where a refusal is 1 worse
            than a right call.
    """
    check_cost(wrong_call_cost)
    if not 0 <= current <= 1:
        raise TercelConfigError(f"current must be from 0 to 1, not {current!r}.")
    if run.settings.get("min_confidence"):
        raise TercelConfigError(
            "this run withheld its doubtful calls, so it cannot show what they were worth.",
            hint="evaluate with Router(min_confidence=0).",
        )
    # Sorted by digest, so that the folds are random and do not depend on the order of the file.
    outcomes = sorted(run.outcomes, key=lambda outcome: outcome.key)
    if not any(map(_can_be_withheld, outcomes)):
        raise TercelConfigError(
            "no call in this run has a confidence, so there is nothing to calibrate."
        )
    scores = {"right": 1.0, "wrong_call": -wrong_call_cost, "refusal": 0.0, "error": 0.0}
    fitted = [
        _fit([one for at, one in enumerate(outcomes) if at % _FOLDS != fold], scores, current)
        for fold in range(_FOLDS)
    ]
    pairs = [
        (_verdict(outcome, current), _verdict(outcome, fitted[at % _FOLDS]))
        for at, outcome in enumerate(outcomes)
    ]
    return Calibration(
        min_confidence=_fit(outcomes, scores, current),
        current=current,
        wrong_call_cost=wrong_call_cost,
        gain=statistics.mean([scores[new] - scores[old] for old, new in pairs]),
        right=change(pairs, "right"),
        wrong_calls=change(pairs, "wrong_call"),
        refusals=change(pairs, "refusal"),
        curve=tuple(_point(outcomes, step / _CURVE_STEPS) for step in range(_CURVE_STEPS + 1)),
    )


def check_cost(wrong_call_cost: float) -> None:
    if not 0 <= wrong_call_cost < math.inf:
        raise TercelConfigError(f"a wrong call's cost must be 0 or more, not {wrong_call_cost!r}.")


def _can_be_withheld(outcome: Outcome) -> bool:
    return bool(outcome.calls) and outcome.confidence is not None and outcome.verdict != "error"


def _verdict(outcome: Outcome, threshold: float) -> Verdict:
    if _can_be_withheld(outcome) and (outcome.confidence or 0.0) < threshold:
        return "refusal" if outcome.expected else "right"
    return outcome.verdict


def _point(outcomes: Sequence[Outcome], threshold: float) -> CurvePoint:
    verdicts = [_verdict(outcome, threshold) for outcome in outcomes]
    right, wrong = (verdicts.count(kind) / len(verdicts) for kind in ("right", "wrong_call"))
    return CurvePoint(min_confidence=threshold, right=right, wrong_calls=wrong)


def _fit(outcomes: Sequence[Outcome], scores: dict[str, float], current: float) -> float:
    """The threshold with the best total; of several, the nearest to `current`."""
    gains: defaultdict[float, float] = defaultdict(float)
    for one in filter(_can_be_withheld, outcomes):
        gains[one.confidence or 0.0] += scores[_verdict(one, math.inf)] - scores[one.verdict]
    levels = sorted(gains)
    totals = {0.0: 0.0}
    total = 0.0
    for level, following in zip(levels, [*levels[1:], 1.0], strict=False):
        total += gains[level]
        if level < following:
            totals[_between(level, following)] = total
    totals[current] = sum(gain for level, gain in gains.items() if level < current)
    return max(totals, key=lambda bar: (round(totals[bar], 9), -abs(bar - current)))


def _between(low: float, high: float) -> float:
    """A number that is easy to type, near the middle of (`low`, `high`]."""
    rounded = (round((low + high) / 2, digits) for digits in range(2, 17))
    return next((number for number in rounded if low < number <= high), high)
