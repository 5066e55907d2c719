"""Words, reduced far enough that a request's can be compared with a tool's."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache

WORD = re.compile(r"[^\W_]+")
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ings?|ions?|ies|ied|es|ed|ly|e|y|(?<!s)s)$")
_MIN_SHARED_START = 4
_MAX_ENDING = 3
_MAX_CACHED_CHARS = 2000

FUNCTION_WORDS = frozenset(
    """a about also am an and any are as at be been being both but by can could did do does each
    for from had has have he her here him his how i if in into is it its just let like may me
    might must my need needs of one or our please s she should so some t than that the their them
    then there these they this those to too us want was we were what when where which while who
    whose will with would you your""".split()  # noqa: SIM905 - a list would take 100 lines
)


def fold(text: str) -> str:
    """`text` without case or accents."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def split_name(name: str) -> str:
    """`getWeather` or `get_weather` as plain words."""
    return " ".join(WORD.findall(_CAMEL.sub(" ", name)))


def stem(word: str) -> str:
    return _SUFFIX.sub("", fold(word))


def stems(text: str) -> frozenset[str]:
    """The stems of the words in `text` that carry meaning."""
    # A cache of whole requests would hold gigabytes in a server.
    return _stems(text) if len(text) <= _MAX_CACHED_CHARS else _stems.__wrapped__(text)


@lru_cache(maxsize=32_768)
def _stems(text: str) -> frozenset[str]:
    words = set(fold(split_name(text)).split())
    return frozenset(stem(word) for word in words - FUNCTION_WORDS)


def family(stem: str) -> str:
    """What all stems that are akin have in common."""
    return stem[:_MIN_SHARED_START]


def akin(one: str, other: str) -> bool:
    """Whether two stems are forms of one word, as `child` and `children` are."""
    short, long = sorted((one, other), key=len)
    if len(short) < _MIN_SHARED_START or not short.isalpha():
        return short == long
    return long.startswith(short) and len(long) - len(short) <= _MAX_ENDING
