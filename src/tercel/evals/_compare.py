"""Verdicts before and after: of two runs, or of one run under another `min_confidence`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tercel.errors import TercelConfigError
from tercel.evals import _statistics as statistics
from tercel.evals._case import Verdict
from tercel.evals._run import Outcome, Run
from tercel.evals._statistics import Estimate, Share

_FOLDS = 10
_CURVE_STEPS = 50


@dataclass(frozen=True)
class Change:
    """One share over the same cases, before and after.

    Attributes:
        p_value: how often chance alone would make a difference this large, by McNemar's test.
    """

    before: Share
    after: Share
    _: KW_ONLY
    difference: Estimate
    p_value: float


@dataclass(frozen=True, kw_only=True)
class Changes:
    right: Change
    wrong_calls: Change
    refusals: Change


@dataclass(frozen=True, kw_only=True)
class Comparison(Changes):
    """How a second run differs from a first, on the cases that both have.

    Attributes:
        unpaired: how many outcomes are in only one of the runs, and so left out.
        speedup: the mean time before over the mean time after.
        fixed: the ids, in the second run, of the cases that became right.
        broken: likewise, of those that ceased to be.
    """

    before_model: str
    after_model: str
    cases: int
    unpaired: int
    speedup: Estimate | None
    fixed: tuple[str, ...]
    broken: tuple[str, ...]


def compare(before: Run, after: Run) -> Comparison:
    """Pair the cases that have the same request and label. Their tools and order may differ."""
    earlier = {outcome.key: outcome for outcome in before.outcomes}
    pairs = [(earlier[one.key], one) for one in after.outcomes if one.key in earlier]
    if not pairs:
        raise TercelConfigError(
            "the two runs have no case in common.", hint="run both on the same cases."
        )
    times_ms = [(old.usage.latency_ms, new.usage.latency_ms) for old, new in pairs]
    timed = [pair for pair in times_ms if min(pair) > 0]
    return Comparison(
        before_model=before.model,
        after_model=after.model,
        cases=len(pairs),
        unpaired=len(before.outcomes) + len(after.outcomes) - 2 * len(pairs),
        **_changes([(old.verdict, new.verdict) for old, new in pairs]),
        speedup=statistics.ratio_of_means(timed) if timed else None,
        fixed=tuple(new.id for old, new in pairs if new.is_right and not old.is_right),
        broken=tuple(new.id for old, new in pairs if old.is_right and not new.is_right),
    )


def _changes(pairs: Sequence[tuple[Verdict, Verdict]]) -> dict[str, Any]:
    """The fields of `Changes`, from each case's verdicts before and after."""
    verdicts = {"right": "right", "wrong_calls": "wrong_call", "refusals": "refusal"}
    return {name: change_in(pairs, verdict) for name, verdict in verdicts.items()}


def change_in(pairs: Sequence[tuple[Verdict, Verdict]], verdict: str) -> Change:
    before = sum(old == verdict for old, _ in pairs)
    after = sum(new == verdict for _, new in pairs)
    both = sum(old == new == verdict for old, new in pairs)
    return Change(
        statistics.share(before, len(pairs)),
        statistics.share(after, len(pairs)),
        difference=statistics.paired_change(after - both, before - both, len(pairs)),
        p_value=statistics.paired_p_value(after - both, before - both),
    )


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The shares of all cases that one threshold gives."""

    min_confidence: float
    right: float
    wrong_calls: float


@dataclass(frozen=True, kw_only=True)
class Calibration(Changes):
    """The best `min_confidence`, and the cross-validated effect of moving to it from `current`.

    Attributes:
        gain: the change in the mean score. Unless its interval is above 0, these cases do not
            show that the move is worth making.
    """

    min_confidence: float
    current: float
    wrong_call_cost: float
    gain: Estimate
    curve: tuple[CurvePoint, ...]


def calibrate(run: Run, *, current: float = 0.0, wrong_call_cost: float = 1.0) -> Calibration:
    """Fit the threshold to `run`, which must come from a router with `min_confidence=0`.

    Such a run tells what every threshold would have done: a call below it becomes no call. The
    best one always looks good on the cases that chose it, so in the figures that are reported,
    each case meets a threshold that was fitted without it.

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
        **_changes(pairs),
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
