"""Finding one of a parameter's choices, and putting the one that is named for a wrong one."""

from __future__ import annotations

import re

from tercel.routing.ground._cues import is_denied, is_wished, mentioned_choices, place_of_choice
from tercel.routing.ground._described import legend, listed_options
from tercel.routing.ground._evidence import Span
from tercel.routing.ground._find_text import find_words
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace

# Room for a hyphen, or a word such as "of".
_MAX_GAP_CHARS = 5
_NEW_CLAUSE = re.compile(r"\b(?:then|also|next)\b|[.?!;] ", re.IGNORECASE)
_SURE = 0.85


def find_choice(value: str, parameter: Parameter, search: Search) -> Trace | None:
    if value not in parameter.choices:
        return None
    trace = place_of_choice(value, search)
    # A choice such as "no_dairy" has the denial in its own name.
    is_ruled_out = trace and len(trace.spans) == 1 and is_denied(search, trace.spans[0][0])
    if trace and not is_ruled_out and _is_one_phrase(trace.spans):
        return trace
    fresh = [named for named in _fresh_choices(parameter, search) if named.value != value]
    fresh = [named for named in fresh if named.value not in search.other_texts(value)]
    if trace and not is_ruled_out:  # "Red wine" is not what "a red car and white wine" names.
        whole = [named for named in fresh if _is_one_phrase(named.spans)]
        rivals = [named for named in whole if _shares_some(named, trace)]
        return rivals[0] if len(rivals) == 1 else trace
    if len(fresh) == 1 and not _is_for_a_later_call(fresh[0], search):
        return fresh[0]
    if is_ruled_out:
        return Trace(value, "nowhere")
    return next(filter(None, (find_words(value, p, search) for p in search.passages[1:])), None)


def _fresh_choices(parameter: Parameter, search: Search) -> list[Trace]:
    """The choices that the request asks for, and that no earlier call took."""
    return [
        named
        for named in mentioned_choices(parameter, search)
        if not any(search.wear(search.request, *span)[1] for span in named.spans)
        and is_wished(search, named.spans[0][0])
    ]


def _shares_some(one: Trace, other: Trace) -> bool:
    """Whether `one` has some of the words of `other`, and some of its own."""
    ours, theirs = set(one.spans), set(other.spans)
    return bool(ours & theirs and ours - theirs)


def _is_for_a_later_call(named: Trace, search: Search) -> bool:
    """Whether `named` is in a later clause than this call's values, with numbers of its own."""
    request, start = search.request, named.spans[0][0]
    end = max((end for _, end in search.taken), default=start)
    has_own = any(q.start > end and not q.loose for q in request.quantities)
    return has_own and bool(_NEW_CLAUSE.search(request.text, end, start))


def _is_one_phrase(spans: tuple[Span, ...]) -> bool:
    length = max(end for _, end in spans) - min(start for start, _ in spans)
    return length - sum(end - start for start, end in spans) <= _MAX_GAP_CHARS * (len(spans) - 1)


def find_code(value: int, parameter: Parameter, odds: float | None, search: Search) -> Trace | None:
    """The number that the description gives to what the request names."""
    request, meanings = search.request, legend(parameter.description)
    if value not in meanings or parameter.unit:  # "24 for a day" only illustrates an amount.
        return None
    named: dict[int, list[Span]] = {}
    for code, words in meanings.items():
        places = [request.places(word) for word in words]
        spans = sorted(search.freshest(request, found) for found in places if found)
        is_free = all(search.is_free(*span) for span in spans)
        if all(places) and is_free and is_wished(search, spans[0][0]):
            named[code] = spans
    # "Deep cleaning" also holds all the words of "cleaning".
    best = [code for code in named if not any(meanings[code] < meanings[c] for c in named)]
    if value in best:
        return Trace.at(value, request, *named[value])
    # A sure model may have read a synonym, and a list may be a range of which the ends are named.
    is_doubtful = odds is not None and odds < _SURE and search.written.get(parameter.name) == value
    is_spelt_out = any(q.reads_as(value) and not q.loose for q in request.quantities)
    if len(best) != 1 or not is_doubtful or is_spelt_out or not _is_allowed(best[0], parameter):
        return None
    return Trace.at(best[0], request, *named[best[0]])


def _is_allowed(code: int, parameter: Parameter) -> bool:
    is_within = (
        o.get("minimum", code) <= code <= o.get("maximum", code) for o in parameter.options
    )
    return code in (parameter.choices or [code]) and all(is_within)


def as_listed(value: str, parameter: Parameter, search: Search) -> str:
    """`value` as the description's own options have it: "snack" for "a morning Snack"."""
    options, request = listed_options(parameter.description), search.request
    if not options or value in options or parameter.is_composed:
        return value
    held = [o for o in options if re.search(rf"(?<!\S){re.escape(o)}(?!\S)", value, re.IGNORECASE)]
    is_denial = re.search(r"\b(?:no|not|non|without)\b", value, re.IGNORECASE)
    is_quoted = any(request.text[slice(*span)] == value for span in request.quotes)
    return held[0] if len(held) == 1 and not (is_denial or is_quoted) else value
