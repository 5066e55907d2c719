"""Text as it reads, so that invisible and full-width characters hide nothing."""

from __future__ import annotations

import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

# Beside the format characters and surrogates: joiners, fillers and variation selectors.
_INVISIBLE = frozenset({0x034F, 0x115F, 0x1160, 0x17B4, 0x17B5, 0x3164, 0xFFA0}).union(
    range(0x180B, 0x1810), range(0xFE00, 0xFE10), range(0xE0100, 0xE01F0)
)
# The long dashes are left out: they stand between things, not inside them.
_HYPHENS = frozenset("\u2010\u2011\u2012\u2013\u2212")


@dataclass(frozen=True)
class View:
    """A form of some text. `gaps` has the place in `text` of each character that was dropped."""

    text: str
    gaps: Sequence[int] = ()

    def start(self, index: int) -> int:
        """Where in the original the character at `index` is."""
        return index + bisect_right(self.gaps, index)

    def end(self, index: int) -> int:
        """Where in the original the character before `index` ends."""
        return self.start(index - 1) + 1 if index else 0


def fold(text: str) -> View:
    """Drop what is invisible, and write other forms of ASCII's characters and digits in ASCII.

    Each character is folded alone, so the view of a text starts with the view of its start.
    """
    if text.isascii():
        return View(text)
    table = {ord(char): _fold(char) for char in set(text)}
    folded = text.translate(table)
    if len(folded) == len(text):
        return View(folded)
    dropped = (index for index, char in enumerate(text) if table[ord(char)] is None)
    return View(folded, [index - count for count, index in enumerate(dropped)])


@lru_cache(maxsize=8192)
def _fold(char: str) -> str | None:
    category = unicodedata.category(char)
    if category in ("Cf", "Cs") or ord(char) in _INVISIBLE:
        return None
    if category == "Nd":
        return str(unicodedata.decimal(char))
    if char in _HYPHENS:
        return "-"
    plain = unicodedata.normalize("NFKC", char)
    # A footnote's raised digit is no part of the number before it.
    return plain if len(plain) == 1 and plain.isascii() and category != "No" else char
