"""Finding one of a parameter's choices, and putting the one that is named for a wrong one."""

from __future__ import annotations

import re

from tercel.routing._grounding._cues import is_denied, is_wished, mentioned_choices, place_of_choice
from tercel.routing._grounding._described import legend, listed_options
from tercel.routing._grounding._evidence import Span
from tercel.routing._grounding._find_text import find_words
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Search, Trace

# Room for a hyphen, or a word such as "of".
_MAX_GAP_CHARS = 5


def find_choice(value: str, parameter: Parameter, search: Search) -> Trace | None:
    if value not in parameter.choices:
        return None
    trace = place_of_choice(value, parameter, search)
    # A choice such as "no_dairy" has the denial in its own name.
    is_ruled_out = trace and len(trace.spans) == 1 and is_denied(search, trace.spans[0][0])
    if trace and not is_ruled_out and _is_one_phrase(trace.spans):
        return trace
    fresh = [named for named in _fresh_choices(parameter, search) if named.value != value]
    fresh = [named for named in fresh if named.value not in search.other_texts(value)]
    if trace and not is_ruled_out:  # "Red wine" is not what "a red car and white wine" names.
        whole = [named for named in fresh if _is_one_phrase(named.spans)]
        rivals = [named for named in whole if set(named.spans) & set(trace.spans)]
        return rivals[0] if len(rivals) == 1 else trace
    if len(fresh) == 1:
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


def _is_one_phrase(spans: tuple[Span, ...]) -> bool:
    length = max(end for _, end in spans) - min(start for start, _ in spans)
    return length - sum(end - start for start, end in spans) <= _MAX_GAP_CHARS * (len(spans) - 1)


def find_code(value: int, parameter: Parameter, search: Search) -> Trace | None:
    """The number that the description gives to what the request names."""
    request = search.request
    named: dict[int, list[Span]] = {}
    meanings = legend(parameter.description)
    for code, words in meanings.items():
        places = [request.places(word) for word in words]
        spans = sorted(search.freshest(request, found) for found in places if found)
        is_free = all(search.is_free(*span) for span in spans)
        if all(places) and is_free and not is_denied(search, spans[0][0]):
            named[code] = spans
    # "Deep cleaning" also holds all the words of "cleaning".
    best = [code for code in named if not any(meanings[code] < meanings[c] for c in named)]
    if value not in best:
        # A number that the request spells out is the user's own choice of code.
        if len(best) != 1 or any(q.reads_as(value) and not q.loose for q in request.quantities):
            return None
        value = best[0]
    return Trace.at(value, request, *named[value])


def as_listed(value: str, parameter: Parameter) -> str:
    """`value` as the description's own options have it: "snack" for "a morning Snack"."""
    options = listed_options(parameter.description)
    if value in options or parameter.is_composed:
        return value
    held = [o for o in options if re.search(rf"(?<!\w){re.escape(o)}(?!\w)", value, re.IGNORECASE)]
    is_denial = re.search(r"\b(?:no|not|non|without)\b", value, re.IGNORECASE)
    return held[0] if len(held) == 1 and not is_denial else value
