"""Putting right two values that the model found, and gave to each other's parameters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import combinations

from tercel.routing.english import akin, split_name
from tercel.routing.ground._evidence import words_of
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace

_LEAD_CHARS = 48
_MAX_VALUES = 16
# What may stand between a name and its value: "width of 3", "subject: 'Lunch'".
_LINK = re.compile(r"""(?: (?:of|is|by|as))? ?[:=]? ?['"“‘$]?""")


def with_roles_mended(
    traces: Mapping[str, Trace], parameters: Mapping[str, Parameter], search: Search
) -> dict[str, Trace]:
    """Swap two values that the request labels as each other's.

    One label is not enough, as "Text Mom I'm late" shows, unless it is a name like `written_by`.
    """
    mended = dict(traces)
    placed = [parameters[n] for n, trace in traces.items() if trace.spans and n in parameters]
    for one, other in combinations(placed[:_MAX_VALUES], 2):
        if not _are_alike(one, other):
            continue
        first, second = mended[one.name], mended[other.name]
        crossed = [one] if _labels(one, other, second, search) else []
        crossed += [other] if _labels(other, one, first, search) else []
        is_crossed = len(crossed) == 2 or any(_is_agent(parameter) for parameter in crossed)
        is_straight = _labels(one, other, first, search) or _labels(other, one, second, search)
        is_straight = is_straight or _counts(one, first, search) or _counts(other, second, search)
        if is_crossed and not is_straight:
            mended[one.name], mended[other.name] = second, first
    return mended


def _is_agent(parameter: Parameter) -> bool:
    return split_name(parameter.name).lower().endswith(" by")


def _are_alike(one: Parameter, other: Parameter) -> bool:
    """Whether each would take the other's value as it is."""

    def rules(parameter: Parameter) -> list[dict[str, object]]:
        notes = ("description", "title", "default", "examples")
        return [{k: v for k, v in o.items() if k not in notes} for o in parameter.options]

    is_plain = one.kind in ("text", "number") and one.unit == other.unit
    return is_plain and one.identifies == other.identifies and rules(one) == rules(other)


def _counts(parameter: Parameter, trace: Trace, search: Search) -> bool:
    """Whether the parameter's name comes just after its value, as in "2 adults 3 children"."""
    end = max(trace.spans)[1]
    following = words_of(search.request.text[end : end + _LEAD_CHARS])[:2]
    is_next = bool(following) and following[0].start <= 1
    return is_next and any(akin(w.stem, part) for w in following for part in parameter.label)


def _labels(parameter: Parameter, rival: Parameter, trace: Trace, search: Search) -> bool:
    """Whether the words just before the value are the name of `parameter`, and not of `rival`."""
    start = min(trace.spans)[0]
    lead = search.request.text[max(0, start - _LEAD_CHARS) : start]
    words = [word for word in words_of(lead) if word.meaningful][-len(parameter.label) :]
    if not words or not _LINK.fullmatch(lead[words[-1].end :]) or parameter.label <= rival.label:
        return False
    return all(any(akin(word.stem, part) for word in words) for part in parameter.label)
