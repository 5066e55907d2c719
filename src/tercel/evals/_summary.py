"""The figures of a run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from tercel.errors import TercelConfigError
from tercel.evals import _statistics as statistics
from tercel.evals._outcome import Outcome
from tercel.evals._statistics import Bin, Estimate, Share


@dataclass(frozen=True)
class Confusion:
    """How often `called` stood where `expected` should have. `None` is no call."""

    expected: str | None
    called: str | None
    count: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`right`, `wrong_calls`, `refusals` and `errors` are shares of all cases, and add up to 1.

    Attributes:
        when_needed: the share that was right among the cases that need a call.
        when_none_needed: the same among those where none may be made.
        by_tool: the same among those that need each tool.
        confusion: commonest first.
        latency_ms: a decision's `mean`, `p50`, `p90` and `p99`.
        tokens: the means of a decision's `prompt`, `cached` and `completion` tokens.
        calibration_error: ECE over the decisions that have a confidence, if any has.
    """

    cases: int
    right: Share
    wrong_calls: Share
    refusals: Share
    errors: Share
    when_needed: Share
    when_none_needed: Share
    by_tool: dict[str, Share]
    by_tag: dict[str, Share]
    confusion: tuple[Confusion, ...]
    latency_ms: dict[str, Estimate]
    tokens: dict[str, Estimate]
    calibration_error: Estimate | None
    reliability: tuple[Bin, ...]


def summarise(outcomes: Sequence[Outcome]) -> Summary:
    """Work out the figures of `outcomes`, which may come from several runs."""
    if not outcomes:
        raise TercelConfigError("there are no outcomes to sum up.")
    total = len(outcomes)
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    confusion = Counter(pair for outcome in outcomes for pair in _confused(outcome))
    judged = (outcome for outcome in outcomes if outcome.verdict != "error")
    rated = [(one.confidence, one.is_right) for one in judged if one.confidence is not None]
    # A failed decision has no usage, and zeros would flatter the figures.
    usages = [outcome.usage for outcome in outcomes if outcome.kind is not None]
    return Summary(
        cases=total,
        right=statistics.share(verdicts["right"], total),
        wrong_calls=statistics.share(verdicts["wrong_call"], total),
        refusals=statistics.share(verdicts["refusal"], total),
        errors=statistics.share(verdicts["error"], total),
        when_needed=_right([one for one in outcomes if one.expected]),
        when_none_needed=_right([one for one in outcomes if not one.expected]),
        by_tool=_grouped(
            (name, one) for one in outcomes for name in {call["name"] for call in one.expected}
        ),
        by_tag=_grouped((tag, one) for one in outcomes for tag in set(one.tags)),
        confusion=tuple(Confusion(*pair, count) for pair, count in confusion.most_common()),
        latency_ms=_latency([usage.latency_ms for usage in usages]) if usages else {},
        tokens={
            kind: statistics.mean([getattr(usage, f"{kind}_tokens") for usage in usages])
            for kind in (("prompt", "cached", "completion") if usages else ())
        },
        calibration_error=statistics.calibration_error(rated) if rated else None,
        reliability=statistics.reliability(rated),
    )


def _right(outcomes: Sequence[Outcome]) -> Share:
    return statistics.share(sum(outcome.is_right for outcome in outcomes), len(outcomes))


def _grouped(members: Iterable[tuple[str, Outcome]]) -> dict[str, Share]:
    groups = defaultdict(list)
    for name, outcome in members:
        groups[name].append(outcome)
    return {name: _right(groups[name]) for name in sorted(groups)}


def _latency(times_ms: list[float]) -> dict[str, Estimate]:
    ranks = {f"p{rank}": statistics.percentile(times_ms, rank) for rank in (50, 90, 99)}
    return {"mean": statistics.mean(times_ms), **ranks}


def _confused(outcome: Outcome) -> Iterator[tuple[str | None, str | None]]:
    if outcome.verdict in ("wrong_call", "refusal"):
        expected = Counter(call["name"] for call in outcome.expected)
        called = Counter(call["name"] for call in outcome.calls)
        yield from zip_longest((expected - called).elements(), (called - expected).elements())
