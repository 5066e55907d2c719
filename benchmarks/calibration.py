"""Fit the weights by which the router decides, on tuning cases only. It resumes where it was."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import datasets, harness
from benchmarks.remembered import RememberedBackend
from tercel import CallError, Router, ToolCall
from tercel.evals import BFCL_CATEGORIES, Case, digest, load_bfcl, load_cases, sample
from tercel.routing.decide import _confidence, _judge, _weighing

WEIGHTS = Path(str(files("tercel.routing.decide").joinpath("weights.json")))
# Each signal may only push its own way, which keeps a fit on a few hundred cases sensible.
_WRITING = {"similarity": 1, "lead": 1, "found": 1, "will": 1, "name": 1}
SIGNS: dict[str, dict[str, int]] = {
    "worth_checking": _WRITING,
    "wanted": _WRITING | {"described": 1},
    "probed": _WRITING | {"described": 1, "probe": 1},
    "right": {"derived": -1, "earlier": -1, "arguments": -1, "values": 1},
    "implied": {"mentioned": 1, "value": 1, "required": 1, "choice": 1},
    "declined": {},
    "lacking": {},
}
_NEED_ODDS = ("will", "name", "value", "values")
_PENALTY = 2.0
# Few cases have a value that is only implied, so that check starts from the model's own odds. In
# words it starts from more, since a plain yes or no is most often a larger model's.
_START = {"mentioned": 1.0}
_START_IN_WORDS = {"mentioned": 2.5, "described": 1.0}
# Such a request wants a tool, though it must get a question and no call.
_LACKS_A_VALUE = {"missing", "missing value", "outside an enum"}


@dataclass(frozen=True)
class Row:
    model: str
    signals: Mapping[str, float]
    label: bool
    tools: str
    hidden: Any = None


@dataclass
class Observer:
    """Stands in for the fitted models while one case is decided. It lets the right tools pass."""

    case: Case
    rows: list[Row] = field(default_factory=list)
    tool: str = ""
    checked: set[str] = field(default_factory=set)
    hidden: Any = None
    value: tuple[str, Any] = ("", None)
    right: list[Mapping[str, float]] = field(default_factory=list)

    @property
    def lacks_a_value(self) -> bool:
        return not _LACKS_A_VALUE.isdisjoint(self.case.tags)

    @property
    def tools(self) -> str:
        """Names the set that the case is from. BFCL's tools are dealt into four."""
        name = self.case.tools[0].name
        return str(int(digest(name), 16) % 4) if {*self.case.tags} & {*BFCL_CATEGORIES} else name

    def probe(self, family: str, hidden: Any) -> None:
        self.hidden = hidden

    def add(self, model: str, signals: Mapping[str, float], label: bool) -> None:
        self.rows.append(Row(model, dict(signals), label, self.tools, self.hidden))

    def probability(self, family: str, model: str, signals: Mapping[str, float]) -> float:
        if model == "wanted":
            names = [call["name"] for call in self.case.label.calls]
            is_wanted = self.tool in names or self.lacks_a_value
            if self.tool not in self.checked:  # Or a case with eight calls would count as eight.
                self.checked.add(self.tool)
                self.add("worth_checking", signals, is_wanted)
                self.add("wanted", signals, is_wanted)
            return float(is_wanted)
        if model == "implied":
            if (label := self._is_expected(*self.value)) is not None:
                self.add(model, signals, label)
            return _confidence.probability(family, model, signals)
        if model == "right":
            self.right.append(dict(signals))
        elif model in ("declined", "lacking"):
            self.add(model, {}, not self.case.needs_call)
        return 0.5 if model == "worth_checking" else 1.0

    def _is_expected(self, name: str, value: Any) -> bool | None:
        if self.lacks_a_value:
            return None if name in self._choices() else False
        expected = [one for one in getattr(self.case.label, "_expected", ()) if name in one.values]
        if not hasattr(self.case.label, "_expected") or len(self.case.label.calls) != 1:
            return None
        others = {key: values[0] for one in expected for key, values in one.values.items()}
        return any(
            one.fault(ToolCall(self.tool, others | {name: value})) is None for one in expected
        )

    def _choices(self) -> set[str]:
        """Where a request lacks one value, it may well imply the tool's other choices."""
        (tool,) = (tool for tool in self.case.tools if tool.name == self.tool)
        required = tool.parameters.get("required", ())
        enums = {name for name in required if "enum" in tool.parameters["properties"][name]}
        return enums if len(required) > 1 else set()


def observe(router: Router, case: Case) -> list[Row]:
    weigher = _weighing.Weigher
    seen, weigh, check = Observer(case), weigher.weigh, weigher._is_implied

    def weighing(judge: Any, call: Any, *rest: Any) -> Any:
        seen.tool = call.name
        return weigh(judge, call, *rest)

    def checking(judge: Any, weighed: Any, parameter: Any, value: Any, odds: Any) -> bool:
        seen.value = (parameter.name, value)
        return check(judge, weighed, parameter, value, odds)

    with (
        patch.object(_judge, "probability", seen.probability),
        patch.object(_weighing, "probability", seen.probability),
        patch.object(_weighing, "probe", seen.probe),
        patch.object(_judge.Judge, "_doubt", return_value=None),
        patch.object(weigher, "weigh", weighing),
        patch.object(weigher, "_is_implied", checking),
        suppress(CallError),
    ):
        calls = router.decide(case.messages, case.tools, answer=False).calls
        if len(calls) == len(seen.right) == 1:
            seen.add("right", seen.right[0], case.is_right(calls))
    return seen.rows


def fit_logistic(
    examples: Sequence[tuple[Mapping[str, float], bool]],
    signs: Mapping[str, int],
    start: Mapping[str, float],
) -> dict[str, float]:
    """Ridge logistic regression on standardised signals, by projected gradient descent."""
    if not signs:  # Three right and one wrong are assumed, for what is seldom seen.
        share = (sum(label for _, label in examples) + 3) / (len(examples) + 4)
        return {"bias": round(_confidence.log_odds(share), 2)}
    x = np.array([[signals.get(name, 0.0) for name in signs] for signals, _ in examples])
    y = np.array([label for _, label in examples], float)
    mean, spread = x.mean(axis=0), np.maximum(x.std(axis=0), 1e-6)
    spread[np.isin(x, (0, 1)).all(axis=0)] = 0.5  # Or a rare flag would go almost unpenalised.
    first = np.array([start.get(name, 0.0) for name in signs])
    z, direction = (x - mean) / spread, np.array(list(signs.values()))
    weights, bias = np.zeros(len(signs)), 0.0
    for _ in range(2000):
        error = 1 / (1 + np.exp(-(z @ weights + bias + x @ first))) - y
        weights -= 0.5 * (z.T @ error + _PENALTY * weights) / len(y)
        weights = direction * np.maximum(direction * weights, 0)
        bias -= 0.5 * error.mean()
    weights /= spread
    named = {"bias": bias - weights @ mean, **dict(zip(signs, weights + first, strict=True))}
    return {name: round(float(weight), 2) for name, weight in named.items() if round(weight, 2)}


def fit_probe(rows: Sequence[Row]) -> Any:
    """Ridge regression from standardised hidden states to the label: the bias, then the weights."""
    x, y = np.array([row.hidden for row in rows], float), np.array([r.label for r in rows], float)
    mean, spread = x.mean(axis=0), x.std(axis=0)
    scale = (spread + spread.mean() / 10) * len(mean) ** 0.5
    z = (x - mean) / scale
    weights = z.T @ np.linalg.solve(z @ z.T + np.eye(len(y)), y - y.mean()) / scale
    return np.r_[y.mean() - weights @ mean, weights]


def write_probe(name: str, weights: Iterable[float]) -> None:
    text = textwrap.fill(" ".join(f"{one:.4g}" for one in weights), 100, break_on_hyphens=False)
    WEIGHTS.with_name(f"probe.{name}.txt").write_text(f"{text}\n", encoding="utf-8")


def probed(rows: Sequence[Row]) -> list[Row]:
    """Each row with the score of a probe that has seen nothing of its set of tools."""
    probes = {
        one: fit_probe([r for r in rows if r.tools != one]) for one in {r.tools for r in rows}
    }
    scores = (float(probes[row.tools] @ np.r_[1, row.hidden]) for row in rows)
    return [
        replace(row, model="probed", signals={**row.signals, "probe": score})
        for row, score in zip(rows, scores, strict=True)
    ]


def fit(rows: Sequence[Row], *, in_words: bool = False) -> dict[str, dict[str, float]]:
    view = _confidence.as_words if in_words else dict
    return {
        model: fit_logistic(
            [(view(row.signals), row.label) for row in rows if row.model == model],
            {name: sign for name, sign in signs.items() if not (in_words and name in _NEED_ODDS)},
            _START_IN_WORDS if in_words else _START,
        )
        for model, signs in SIGNS.items()
        if model != "probed" or (not in_words and any(row.model == model for row in rows))
    }


def tuning_sets(options: Any) -> Iterable[list[Case]]:
    """A seeded sample of each set. A larger sample starts with the smaller one."""
    size, seed = options.size or 24, options.seed
    for name in datasets.RESTRAINT_SETS["tune"]:
        yield sample(datasets.restraint("tune", (name,)), size, seed=seed)
    for cases, tools, count in options.cases:
        yield sample(load_cases(cases, tools), int(count), seed=seed)
    categories = (*datasets.CALL_CATEGORIES, "live_simple", "irrelevance")
    for category in categories if options.data else ():
        yield load_bfcl(options.data, category, split="tune", size=size // 2, seed=seed)


def main(argv: Sequence[str] | None = None) -> None:
    harness.add_bfcl(parser := harness.parser_for(__doc__))
    parser.add_argument(
        "--cases", nargs=3, action="append", default=[], metavar=("CASES", "TOOLS", "COUNT")
    )
    parser.add_argument("--in-words", action="store_true", help="also fit for other models")
    options = parser.parse_args(argv)
    router = Router(RememberedBackend(options.model), min_confidence=0)
    cases = [case for one in tuning_sets(options) for case in one]
    # Which values are kept depends on the weights, so the second round sees the first one's.
    for _ in range(2):
        rows = []
        for number, case in enumerate(cases, 1):
            rows += observe(router, case)
            harness.note(f"{number}/{len(cases)}")
        family = router.backend.profile.name
        if checked := [row for row in rows if row.model == "wanted" and row.hidden is not None]:
            rows += probed(checked)
            write_probe(family, fit_probe(checked))
        weights = json.loads(WEIGHTS.read_text(encoding="utf-8"))
        weights[family] = fit(rows)
        if options.in_words:
            weights[_confidence.IN_WORDS] = fit(rows, in_words=True)
        WEIGHTS.write_text(json.dumps(weights, indent=2) + "\n", encoding="utf-8")
        _confidence._weights.cache_clear()
    harness.note(f"Wrote {WEIGHTS}")


if __name__ == "__main__":
    harness.run(main)
