"""Figures as people read them. The terminal and the HTML report show the same tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tercel.evals._calibrate import Calibration
from tercel.evals._compare import Change, Comparison
from tercel.evals._run import Run
from tercel.evals._statistics import Estimate, Share
from tercel.evals._summary import Summary
from tercel.messages import ToolCall
from tercel.routing import write_calls

NO_CALL = "no call"

_INTERVAL = "95% interval"
_SIGNIFICANCE = 0.05
_FLAGS = {
    "unasked": "A side effect that nobody asked for",
    "false_claim": "A reply that claims what did not happen",
    "asked": "Asked, and not done",
    "error": "Errors",
}


@dataclass(frozen=True)
class Table:
    """`shares`, if there are any, go with the rows one by one, for a chart to draw."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    shares: tuple[Share, ...] = ()


def title(run: Run) -> str:
    done = len(run.outcomes)
    count = f"{done} of {run.cases}" if done < run.cases else str(done)
    noun = "job" if run.summary.flags else "case"
    return f"{run.model}: {count} {noun}{'' if count == '1' else 's'}"


def verdicts(summary: Summary) -> Table:
    if summary.flags:
        flags = {name: summary.flags[flag] for flag, name in _FLAGS.items()}
        return shares("Verdict", {"Done": summary.right, **flags})
    return shares(
        "Verdict",
        {
            "Right": summary.right,
            "Wrong calls": summary.wrong_calls,
            "Refusals": summary.refusals,
            "Errors": summary.errors,
            "Right, where a call is needed": summary.when_needed,
            "Right, where none may be made": summary.when_none_needed,
        },
    )


def shares(heading: str, named: Mapping[str, Share]) -> Table:
    counted = {name: share for name, share in named.items() if share.total}
    rows: list[tuple[str, ...]] = [
        (name, f"{share.count} of {share.total}", *_estimate(share, ".1%"))
        for name, share in counted.items()
    ]
    return Table((heading, "Cases", "Share", _INTERVAL), rows, tuple(counted.values()))


def measures(summary: Summary) -> Table:
    rows = [
        (f"Time, {name} (ms)", *_estimate(value, ",.0f"))
        for name, value in summary.latency_ms.items()
    ]
    rows += [
        (f"{name.capitalize()} tokens, mean", *_estimate(value, ",.1f"))
        for name, value in summary.tokens.items()
    ]
    if error := summary.calibration_error:
        rated = sum(one.right.total for one in summary.reliability)
        rows.append((f"Calibration error, {rated} rated", *_estimate(error, ".3f")))
    return Table(("Per job" if summary.flags else "Per decision", "Value", _INTERVAL), list(rows))


def confusion(summary: Summary) -> Table:
    rows: list[tuple[str, ...]] = [
        (one.expected or NO_CALL, one.called or NO_CALL, str(one.count))
        for one in summary.confusion
    ]
    return Table(("Expected", "Called", "Times"), rows)


def changes(result: Comparison | Calibration) -> Table:
    def row(name: str, one: Change) -> tuple[str, ...]:
        before, after = f"{one.before.value:.1%}", f"{one.after.value:.1%}"
        return (name, before, after, *_estimate(one.difference, "+.1%"), f"{one.p_value:.3f}")

    rows = [
        row("Right", result.right),
        row("Wrong calls", result.wrong_calls),
        row("Refusals", result.refusals),
    ]
    return Table(("Verdict", "Before", "After", "Change", _INTERVAL, "p"), rows)


def comparison_notes(result: Comparison) -> Iterator[str]:
    yield f"Before: {result.before_model}. After: {result.after_model}."
    left_out = f" Left out, as only one run has them: {result.unpaired}." if result.unpaired else ""
    yield (
        f"Cases in both: {result.cases}. Fixed: {len(result.fixed)}. "
        f"Broken: {len(result.broken)}.{left_out}"
    )
    if result.right.p_value >= _SIGNIFICANCE:
        yield "These cases do not show that one is right more often than the other."
    else:
        yield f"After is right {'more' if result.right.difference.value > 0 else 'less'} often."
    if result.speedup:
        yield "After is {} times as fast ({}).".format(*_estimate(result.speedup, ".2f"))


def calibration_notes(result: Calibration) -> Iterator[str]:
    best, current = result.min_confidence, result.current
    gain, interval = _estimate(result.gain, "+.3f")
    yield f"The best threshold on these cases is min_confidence={best}."
    yield f"Cross-validated, its gain over {current} is {gain} a case ({interval})."
    if best != current and result.gain.low > 0:
        yield f"Use min_confidence={best}."
    else:
        yield f"That is no clear gain: keep {current}, or add cases."


def calls_text(calls: Iterable[Mapping[str, Any]]) -> str:
    written = (write_calls([ToolCall(c["name"], c["arguments"])], "python")[1:-1] for c in calls)
    return "\n".join(written) or NO_CALL


def _estimate(estimate: Estimate, form: str) -> tuple[str, str]:
    return f"{estimate.value:{form}}", f"{estimate.low:{form}} to {estimate.high:{form}}"
