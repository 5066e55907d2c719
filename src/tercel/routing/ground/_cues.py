"""Words of the request that are still free to stand for a value."""

from __future__ import annotations

import re

from tercel.routing.english import akin, split_name, stems
from tercel.routing.ground._evidence import Word
from tercel.routing.ground._find_text import find_words
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace

_FLAG_FILLER = stems("include show use enable get return whether true false default flag set")
_DENIAL = re.compile(
    r"\b(?:no|not|don['’]?t|never|without|except|(?:instead of|rather than|other than))"
    r" (?:(?:in|the|a|an|any|include|use) ){0,2}$",
    re.IGNORECASE,
)
_STARTING_POINT = re.compile(r"\b(?:from|than|less|too|is|was) (?:the )?$", re.IGNORECASE)
_PLACE = re.compile(r"(?:on|in|to|at) (?:the|my|our|a|an)\b", re.IGNORECASE)
_SWITCH = re.compile(r"(?:power|turn|switch|state) (on|off)", re.IGNORECASE)
_ON_OR_OFF = re.compile(r"\b(?:on|off)\b", re.IGNORECASE)
_SWITCHING = re.compile(r"\b(?:turn|switch|power) (?:(?!down\b|up\b)\w+ ){0,4}$", re.IGNORECASE)
_LEAD_CHARS = 32


def spare_words(search: Search) -> list[Word]:
    """The request's words that neither name the tool nor have been used for a value."""
    return [
        word
        for word in search.request.words
        if word.meaningful
        and search.is_free(word.start, word.end)
        and not any(akin(word.stem, own) for own in search.own_words)
    ]


def mentioned_choices(parameter: Parameter, search: Search) -> list[Trace]:
    """The parameter's choices that the request names, in words not used for anything else."""
    named = (c for c in parameter.choices if isinstance(c, str) and stems(c))
    traces = (place_of_choice(choice, search) for choice in named)
    return [t for t in traces if t and all(search.is_free(*span) for span in t.spans)]


def place_of_choice(choice: str, search: Search) -> Trace | None:
    """Where the request names `choice`. "Switch it on" names `POWER_ON` beside `POWER_OFF`."""
    request, switch = search.request, _SWITCH.fullmatch(split_name(choice))
    said = list(_ON_OR_OFF.finditer(request.text)) if switch else []
    if switch and len(said) == 1 and said[0][0].lower() == switch[1].lower():
        start = said[0].start()
        verb = _SWITCHING.search(request.text, max(0, start - _LEAD_CHARS), start)
        if verb and not is_denied(search, verb.start()):
            return Trace.at(choice, request, said[0].span())
    return find_words(choice, search.request, search)


def is_denied(search: Search, start: int) -> bool:
    """Whether the request rules out the word at `start`: "not", "without"."""
    return bool(_DENIAL.search(search.request.text, max(0, start - _LEAD_CHARS), start))


def is_wished(search: Search, start: int) -> bool:
    """False where a choice is named but not asked for: "from celsius", "on the porch"."""
    text = search.request.text
    is_left = _STARTING_POINT.search(text, max(0, start - _LEAD_CHARS), start)
    is_place = _PLACE.match(text, start) and not text[:start].lower().endswith(("turn ", "switch "))
    return not (is_left or is_place or is_denied(search, start))


def denies_flag(parameter: Parameter, cue: Word, search: Search) -> bool:
    """Whether the request rules out the very thing that the flag is named for."""
    label = parameter.label - _FLAG_FILLER
    return bool(label) and all(akin(cue.stem, s) for s in label) and is_denied(search, cue.start)


def flag_cue(parameter: Parameter, search: Search) -> Word | None:
    """A word of the request that brings up what a flag is about."""
    about = (parameter.label | stems(parameter.description)) - _FLAG_FILLER
    label = parameter.label - _FLAG_FILLER
    words = spare_words(search)
    cues = (w for topic in (label, about) for w in words if any(akin(w.stem, s) for s in topic))
    return next(cues, None)
