"""Telling a value that is rightly derived from one that is made up.

A currency's code, a shell command and the cards in a deck are found nowhere in the request. What
tells them from inventions is the kind of parameter, and the model's own odds: it is sure of what
follows from the request, and spreads its odds over what does not. With a short list of choices it
is sure in any case, so there the request must also hold a word of like meaning.
"""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

from tercel.routing._grounding._cues import spare_words
from tercel.routing._grounding._evidence import Span
from tercel.routing._grounding._find_text import find_words
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Search, Source
from tercel.routing._words import split_name

ABBREVIATION = re.compile(r"[A-Z]{1,5}(?:[./][A-Z]{1,4})?|[a-z]{2}(?:[-_][A-Z]{2})?|\w+/\w+")

_POSSIBLE = 0.25
_LIKELY = 0.5
_SURE = 0.7
_VERY_SURE = 0.85
_RELATED = 0.35
_SYNONYM = 0.6
_MAX_COMPARED = 64
_NAME = re.compile(r"(?<=[\w,] )[A-Z]\w+(?: [A-Z]\w+){0,3}")
_EXAMPLE = re.compile(r"\b(?:e\.?g\b|such as|for example|for instance|like|example)(.*)", re.I)


def unfound_source(value: Any, parameter: Parameter, odds: float | None, search: Search) -> Source:
    """The source of a value that the conversation does not hold. `odds` may be unknown."""
    if value is None or parameter.is_default(value):
        return "default"
    if parameter.choices:
        follows = value in parameter.choices and _choice_follows(value, parameter, odds, search)
    elif parameter.required:
        follows = _follows(value, parameter, odds, search)
    else:
        is_code = isinstance(value, str) and ABBREVIATION.fullmatch(value)
        follows = bool(is_code and _reaches(odds, _VERY_SURE) and spare_words(search))
    return "derived" if follows else "nowhere"


def abbreviated_name(value: Any, search: Search) -> tuple[Span, ...]:
    """The unused name that a code such as `JPY` or `NY` is short for, if the request has one."""
    if not (isinstance(value, str) and len(value) > 1 and value.isupper() and value.isalpha()):
        return ()
    request = search.request
    for name in _NAME.finditer(request.text):
        letters = name[0].upper()
        is_like = letters[0] == value[0] and value[1] in letters[1:]
        if is_like and search.wear(request, *name.span()) == (False, False):
            return (name.span(),)
    return ()


def _reaches(odds: float | None, bar: float) -> bool:
    return odds is None or odds >= bar


def _choice_follows(value: Any, parameter: Parameter, odds: float | None, search: Search) -> bool:
    if len(parameter.choices) == 1 or isinstance(value, bool):
        return parameter.required
    text, words = search.request.text, spare_words(search)[:_MAX_COMPARED]
    if not words:
        return False
    if search.likeness is None or not isinstance(value, str):
        return _reaches(odds, _SURE if parameter.required else _VERY_SURE)
    phrases = [text[word.start : word.end] for word in words]
    phrases += [text[a.start : b.end] for a, b in pairwise(words) if b.start - a.end == 1]
    (likeness,) = search.likeness([split_name(value)], phrases)
    if not parameter.required:
        said = {word.stem for word in words}
        is_named = len(parameter.label & said) > len(parameter.label) / 2
        return (likeness >= _SYNONYM or is_named) and _reaches(odds, _LIKELY)
    if odds is None:
        return likeness >= _RELATED
    return odds >= (_LIKELY if likeness >= _RELATED else _VERY_SURE)


def _follows(value: Any, parameter: Parameter, odds: float | None, search: Search) -> bool:
    if isinstance(value, bool):
        return True
    if value in ("", [], {}) or parameter.kind in ("date", "time"):
        return False
    # However sure the model is of "10 minutes", an amount has to come from somewhere.
    quantities = (quantity for passage in search.passages for quantity in passage.quantities)
    if parameter.unit and all(quantity.loose for quantity in quantities):
        return False
    is_explained = re.search(rf"(?<!\w){re.escape(str(value))}(?!\w)", parameter.description)
    if parameter.identifies:
        return bool(is_explained) and isinstance(value, int) and _reaches(odds, _LIKELY)
    if isinstance(value, str):
        if parameter.is_program:
            return True
        if parameter.is_composed and find_words(value, search.request, search, share=0.0):
            return True
        if ABBREVIATION.fullmatch(value):
            return _reaches(odds, _POSSIBLE)
    examples = _EXAMPLE.search(parameter.description)
    if is_explained and examples and str(value) in examples[1]:
        return False
    if odds is None:
        return bool(is_explained)
    return odds >= (_LIKELY if is_explained else _SURE)
