"""Choices that a description spells out in words, where the schema has no enum to say so."""

from __future__ import annotations

import re
from functools import lru_cache

from tercel.routing.english import WORD, stems

_MAX_CHARS = 2000
_CODE = re.compile(
    r"""(?<![\w.-])['"]?(\d{1,6})['"]?"""
    r"(?: ?[:=] ?| [-–] | (?:represents|corresponds to|stands for|means|indicates|is|for|to) )"
    r"([^\d,;.()]+)"
)
_LISTING = re.compile(
    r"\b(?:options|choices|(?:valid|possible|allowed|accepted) values|one of|either|must be)\b"
    r"([^.]*)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""(?<!\w)(['"])([^'"]+)\1""")
_JOINING = {"are", "is", "include", "one", "of", "either", "or", "and"}


@lru_cache(maxsize=1024)
def legend(description: str) -> dict[int, frozenset[str]]:
    """For "1 for a small box, 2 for a large box", each code and the stems that set it apart."""
    meanings = {int(m[1]): stems(m[2]) for m in _CODE.finditer(description[:_MAX_CHARS])}
    if len(meanings) < 2:
        return {}
    shared = frozenset.intersection(*meanings.values())
    return {code: words - shared for code, words in meanings.items() if words - shared}


def listed_options(description: str) -> list[str]:
    """The quoted words in "Options are 'hot' or 'cold'". Mere examples are not options."""
    listing = _LISTING.search(description[:_MAX_CHARS])
    # With any other word, as in "or a branch's name", the list is open.
    if not listing or not set(WORD.findall(_QUOTED.sub("", listing[1]).lower())) <= _JOINING:
        return []
    options = [match[2] for match in _QUOTED.finditer(listing[1])]
    return options if len(options) > 1 else []
