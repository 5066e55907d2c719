"""From a text to the terms that it is found by.

Stored indexes hold these, so any change to them needs a migration that indexes anew.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

# A `tsvector` holds 1 MB.
_MAX_TERMS = 40_000
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean join their words or their particles.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    r"\U00020000-\U0003ffff]+"
)
_WORD = re.compile(r"[^\W_]+")
_JOINED = re.compile(r"[^\W_]+(?:[-_./:@][^\W_]+)*")
_NAME = re.compile(r"(?<=\w )[^\W\d_]{2,}")
_MAX_STEMMED_CHARS = 40
_STOP_WORDS = frozenset(
    """a about also am an and any are as at be been being both but by can could did do does each
    for from had has have he her here him his how i if in into is it its just let like may me
    might must my need needs of one or our please s she should so some t than that the their them
    then there these they this those to too us want was we were what when where which while who
    whose will with would you your""".split()  # noqa: SIM905 - a list would take 100 lines
)


def text_of(data: Mapping[str, Any]) -> str:
    """What a node is searched by. The summary leads, since an encoder reads only the start."""
    return " ".join([data.get("summary", ""), data["content"], *data.get("tags", ())]).strip()


def labels(kind: str | None, project: str | None) -> list[str]:
    """The terms that stand for a type and a project. No word has their form."""
    given = {"type": kind, "project": project}
    return [f"{name}={value}" for name, value in given.items() if value is not None]


def terms(text: str) -> list[str]:
    return _unique(text, frozenset())


def names(text: str) -> list[str]:
    """The words that have a capital in the middle of a sentence."""
    return [word for word in _NAME.findall(text) if word[0].isupper()]


def key_terms(text: str) -> list[str]:
    """Without words such as "the", unless they are names, as "Will" may be."""
    return _unique(text, _STOP_WORDS - {name.lower() for name in names(text)})


def fold(text: str) -> str:
    """`text` without case or accents."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _unique(text: str, skipped: frozenset[str]) -> list[str]:
    return list(dict.fromkeys(_terms(text, skipped)))[:_MAX_TERMS]


def _terms(text: str, skipped: frozenset[str]) -> Iterator[str]:
    folded = unicodedata.normalize("NFC", fold(text))  # Folding takes Korean syllables apart.
    for joined in _JOINED.findall(_UNSPACED.sub(" ", folded)):
        words = _WORD.findall(joined)
        yield from (_stem(word) for word in words if word not in skipped)
        if len(words) > 1:  # "INC-4821" is rarer than either part, and may be typed "INC4821".
            yield _stem("".join(words))
    for run in _UNSPACED.findall(folded):
        yield from run
        yield from map("".join, pairwise(run))


def _stem(word: str) -> str:
    return _english_stem(word) if word.isalpha() and len(word) <= _MAX_STEMMED_CHARS else word


@lru_cache(maxsize=50_000)
def _english_stem(word: str) -> str:
    # Not `stemmer("english")`, which gives way to PyStemmer, whose version may stem differently.
    from snowballstemmer.english_stemmer import EnglishStemmer  # type: ignore[import-untyped]

    return str(EnglishStemmer().stemWord(word))  # One cannot be shared between threads.
