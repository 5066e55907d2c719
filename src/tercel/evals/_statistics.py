"""Estimates, each with its 95% confidence interval."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000
_BINS = 10


@dataclass(frozen=True)
class Estimate:
    """A figure, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Share(Estimate):
    """`count` of `total`, as a fraction."""

    count: int
    total: int


@dataclass(frozen=True)
class Bin:
    """One tenth of the range of confidence: its decisions' mean, and how many were right."""

    confidence: float
    right: Share


def share(count: int, total: int) -> Share:
    """Wilson's interval, which stays honest for a few cases and at 0% and 100%."""
    if not total:
        return Share(0.0, 0.0, 1.0, count=0, total=0)
    middle = (count + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    low = 0.0 if count == 0 else middle - reach
    high = 1.0 if count == total else middle + reach
    return Share(count / total, low, high, count=count, total=total)


def paired_change(gained: int, lost: int, total: int) -> Estimate:
    """The change in a share over the same cases, by Bonett and Price's interval."""
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    reach = _Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    low, high = max(-1.0, up - down - reach), min(1.0, up - down + reach)
    return Estimate((gained - lost) / total, low, high)


def paired_p_value(gained: int, lost: int) -> float:
    """McNemar's exact test: how often chance alone splits the changed cases this unevenly."""
    changed = gained + lost
    tail = ways = 1
    for k in range(min(gained, lost)):  # `math.comb` for each would take minutes on a large run.
        ways = ways * (changed - k) // (k + 1)
        tail += ways
    return min(1.0, 2 * tail / (1 << changed))


def bootstrap(rows: Sequence[Any], statistic: Callable[[NDArray[Any]], Any]) -> Estimate:
    """`statistic` of `rows`, with a percentile interval. The same rows give the same interval."""
    import numpy as np

    data = np.asarray(rows, dtype=float)
    random = np.random.default_rng(0)
    draws = [statistic(data[random.integers(len(data), size=len(data))]) for _ in range(_RESAMPLES)]
    value = float(statistic(data))
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value))


def mean(values: Sequence[float]) -> Estimate:
    return bootstrap(values, lambda data: data.mean())


def percentile(values: Sequence[float], rank: float) -> Estimate:
    import numpy as np

    # What `np.percentile` gives, without its overhead on each of the resamples.
    ranks = np.linspace(0, 100, len(values))
    return bootstrap(values, lambda data: np.interp(rank, ranks, np.sort(data)))


def ratio_of_means(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """The mean of the first values over that of the second, which must be positive."""
    return bootstrap(pairs, lambda data: data[:, 0].sum() / data[:, 1].sum())


def calibration_error(decisions: Sequence[tuple[float, bool]]) -> Estimate:
    """The expected calibration error of (confidence, right) pairs, in ten bins of equal width."""
    import numpy as np

    def error(data: NDArray[Any]) -> Any:
        return np.abs(np.bincount(data[:, 0].astype(int), data[:, 1])).sum() / len(data)

    gaps = [(_bin(confidence), confidence - right) for confidence, right in decisions]
    return bootstrap(gaps, error)


def reliability(decisions: Sequence[tuple[float, bool]]) -> tuple[Bin, ...]:
    """The bins that hold any of the (confidence, right) pairs, lowest first."""
    bins = ([pair for pair in decisions if _bin(pair[0]) == index] for index in range(_BINS))
    columns = (zip(*pairs, strict=True) for pairs in bins if pairs)
    return tuple(Bin(fmean(stated), share(sum(right), len(right))) for stated, right in columns)


def _bin(confidence: float) -> int:
    return max(0, min(int(confidence * _BINS), _BINS - 1))
