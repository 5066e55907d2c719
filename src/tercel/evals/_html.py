"""A run as one HTML page that needs nothing else: no script, no font, no request."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.evals import _tables
from tercel.evals._calibrate import Calibration
from tercel.evals._compare import compare
from tercel.evals._run import Run

_MAX_BARS = 20


@dataclass(frozen=True)
class _Histogram:
    """Bars of equal width, from 0 to `end`."""

    end: float
    counts: list[int]


def html_report(
    run: Run, *, against: Run | None = None, calibration: Calibration | None = None
) -> str:
    """The page for `run`, with each failure. `against` is an earlier run to compare it with."""
    from importlib.resources import files

    from jinja2 import Environment, StrictUndefined

    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(source).render(
        run=run,
        summary=run.summary,
        comparison=None if against is None else compare(against, run),
        calibration=calibration,
        histogram=_histogram([one.usage.latency_ms for one in run.outcomes if one.kind]),
        tables=_tables,
    )
    return page.encode(errors="backslashreplace").decode()


def _histogram(values: Sequence[float]) -> _Histogram | None:
    if not values:
        return None
    largest = max(*values, 1.0)
    unit = 10 ** math.floor(math.log10(largest / _MAX_BARS))
    width = next(unit * step for step in (1, 2, 5, 10, 20) if unit * step * _MAX_BARS > largest)
    counts = Counter(int(value / width) for value in values)
    return _Histogram(width * _MAX_BARS, [counts[bar] for bar in range(_MAX_BARS)])
