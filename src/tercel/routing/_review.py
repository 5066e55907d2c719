"""Second-guessing the calls that a model wrote: which stand, with what values, and how surely."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tercel._settings import Limits
from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.routing._checking import check_count, written_arguments
from tercel.routing._confidence import Odds, estimate, signals
from tercel.routing._coverage import Coverage
from tercel.routing._decoder import Step
from tercel.routing._explanation import CallReport, ValueReport
from tercel.routing._grounding import TracedCall, trace_call
from tercel.routing._parsing import RawCall
from tercel.routing._passes import Draft
from tercel.routing._progress import Written, read_progress
from tercel.routing._reading import Reading
from tercel.routing._screening import objection
from tercel.routing._syntax import Form
from tercel.tools import Registry, Tool

# Faults of a value, which dropping it or asking about it may cure without another model pass.
_CURABLE = ("E_MISSING_ARG", "E_TYPE_COERCION", "E_UNEXPECTED_ARG")


@dataclass(frozen=True)
class Review:
    """The calls that stand.

    Attributes:
        ready: valid and grounded.
        lacking: wanted, but short of a required value.
        reports: one for each call that the model wrote.
        odds: `None` if no call is ready.
    """

    reading: Reading
    ready: tuple[ToolCall, ...]
    lacking: tuple[TracedCall, ...]
    reports: tuple[CallReport, ...]
    signals: dict[str, float]
    odds: Odds | None


@dataclass(frozen=True)
class Reviewer:
    """`optional`: it is open whether to call at all. `chain`: more steps may follow."""

    coverage: Coverage
    registry: Registry
    limits: Limits
    form: Form
    optional: bool
    chain: bool

    def review(self, calls: Sequence[RawCall], draft: Draft) -> Review:
        """Raises `CallError` if a grounded call is still invalid, so that it can be repaired."""
        check_count(calls, self.limits)
        places = read_progress(draft.text, self.form)[0] if draft.steps is not None else []
        coverage = self.coverage
        reading = coverage.reading
        likeness = reading.likeness if reading.english else None
        standing: list[tuple[TracedCall, CallReport]] = []
        reports = []
        for index, call in enumerate(calls):
            tool = self.registry.get(call.name)
            arguments = self._arguments(call, tool)
            name_odds, odds = _odds(places, index, draft.steps or ())
            traced = trace_call(tool, arguments, odds, reading.passages, coverage.spent, likeness)
            dropped = (
                objection(traced, coverage, chain=self.chain) if self.optional or standing else None
            )
            reports.append(_report(traced, arguments, name_odds, odds, dropped))
            if not dropped:
                standing.append((traced, reports[-1]))
                coverage = coverage.including(traced)
        lacking = tuple(call for call, _ in standing if call.missing)
        if len(lacking) == len(standing):
            return Review(coverage.reading, (), lacking, tuple(reports), {}, None)
        kept, kept_reports = zip(*(s for s in standing if not s[0].missing), strict=True)
        found = signals(kept, kept_reports, coverage)
        ready = tuple(ToolCall(c.tool.name, self._coerce(c.tool, c.arguments)) for c in kept)
        return Review(coverage.reading, ready, lacking, tuple(reports), found, estimate(found))

    def _arguments(self, call: RawCall, tool: Tool) -> Mapping[str, object]:
        written = written_arguments(call, tool, self.limits)
        try:
            return self._coerce(tool, written)
        except CallError as error:
            if error.code not in _CURABLE or not isinstance(written, Mapping):
                raise
            return written

    def _coerce(self, tool: Tool, arguments: Mapping[str, object]) -> dict[str, object]:
        return tool.coerce(arguments, max_depth=self.limits.max_depth)


def _odds(
    places: Sequence[Written], index: int, steps: Sequence[Step]
) -> tuple[float | None, dict[str, float]]:
    """The model's odds of a call's name, given that it makes a call, and of each of its values."""
    if index >= len(places):
        return None, {}
    call = places[index]
    start, end = call.start, call.start + len(call.name)
    naming = [s for s in steps if s.start < end and start < s.start + len(s.text)]
    name_odds = math.prod(min(1.0, math.exp(s.logprob) / (s.allowed or 1.0)) for s in naming)
    odds = {}
    for key, (start, end) in call.spans.items():
        # A step that only closes the value also chooses what follows it, so it does not count.
        inner = (s for s in steps if s.start < end and start < s.start + len(s.text))
        odds[key] = math.exp(sum(s.logprob for s in inner if any(map(str.isalnum, s.text))))
    return name_odds, odds


def _report(
    call: TracedCall,
    written: Mapping[str, object],
    name_odds: float | None,
    odds: Mapping[str, float],
    dropped: str | None,
) -> CallReport:
    values = tuple(
        ValueReport(
            name,
            written=written[name],
            value=t.value,
            source=t.source,
            excerpt=t.excerpt,
            odds=odds.get(name),
            kept=name in call.arguments,
        )
        for name, t in call.traces.items()
    )
    return CallReport(call.tool.name, values=values, odds=name_odds, dropped=dropped)
