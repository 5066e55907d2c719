"""The odds that a decision is right.

Two logistic models stand in turn: whether any call fits the request, and whether these calls are
then the right ones. Each has a second set of weights for backends that report no odds.
`benchmarks/calibration.py` fits them.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

from tercel.routing._coverage import Coverage
from tercel.routing._explanation import CallReport, ValueReport
from tercel.routing._grounding import TracedCall
from tercel.routing._reading import NEAR
from tercel.routing._words import WORD, akin, stems

Refusal = Literal["screened", "declined", "objected", "lacking"]
"""Made before the model's pass, by the model, against its calls, or for want of a value."""

_FLOOR = 1e-3
_USUAL_SURENESS = 0.75


@dataclass(frozen=True)
class Odds:
    """`fits`: that a call is wanted at all. `right`: that one is, and that these are the ones."""

    fits: float
    right: float


def signals(
    calls: Sequence[TracedCall], reports: Sequence[CallReport], after: Coverage
) -> dict[str, float]:
    reading = after.reading
    said = {word.stem for word in reading.request.words}
    names = [stems(call.tool.name) or {""} for call in calls]
    named = [sum(any(akin(n, s) for s in said) for n in name) / len(name) for name in names]
    kept = [call.traces[name] for call in calls for name in call.arguments]
    opening = [word for word in reading.request.words if word.meaningful][:1]
    called = {call.tool.name for call in calls}
    others = [reading.nearness(tool.name) for tool in reading.tools if tool.name not in called]
    nearness = min(reading.nearness(name) for name in called)
    found = {
        "nearness": nearness,
        "named": min(named),
        "explained": after.explained,
        "opening": float(not any(word in after.spare_words for word in opening)),
        "lead": nearness - max(others) if others else 0.0,
        "labelled": float(any(_is_labelled(call, said) for call in calls)),
        "alone": float(len(reading.tools) == 1),
        "found": min(sum(trace.is_found for trace in kept), 3) / 3,
        "derived": min(sum(trace.source == "derived" for trace in kept), 2) / 2,
        "spare_values": min(len(after.spare_values), 3) / 3,
        "undone": float(bool(after.undone_parts)),
        "calls": math.log(len(calls)),
    }
    if not reading.english:  # These compare English words, so they stand at their usual values.
        found |= {"nearness": NEAR + 0.2, "named": 0.5, "explained": 0.7, "spare_values": 0.0}
        found |= {"opening": 0.5, "lead": 0.0, "undone": 0.0}
    if reports[0].odds is not None:
        values = [_sureness(v, bool(reading.done)) for r in reports for v in r.values if v.kept]
        found["name_logodds"] = math.log(max(min(r.odds or 0.0 for r in reports), _FLOOR))
        found["value_odds"] = min(values, default=1.0)
    return found


def _sureness(value: ValueReport, is_later_step: bool) -> float:
    """The model's odds of a value, which fall with each word even where it only copies."""
    if value.value != value.written:
        return 1.0  # They are the odds of something that the request has overruled.
    words = max(1, len(WORD.findall(str(value.written))))
    sureness = math.pow(value.odds or 0.0, 1 / math.sqrt(words))
    # After a result most of the odds go to repeating the last call, which steering rules out.
    is_steered = is_later_step and value.source in ("request", "result")
    return max(sureness, _USUAL_SURENESS) if is_steered else sureness


def _is_labelled(call: TracedCall, said: set[str]) -> bool:
    """Whether the request names a parameter that it gives a value for, as in "ten minutes"."""
    given = (name for name in call.arguments if call.traces[name].source == "request")
    return any(not stems(name).isdisjoint(said) for name in given)


def estimate(found: Mapping[str, float]) -> Odds:
    weights = _weights()["with_odds" if "value_odds" in found else "without_odds"]
    fits = _logistic(weights["fits"], found)
    return Odds(fits, fits * _logistic(weights["right"], found))


def refusal_odds(kind: Refusal) -> float:
    """How often a refusal of this kind is right."""
    return _weights()["refusals"]["right"][kind]


@cache
def _weights() -> dict[str, dict[str, dict[str, float]]]:
    text = files(__package__).joinpath("_confidence.json").read_text(encoding="utf-8")
    weights: dict[str, dict[str, dict[str, float]]] = json.loads(text)
    return weights


def _logistic(weights: Mapping[str, float], found: Mapping[str, float]) -> float:
    total = sum(weight * found.get(name, 1.0) for name, weight in weights.items())
    return 1 / (1 + math.exp(-total))
