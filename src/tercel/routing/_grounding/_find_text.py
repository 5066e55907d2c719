"""Finding a text, and putting back exactly what the model copied carelessly."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise

from tercel.routing._grounding._evidence import Passage, Span, is_code, words_of
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Search, Trace
from tercel.routing._words import akin, fold, split_name, stem, stems

_MIN_LIKENESS = 0.75
_MIN_SHARE_OF_QUOTE = 0.6
_MIN_SHARE_OF_WORDS = 0.5
_MAX_COMPARED_CHARS = 1000
_MAX_CANDIDATES = 200
_TOKEN = re.compile(r"[^\s,.;:!?()\"“”]+")


def find_text(value: str, parameter: Parameter, search: Search) -> Trace | None:
    meaning = stems(value)
    is_quoted = any(search.request.text[a:b] == value for a, b in search.request.quotes)
    is_bare_name = bool(meaning) and meaning <= search.own_words | parameter.label
    if not value.strip() or (is_bare_name and not is_quoted and not is_code(value)):
        return None
    if parameter.is_email and "@" not in value:
        return None
    for find in (_copied, _miscopied):
        for passage in search.passages:
            if trace := find(value, parameter, passage, search):
                return trace
    must_be_whole = parameter.identifies or (is_code(value) and not parameter.is_composed)
    share = 1.0 if must_be_whole else _MIN_SHARE_OF_WORDS
    if not (must_be_whole and re.search(r"\d", value)):
        for passage in search.passages:
            if trace := find_words(value, passage, search, share):
                return trace
    return _only_quote(parameter, search)


def find_words(value: str, passage: Passage, search: Search, share: float = 1.0) -> Trace | None:
    """Find at least `share` of the words in `value`, in any form and any order."""
    words = words_of(split_name(value))
    words = [word for word in words if word.meaningful] or words
    spans = []
    for word in words:
        places = [(w.start, w.end) for w in passage.words if akin(w.stem, word.stem)]
        places = (
            places
            or [  # "Pick up" for `pickup`.
                (a.start, b.end)
                for a, b in pairwise(passage.words)
                if stem(passage.text[a.start : a.end] + passage.text[b.start : b.end]) == word.stem
            ]
        )
        if places:
            spans.append(min(places, key=lambda span: search.wear(passage, *span)))
    if not spans or len(spans) < share * len(words):
        return None
    return Trace.at(value, passage, *spans)


def _copied(value: str, parameter: Parameter, passage: Passage, search: Search) -> Trace | None:
    # Scripts that are written without spaces have no word boundaries to respect.
    before = r"(?<![0-9A-Za-z])" if value[0].isalnum() else ""
    after = r"(?![0-9A-Za-z])" if value[-1].isalnum() else ""
    matches = re.finditer(before + re.escape(value) + after, passage.text, re.IGNORECASE)
    whole = {*passage.quotes, *passage.codes}
    span = min(
        (match.span() for match in matches),
        key=lambda span: (span not in whole, search.wear(passage, *span)),
        default=None,
    )
    if span is None:
        return None
    for start, end in passage.quotes:
        is_most = len(value) >= _MIN_SHARE_OF_QUOTE * (end - start)
        is_shared = search.wear(passage, start, end)[0]
        if start <= span[0] and span[1] <= end and is_most and not is_shared:
            return Trace.at(passage.text[start:end], passage, (start, end))
    for start, end in passage.codes:
        code = passage.text[start:end]
        is_labelled = re.search(r"[=:#]$", passage.text[start : span[0]])
        is_part = parameter.identifies and not is_labelled and _is_of_a_kind(value, code)
        if span == (start, end) or (start <= span[0] and span[1] <= end and is_part):
            return Trace.at(code, passage, (start, end))
    return Trace.at(value, passage, span)


def _is_of_a_kind(part: str, code: str) -> bool:
    """Whether `part` is `code` cut short, and not a thing within it, like the id in a URL."""
    return len(part) >= _MIN_SHARE_OF_QUOTE * len(code)


def _miscopied(value: str, parameter: Parameter, passage: Passage, search: Search) -> Trace | None:
    if len(value) > _MAX_COMPARED_CHARS:
        return None
    places = [*passage.quotes, *_foreign_phrases(passage.text, len(value.split()))]
    if parameter.identifies or is_code(value):
        places += passage.codes
    best: tuple[float, Span] | None = None
    for start, end in places[:_MAX_CANDIDATES]:
        original = passage.text[start:end]
        is_built_around = original in value and (parameter.is_composed or not original.isascii())
        if search.wear(passage, start, end)[0] or is_built_around:
            continue
        matcher = SequenceMatcher(None, fold(value), fold(original), autojunk=False)
        if matcher.real_quick_ratio() >= _MIN_LIKENESS and matcher.ratio() >= _MIN_LIKENESS:
            best = max(best or (0.0, (0, 0)), (matcher.ratio(), (start, end)))
    return Trace.at(passage.text[slice(*best[1])], passage, best[1]) if best else None


def _foreign_phrases(text: str, length: int) -> Iterator[Span]:
    """Runs of `length` words that have letters which a small model tends to flatten."""
    tokens = [] if text.isascii() else list(_TOKEN.finditer(text))
    for first, last in zip(tokens, tokens[length - 1 :], strict=False):
        phrase = text[first.start() : last.end()]
        if any(letter.isalpha() and not letter.isascii() for letter in phrase):
            yield first.start(), last.end()


def _only_quote(parameter: Parameter, search: Search) -> Trace | None:
    """The request's one unused quotation in another script, which the model translated."""
    request = search.request
    free = [span for span in request.quotes if search.wear(request, *span) == (False, False)]
    if len(free) != 1 or not parameter.required or parameter.identifies:
        return None
    text = request.text[slice(*free[0])]
    return None if text.isascii() else Trace.at(text, request, free[0])
