"""Detectors made of tercel's own patterns, each confirmed by a checksum or by its context.

They use `re`, for its look-arounds and its low cost on short text. Whoever adds a pattern keeps
three rules, on which linear time and streaming rest:

- The pattern still matches if the text is cut `_OVERLAP_CHARS` after the start of a match.
- An attempt that fails reads a bounded number of characters, or a run that only a bounded number
  of attempts can reach. That holds for `confirm` too.
- A match is decided by what comes before it and by its own word; or else that word holds the
  detector's `sign`, and `reach` characters from there decide it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tercel._runtime import check_cancelled
from tercel.guards._builtin._scanning import Span
from tercel.guards._orbital import require_choice

Match = re.Match[str]
Confirm = Callable[[Match], Span | None]

# What ends a word: white space, and the scripts that are written without it.
BREAK = r"\s\u0e00-\u0eff\u2e80-\ud7ff"
# JSON text has an escape where a line starts.
START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"

_WORD = re.compile(rf"[^{BREAK}]*", re.ASCII)
_CUE_CHARS = 40
_WINDOW_CHARS = 32_768
_OVERLAP_CHARS = 4096


def regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def sought(match: Match) -> Span:
    """The group named `value`, or else the whole match."""
    return match.span("value" if "value" in match.re.groupindex else 0)


def when(is_right: Callable[[Match], object]) -> Confirm:
    return lambda match: sought(match) if is_right(match) else None


def follows(cue: re.Pattern[str], match: Match) -> bool:
    """Whether `cue` is in the few words before `match`."""
    return bool(cue.search(match.string, max(match.start() - _CUE_CHARS, 0), match.start()))


def _search(pattern: re.Pattern[str], text: str, position: int = 0) -> Match | None:
    """`pattern.search`, a window at a time: even in a thread, one search holds up the loop."""
    while (end := position + _WINDOW_CHARS) + _OVERLAP_CHARS < len(text):
        check_cancelled()
        near = pattern.search(text, position, end + _OVERLAP_CHARS)
        if near is None or near.start() >= end:
            position = end
        elif match := pattern.match(text, near.start()):
            return match
        else:
            position = near.start() + 1
    return pattern.search(text, position)


@dataclass(frozen=True)
class Shape:
    pattern: re.Pattern[str]
    confirm: Confirm = sought

    def find(self, text: str) -> Iterator[Span]:
        position = 0
        while match := _search(self.pattern, text, position):
            check_cancelled()
            if span := self.confirm(match):
                yield span
            # A true match may begin inside a false one.
            position = span[1] if span else match.start() + 1


@dataclass(frozen=True)
class ShapeDetector:
    """Finds one kind of thing by its `shapes`. Text without the `sign` is not searched.

    Attributes:
        claims: whether a field's name shows all of its value to be of this kind.
    """

    kind: str
    sign: re.Pattern[str]
    shapes: Sequence[Shape]
    reach: int = 0
    claims: Callable[[str, str], bool] | None = None

    def find(self, text: str, field: str) -> Sequence[Span]:
        if field and self.claims and self.claims(field[-_CUE_CHARS:], text):
            return [(0, len(text))]
        lead = f"{field[-_CUE_CHARS:]}: " if field else ""  # The name is a cue like any other.
        if not _search(self.sign, text := lead + text):
            return ()
        spans = (span for shape in self.shapes for span in shape.find(text))
        return [(max(a - len(lead), 0), b - len(lead)) for a, b in spans if b > len(lead)]

    def settled(self, text: str) -> int:
        sign = self.sign.search(text, max(len(text) - self.reach, 0))
        position = sign.start() if sign else len(text)
        word = _WORD.match(text[:position][::-1])
        assert word is not None
        return position - word.end()


def choose(kinds: Iterable[str] | None, known: Sequence[ShapeDetector]) -> Sequence[ShapeDetector]:
    """The detectors of `kinds`, or all of them."""
    if kinds is None:
        return known
    wanted = [require_choice("a kind", kind, [one.kind for one in known]) for kind in kinds]
    return [one for one in known if one.kind in wanted]
