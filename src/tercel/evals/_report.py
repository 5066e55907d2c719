"""A run as people read it. The terminal and the HTML page show the same tables."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tercel.evals._compare import Calibration, Change, Changes, Comparison, compare
from tercel.evals._run import Run, Summary
from tercel.evals._statistics import Estimate, Share
from tercel.messages import ToolCall
from tercel.routing import format_call

_NO_CALL = "no call"
_INTERVAL = "95% interval"
_SIGNIFICANCE = 0.05
_MAX_BARS = 20
_FLAGS = {
    "unasked": "A side effect that nobody asked for",
    "false_claim": "A reply that claims what did not happen",
    "asked": "Asked, and not done",
    "error": "Errors",
}


class Table(NamedTuple):
    """`shares`, if there are any, go with the rows one by one, for a chart to draw."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    shares: Sequence[Share] = ()
    notes: Sequence[str] = ()


def html_report(
    run: Run, *, against: Run | None = None, calibration: Calibration | None = None
) -> str:
    """A page with no script, font or request. `against` is an earlier run to compare with."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("tercel.evals", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    page = environment.get_template("report.html.jinja").render(
        run=run,
        title=title(run),
        tables=tables(run.summary, compare(against, run) if against else None, calibration),
        calibration=calibration,
        histogram=_histogram([one.usage.latency_ms for one in run.outcomes if one.kind]),
        calls_text=calls_text,
    )
    return page.encode(errors="backslashreplace").decode()


def _histogram(values: Sequence[float]) -> tuple[float, list[int]]:
    """Where the last of the bars ends, and their heights. They are of one width, and start at 0."""
    largest = max([*values, 1.0])
    unit = 10 ** math.floor(math.log10(largest / _MAX_BARS))
    width = next(unit * step for step in (1, 2, 5, 10, 20) if unit * step * _MAX_BARS > largest)
    counts = Counter(int(value / width) for value in values)
    return width * _MAX_BARS, [counts[bar] for bar in range(_MAX_BARS)]


def title(run: Run) -> str:
    done = len(run.outcomes)
    count = f"{done} of {run.cases}" if done < run.cases else str(done)
    noun = "job" if run.summary.flags else "case"
    return f"{run.model}: {count} {noun}{'' if count == '1' else 's'}"


def tables(
    summary: Summary, comparison: Comparison | None, calibration: Calibration | None
) -> dict[str, Table]:
    """The tables that have anything to show, by their titles."""
    for_jobs = {_FLAGS[flag]: share for flag, share in summary.flags.items()}
    for_cases = {
        "Right": summary.right,
        "Wrong calls": summary.wrong_calls,
        "Refusals": summary.refusals,
        "Errors": summary.errors,
        "Right, where a call is needed": summary.when_needed,
        "Right, where none may be made": summary.when_none_needed,
    }
    mixed = [
        (c.expected or _NO_CALL, c.called or _NO_CALL, str(c.count)) for c in summary.confusion
    ]
    verdicts = {"Done": summary.right} | for_jobs if for_jobs else for_cases
    found = {
        "Verdicts": _shares("Verdict", verdicts),
        "Tags": _shares("Right, by tag", summary.by_tag),
        "Tools": _shares("Right, by the tool that is needed", summary.by_tool),
        "Confusion between tools": Table(("Expected", "Called", "Times"), mixed),
        "Time, tokens and confidence": _measures(summary),
    }
    if comparison:
        found["Comparison"] = _changes(comparison, _comparison_notes(comparison))
    if calibration:
        found["The confidence threshold"] = _changes(calibration, _advice(calibration))
    return {name: table for name, table in found.items() if table.rows}


def _shares(heading: str, named: Mapping[str, Share]) -> Table:
    counted = {name: share for name, share in named.items() if share.total}
    rows = [
        (name, f"{share.count} of {share.total}", *_estimate(share, ".1%"))
        for name, share in counted.items()
    ]
    return Table((heading, "Cases", "Share", _INTERVAL), rows, tuple(counted.values()))


def _measures(summary: Summary) -> Table:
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
    return Table(("Per job" if summary.flags else "Per decision", "Value", _INTERVAL), rows)


def _changes(result: Changes, notes: Iterable[str]) -> Table:
    def row(name: str, one: Change) -> tuple[str, ...]:
        before, after = f"{one.before.value:.1%}", f"{one.after.value:.1%}"
        return (name, before, after, *_estimate(one.difference, "+.1%"), f"{one.p_value:.3f}")

    named = {"Right": result.right, "Wrong calls": result.wrong_calls, "Refusals": result.refusals}
    header = ("Verdict", "Before", "After", "Change", _INTERVAL, "p")
    return Table(header, [row(name, one) for name, one in named.items()], notes=list(notes))


def _comparison_notes(result: Comparison) -> Iterator[str]:
    yield f"Before: {result.before_model}. After: {result.after_model}."
    left_out = f" Left out, as only one run has them: {result.unpaired}." if result.unpaired else ""
    yield f"Cases in both: {result.cases}.{left_out}"
    for name, ids in (("fixed", result.fixed), ("broken", result.broken)):
        yield f"{len(ids)} {name}{': ' * bool(ids)}{', '.join(ids)}."
    if result.right.p_value >= _SIGNIFICANCE:
        yield "These cases do not show that one is right more often than the other."
    else:
        yield f"After is right {'more' if result.right.difference.value > 0 else 'less'} often."
    if result.speedup:
        yield "After is {} times as fast ({}).".format(*_estimate(result.speedup, ".2f"))


def _advice(result: Calibration) -> Iterator[str]:
    best, current = result.min_confidence, result.current
    gain, interval = _estimate(result.gain, "+.3f")
    yield f"The best threshold on these cases is min_confidence={best}."
    yield f"Cross-validated, its gain over {current} is {gain} a case ({interval})."
    if best != current and result.gain.low > 0:
        yield f"Use min_confidence={best}."
    else:
        yield f"That is no clear gain: keep {current}, or add cases."


def calls_text(calls: Iterable[Mapping[str, Any]]) -> str:
    written = (format_call(ToolCall(c["name"], c["arguments"])) for c in calls)
    return "\n".join(written) or _NO_CALL


def _estimate(estimate: Estimate, form: str) -> tuple[str, str]:
    return f"{estimate.value:{form}}", f"{estimate.low:{form}} to {estimate.high:{form}}"
