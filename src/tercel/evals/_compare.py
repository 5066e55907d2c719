"""Two runs, case by case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from tercel.errors import TercelConfigError
from tercel.evals import _statistics as statistics
from tercel.evals._case import Verdict
from tercel.evals._run import Run
from tercel.evals._statistics import Estimate, Share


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
class Comparison:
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
    right: Change
    wrong_calls: Change
    refusals: Change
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
    verdicts = [(old.verdict, new.verdict) for old, new in pairs]
    times_ms = [(old.usage.latency_ms, new.usage.latency_ms) for old, new in pairs]
    timed = [pair for pair in times_ms if min(pair) > 0]
    return Comparison(
        before_model=before.model,
        after_model=after.model,
        cases=len(pairs),
        unpaired=len(before.outcomes) + len(after.outcomes) - 2 * len(pairs),
        right=change(verdicts, "right"),
        wrong_calls=change(verdicts, "wrong_call"),
        refusals=change(verdicts, "refusal"),
        speedup=statistics.ratio_of_means(timed) if timed else None,
        fixed=tuple(new.id for old, new in pairs if new.is_right and not old.is_right),
        broken=tuple(new.id for old, new in pairs if old.is_right and not new.is_right),
    )


def change(pairs: Sequence[tuple[Verdict, Verdict]], verdict: Verdict) -> Change:
    """How the share of one `verdict` moved, over each case's verdicts before and after."""
    before = sum(old == verdict for old, _ in pairs)
    after = sum(new == verdict for _, new in pairs)
    both = sum(old == new == verdict for old, new in pairs)
    return Change(
        statistics.share(before, len(pairs)),
        statistics.share(after, len(pairs)),
        difference=statistics.paired_change(after - both, before - both, len(pairs)),
        p_value=statistics.paired_p_value(after - both, before - both),
    )
