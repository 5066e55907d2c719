"""From a text to the terms that it is found by.

Stored indexes hold these, so a change to them, or to `stem`, needs a migration that indexes anew.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from tercel.routing._words import FUNCTION_WORDS, WORD, fold, stem

# A `tsvector` holds 1 MB.
_MAX_TERMS = 40_000
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean join their words or their particles.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    r"\U00020000-\U0003ffff]+"
)
_JOINED = re.compile(r"[^\W_]+(?:[-_./:@][^\W_]+)*")
_NAME = re.compile(r"(?<=\w )[A-Z][A-Za-z]+")


def text_of(data: Mapping[str, Any]) -> str:
    """What a node is searched by. The summary leads, since an encoder reads only the start."""
    return " ".join([data.get("summary", ""), data["content"], *data.get("tags", ())]).strip()


def labels(kind: str | None, project: str | None) -> list[str]:
    """The terms that stand for a type and a project. No word has their form."""
    given = {"type": kind, "project": project}
    return [f"{name}={value}" for name, value in given.items() if value is not None]


def terms(text: str) -> list[str]:
    return _unique(text, frozenset())


def query_terms(query: str) -> list[str]:
    """Without words such as "the", unless they are all there is, or names, as "Will" may be."""
    names = {name.lower() for name in _NAME.findall(query)}
    return _unique(query, FUNCTION_WORDS - names) or terms(query)


def _unique(text: str, skipped: frozenset[str]) -> list[str]:
    return list(dict.fromkeys(_terms(text, skipped)))[:_MAX_TERMS]


def _terms(text: str, skipped: frozenset[str]) -> Iterator[str]:
    folded = unicodedata.normalize("NFC", fold(text))  # Folding takes Korean syllables apart.
    for joined in _JOINED.findall(_UNSPACED.sub(" ", folded)):
        words = WORD.findall(joined)
        yield from (_stem(word) for word in words if word not in skipped)
        if len(words) > 1:  # "INC-4821" is rarer than either part, and may be typed "INC4821".
            yield _stem("".join(words))
    for run in _UNSPACED.findall(folded):
        yield from run
        yield from map("".join, pairwise(run))


def _stem(word: str) -> str:
    return stem(word) if word.isalpha() else word
