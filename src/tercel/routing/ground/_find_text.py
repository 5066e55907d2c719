"""Finding a text, and putting back exactly what the model copied carelessly."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import islice

from tercel.routing.english import WORD, fold, split_name, stem, stems
from tercel.routing.ground._evidence import Passage, Span, is_code, words_of
from tercel.routing.ground._find_path import find_path
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace

_MIN_LIKENESS = 0.75
_MIN_LIKENESS_OF_WORDS = 0.6
_MIN_SHARE_OF_QUOTE = 0.6
_MIN_SHARE_OF_WORDS = 0.5
_MIN_DIGITS = 5
_MAX_COMPARED_CHARS = 1000
_MAX_CANDIDATES = 200
_TOKEN = re.compile(r"[^\s,.;:!?()\"“”«»¿¡]+")
_AFFIXED = re.compile(r"(?:[dl]['’])?(.+?)(?:['’][a-z]{1,3})?", re.DOTALL)
# Other scripts join words to their neighbours, and so have no boundaries to respect.
_LATIN = r"[0-9A-Za-zÀ-ÖØ-öø-ɏḀ-ỿ\u0300-\u036f]"
_SCHEME = re.compile(r"^https?://")
_DICTATED = str.maketrans({"@": " at ", ".": " dot ", "_": " underscore ", "-": " dash "})
_CONTAINER = re.compile(r"\b(?:parent|contain(?:s|ing)|hold(?:s|ing))\b", re.IGNORECASE)


def find_text(value: str, parameter: Parameter, search: Search) -> Trace | None:
    meaning = stems(value)
    is_quoted = any(search.request.text[a:b] == value for a, b in search.request.quotes)
    is_bare_name = bool(meaning) and meaning <= search.own_words | parameter.label
    if not (is_quoted or WORD.search(value) or value in search.request.text.split()):
        return None  # Punctuation is no value.
    if not value.strip() or (is_bare_name and not is_quoted and not is_code(value)):
        return None
    if parameter.is_email and "@" not in value:
        return None
    if trace := find_path(value, search):
        return trace
    for find in (_copied, _respelled, _miscopied):
        for passage in search.passages:
            if trace := find(value, parameter, passage, search):
                return trace
    must_be_whole = parameter.identifies or (is_code(value) and not parameter.is_composed)
    share = 1.0 if must_be_whole else _MIN_SHARE_OF_WORDS
    # A path can be put together from the request's words; an id cannot.
    if not (must_be_whole and re.search(r"\d", value)) and "id" not in parameter.label:
        for passage in search.passages:
            if trace := find_words(value, passage, search, share):
                return trace
    return None


def find_words(value: str, passage: Passage, search: Search, share: float = 1.0) -> Trace | None:
    """Find at least `share` of the words in `value`, in any form and any order."""
    words = words_of(split_name(value))
    words = [word for word in words if word.meaningful] or words
    places = (passage.places(word.stem) for word in words)
    spans = [search.freshest(passage, found) for found in places if found]
    if not spans or len(spans) < share * len(words):
        return None
    return Trace.at(value, passage, *spans)


def _copied(value: str, parameter: Parameter, passage: Passage, search: Search) -> Trace | None:
    places = _occurrences(value, passage)
    if not places:
        return None
    whole = {*passage.quotes, *passage.codes}
    span = search.freshest(passage, [place for place in places if place in whole] or places)
    for start, end in passage.quotes:
        # Every string in a JSON result looks like a quotation, but only the user's must be whole.
        is_most = passage.origin == "request" and len(value) >= _MIN_SHARE_OF_QUOTE * (end - start)
        is_within = is_most and start <= span[0] and span[1] <= end
        if span == (start, end) or (is_within and not _is_shared(value, (start, end), search)):
            return _restored(value, parameter, passage, (start, end))
    for start, end in passage.codes:
        if span == (start, end):
            return _restored(value, parameter, passage, span)
        if start <= span[0] and span[1] <= end and parameter.identifies:
            return _part_of_code(value, span, (start, end), parameter, passage, search)
    return Trace.at(value, passage, span)


def _occurrences(value: str, passage: Passage) -> list[Span]:
    before = f"(?<!{_LATIN})" if value[0].isalnum() else ""
    after = f"(?!{_LATIN})" if value[-1].isalnum() else ""
    matches = re.finditer(before + re.escape(value) + after, passage.text, re.IGNORECASE)
    return [match.span() for match in matches]


def _restored(value: str, parameter: Parameter, passage: Passage, span: Span) -> Trace:
    """The text at `span`, unless the parameter's pattern asks for the model's form of it."""
    original = passage.text[slice(*span)]
    return Trace.at(original if parameter.allows(original) else value, passage, span)


def _is_shared(value: str, span: Span, search: Search) -> bool:
    """Whether other values take the rest of `span`, as a first name does beside a last."""
    rest = search.request.text[slice(*span)].lower().replace(value.lower(), " ", 1)
    others = (other.lower() for other in search.other_texts(value) if len(other) > 1)
    return not search.is_free(*span) or any(other in rest for other in others)


def _part_of_code(
    value: str, span: Span, whole: Span, parameter: Parameter, passage: Passage, search: Search
) -> Trace:
    """Tell a code cut short from a thing within it, like the id in a URL."""
    code = passage.text[slice(*whole)]
    is_labelled = passage.text[whole[0] : span[0]].endswith(("=", ":", "#", "@"))
    is_users = "@" in code and "@" not in value
    is_shared = passage is search.request and _is_shared(value, whole, search)
    if is_labelled or is_users or is_shared or _CONTAINER.search(search.request.text):
        return Trace.at(value, passage, span)
    is_folder = span[0] == whole[0] and code[len(value) :].startswith(("/", "\\"))
    if is_folder and passage is not search.request:
        return Trace.at(value, passage, span)  # A listing names its own folder in this way.
    if len(value) >= _MIN_SHARE_OF_QUOTE * len(code):
        return _restored(value, parameter, passage, whole)
    # To act on a folder above the one that was named is far worse than to ask.
    is_above = span[0] == whole[0] and value.startswith(("/", "~")) and passage is search.request
    return Trace(value, "nowhere") if is_above else Trace.at(value, passage, span)


def _respelled(value: str, parameter: Parameter, passage: Passage, search: Search) -> Trace | None:
    """The same value in another spelling, where the model's is the one to keep."""
    spellings = {_SCHEME.sub("", value), _SCHEME.sub("", value).translate(_DICTATED)}
    if passage.origin != "request":
        spellings |= {json.dumps(value, ensure_ascii=plain)[1:-1] for plain in (True, False)}
    places = [s for one in sorted(spellings - {value, ""}) for s in _occurrences(one, passage)]
    digits = re.sub(r"\D", "", value)
    if not places and len(digits) >= _MIN_DIGITS and re.fullmatch(r"[\d ().+-]{,40}", value):
        pattern = rf"(?<!\d)(?<!\d[ .-]){'[ ().-]{0,2}'.join(digits)}(?![ .-]?\d)"
        places = [match.span() for match in re.finditer(pattern, passage.text)]
    return Trace.at(value, passage, search.freshest(passage, places)) if places else None


def _miscopied(value: str, parameter: Parameter, passage: Passage, search: Search) -> Trace | None:
    if len(value) > _MAX_COMPARED_CHARS:
        return None
    codes = passage.codes if parameter.identifies or is_code(value) else []
    phrases = list(islice(_foreign_phrases(passage.text, len(value.split())), _MAX_CANDIDATES))
    folded = fold(value)
    found: dict[str, tuple[bool, float, Span]] = {}
    for span in (*passage.quotes[:_MAX_CANDIDATES], *phrases, *codes[:_MAX_CANDIDATES]):
        is_taken, is_spent = search.wear(passage, *span)
        if is_taken or span[1] - span[0] > 2 * len(value) + 2:
            continue
        original = passage.text[slice(*span)]
        matcher = SequenceMatcher(None, folded, fold(original), autojunk=False)
        if matcher.quick_ratio() < _MIN_LIKENESS or (likeness := matcher.ratio()) < _MIN_LIKENESS:
            continue
        if not _is_meant(value, original, parameter, passage, search):
            rank = (not is_spent, likeness, span)
            found[original] = max(found.get(original, rank), rank)
    ranked = sorted(found.values(), reverse=True)
    # Between two ids that are about as near, a guess could act on the wrong thing.
    is_tied = len(ranked) > 1 and (passage.origin != "request" or ranked[0][:2] == ranked[1][:2])
    if not ranked or (is_tied and not (ranked[0][1] == 1 > ranked[1][1])):
        return None
    span = ranked[0][2]
    trace = Trace.at(passage.text[slice(*span)], passage, span)
    is_prose = span not in passage.quotes and span not in codes
    return replace(trace, value=value) if is_prose and _is_base_form(value, trace.value) else trace


def _is_meant(
    value: str, original: str, parameter: Parameter, passage: Passage, search: Search
) -> bool:
    """Whether `value` differs from `original` on purpose, or is another thing altogether."""
    if original in search.other_texts(value):
        return True
    if original in value and (parameter.is_composed or not original.isascii()):
        return True
    if parameter.is_program and "*" in value and _alphanumeric(value) == _alphanumeric(original):
        return True  # x**2 for x^2.
    if passage.origin != "request":
        is_renumbered = re.findall(r"\d+", value) != re.findall(r"\d+", original)
        if "\\" in original or (is_renumbered and not passage.fresh):
            return True
    ours, theirs = (WORD.findall(fold(text)) for text in (value, original))
    added = [word for word in ours if word not in theirs]
    said = {word.stem for word in search.request.words}
    if added and passage.origin != "request":
        earlier = (one for one in search.passages if one.origin == "history" and one is not passage)
        known = said | {word.stem for one in earlier for word in one.words}
        if all(word.stem in known for word in words_of(" ".join(added))):
            return True  # An old text, brought up to date with the user's words.
    if not is_code(value) or not added:
        return False
    if all(stem(word) in said for word in added if word.isalpha() or len(added) == 1):
        return any(stem(word) in said for word in added)  # photo.jpg from "photo.png as jpg".
    new, old = "".join(added), "".join(word for word in theirs if word not in ours)
    is_unlike = SequenceMatcher(None, new, old).ratio() < _MIN_LIKENESS_OF_WORDS
    return new.isalpha() and old.isalpha() and is_unlike  # sam@ is no slip for bob@.


def _alphanumeric(text: str) -> str:
    return "".join(WORD.findall(text))


def _is_base_form(value: str, original: str) -> bool:
    """Whether only the ending differs, as it does when a language inflects a name."""
    one, other = fold(value), fold(original)
    return not value.isascii() and one != other and other.startswith(one[: max(3, len(one) - 1)])


def _foreign_phrases(text: str, length: int) -> Iterator[Span]:
    """Runs of `length` words that have letters which a small model tends to flatten."""
    tokens = [] if text.isascii() else list(_TOKEN.finditer(text))
    for first, last in zip(tokens, tokens[length - 1 :], strict=False):
        bare = _AFFIXED.fullmatch(text, first.start(), last.end())  # Zoë's, l'Élysée.
        if bare and _is_foreign(bare[1]):
            yield bare.span(1)


def _is_foreign(text: str) -> bool:
    return not text.isascii() and any(c.isalpha() and not c.isascii() for c in text)
