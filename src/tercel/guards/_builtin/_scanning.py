"""What the orbitals that search text share: blocking, redacting, structures and streams.

A fixed lookahead cannot serve a stream here. A private key or a run of invisible characters may
be of any length, and the gate counts characters after redaction has changed their number. So these
orbitals declare a lookahead of 0 and do their own holding back: they rewrite a partial draft to the
part of it that no further text can change.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from tercel._runtime import check_cancelled
from tercel.errors import CallError
from tercel.guards._builtin._base import SomeNames, ToolOrbital
from tercel.guards._orbital import OrbitalContext, Verdict, require_choice
from tercel.guards._settings import Text
from tercel.messages import CallResult
from tercel.tools import jsonable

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


Span = tuple[int, int]  # As `re` gives one; nothing to do with tracing.
ScanAction = Literal["block", "redact"]

_NAMELESS = ("value", "values", "old", "new", "current")
_SUBJECTS = {"input": "message", "output": "reply", "call": "call", "result": "result"}


class Detector(Protocol):
    kind: str

    def find(self, text: str, field: str) -> Iterable[Span]:
        """The matches in `text`, which is the value of `field` if it is part of a structure."""

    def settled(self, text: str) -> int:
        """A place before which more text can start no match and withdraw none.

        A match that reaches this place may still grow.
        """


class TooManyMatches(Exception):
    """Finding the rest would not take linear time."""


class _Found(NamedTuple):
    start: int
    end: int
    kind: str


@dataclass(kw_only=True, eq=False, repr=False)
class ScanningOrbital(ToolOrbital):
    """Blocks or redacts what `_detectors` find, on any side.

    Attributes:
        _reason: the label of its verdicts.
        _sought: what it looks for, in the words of the default reply.
    """

    _reason: ClassVar[str]
    _sought: ClassVar[str]
    _instant_chars = 1000  # Up to here, a search costs less than a thread.

    action: ScanAction = "redact"
    replacement: Text | None = None
    reply: Text | None = None
    guidance: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        Verdict.block(self.reply, guidance=self.guidance)  # It refuses to have both.
        self.lookahead = 0
        self._detectors: Sequence[Detector] = ()

    def _views(self, text: str) -> list[View]:
        return [fold(text)]

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        if ctx.call and not self.covers(ctx.call.name):
            return Verdict.allow(annotations={"found": {}})
        counts: Counter[str] = Counter()
        try:
            cleaned, reason = self._clean(ctx, counts), self._reason
            is_blocked = bool(counts) and (self.action == "block" or not _is_accepted(ctx, cleaned))
        except TooManyMatches:
            is_blocked, reason = True, "too_many_matches"
        notes = {"found": dict(counts)}
        if is_blocked:
            usual = f"The {_SUBJECTS[ctx.side]} was blocked because it holds {self._sought}."
            reply = None if self.guidance else self.reply or usual
            return Verdict.block(reply, guidance=self.guidance, reason=reason, annotations=notes)
        if counts or ctx.partial:
            return Verdict.rewrite(cleaned, reason=reason, annotations=notes)
        return Verdict.allow(annotations=notes)

    def _clean(self, ctx: OrbitalContext, counts: Counter[str]) -> Any:
        call = ctx.call
        if call is None:
            return self._clean_text(ctx.message, "", counts, partial=ctx.partial)
        if isinstance(call, CallResult):
            value = call.error.message if call.error else call.result
            return self._clean_value(jsonable(value), "", counts)
        declared = ctx.tool.parameters["properties"] if ctx.tool else call.arguments
        return self._clean_dict(jsonable(call.arguments), counts, "", declared)

    def _clean_value(self, value: Any, field: str, counts: Counter[str]) -> Any:
        if isinstance(value, dict):
            return self._clean_dict(value, counts, field)
        if isinstance(value, list):
            return [self._clean_value(item, field, counts) for item in value]
        if value is None or isinstance(value, bool):
            return value
        cleaned = self._clean_text(text := str(value), field, counts)
        return value if cleaned == text else cleaned

    def _clean_dict(
        self, value: dict[str, Any], counts: Counter[str], field: str, kept: Collection[str] = ()
    ) -> dict[str, Any]:
        cleaned: dict[str, Any] = {}
        repeats: Counter[str] = Counter()
        for key, item in value.items():
            name = marked = key if key in kept else self._clean_text(key, "", counts)
            while name != key and (name in cleaned or name in value):  # No entry may be lost.
                repeats[marked] += 1
                name = f"{marked} {repeats[marked] + 1}"
            cleaned[name] = self._clean_value(item, _field_of(key, value, field), counts)
        return cleaned

    def _clean_text(
        self, text: str, field: str, counts: Counter[str], *, partial: bool = False
    ) -> str:
        check_cancelled()
        views = self._views(text)
        found = _merged(
            _Found(view.start(start), view.end(end), detector.kind)
            for view in views
            for detector in self._detectors
            for start, end in detector.find(view.text, field)
        )
        if partial:
            # A reply is trimmed at its end, so what white space follows is not yet followed.
            ends = [(view, view.text.rstrip()) for view in views]
            cut = min(view.end(one.settled(rest)) for view, rest in ends for one in self._detectors)
            cut = min([cut, *(one.start for one in found if one.end >= cut)])
            text, found = text[:cut], [one for one in found if one.start < cut]
        pieces, position = [], 0
        for start, end, kind in found:
            counts[kind] += 1
            pieces += [text[position:start], self.replacement or f"[{kind.upper()}]"]
            position = end
        return "".join([*pieces, text[position:]])


def _field_of(key: str, entry: Mapping[str, Any], outer: str) -> str:
    """What a value is called, also in `{"name": "password", "value": ...}` and under a password."""
    if key.lower() not in _NAMELESS:
        return key
    labels = (label for name, label in entry.items() if name.lower() in ("name", "key"))
    return next((label for label in labels if isinstance(label, str)), outer)


def _merged(found: Iterable[_Found]) -> list[_Found]:
    """Matches that overlap become one, of the first one's kind, so no end of either is left."""
    merged: list[_Found] = []
    for one in sorted(found, key=lambda one: (one.start, -one.end)):
        if merged and one.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, one.end))
        else:
            merged.append(one)
    return merged


def _is_accepted(ctx: OrbitalContext, cleaned: Any) -> bool:
    """A marker may not fit an argument's type. As an error, `on_error` could let the call run."""
    if ctx.side == "call" and ctx.tool:
        try:
            ctx.tool.coerce(cleaned)
        except CallError:
            return False
    return True


# Detectors made of tercel's own patterns, each confirmed by a checksum or by its context.
#
# They use `re`, for its look-arounds and its low cost on short text. Whoever adds a pattern keeps
# three rules, on which linear time and streaming rest:
#
# - The pattern still matches if the text is cut `_OVERLAP_CHARS` after the start of a match.
# - An attempt that fails reads a bounded number of characters, or a run that only a bounded number
#   of attempts can reach. That holds for `confirm` too.
# - A match is decided by what comes before it and by its own word; or else that word holds the
#   detector's `sign`, and `reach` characters from there decide it.

Match = re.Match[str]
Confirm = Callable[[Match], Span | None]

# What ends a word: white space, and the scripts that are written without it.
BREAK = r"\s\u0e00-\u0eff\u2e80-\ud7ff"
# JSON text has an escape where a line starts.
START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"

_WORD_BREAK = re.compile(f"[{BREAK}]", re.ASCII)
_CUE_CHARS = 40
_WINDOW_CHARS = 32_768
_OVERLAP_CHARS = 4096


def regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def when(is_right: Callable[[Match], object]) -> Confirm:
    """Confirms the group named `value`, or else the whole match."""
    return lambda match: (
        match.span(match.re.groupindex.get("value", 0)) if is_right(match) else None
    )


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


@dataclass
class ShapeDetector:
    """Finds one kind of thing. Text without the `sign` is not searched.

    Attributes:
        shapes: each pattern, and what gives the span of a true match.
        claims: whether a field's name shows all of its value to be of this kind.
    """

    kind: str
    sign: re.Pattern[str]
    shapes: Mapping[re.Pattern[str], Confirm]
    reach: int = 0
    claims: Callable[[str, str], bool] | None = None

    def find(self, text: str, field: str) -> Iterator[Span]:
        if field and self.claims and self.claims(field[-_CUE_CHARS:], text):
            yield 0, len(text)
            return
        lead = f"{field[-_CUE_CHARS:]}: " if field else ""  # The name is a cue like any other.
        if not _search(self.sign, text := lead + text):
            return
        for pattern, confirm in self.shapes.items():
            position = 0
            while match := _search(pattern, text, position):
                check_cancelled()
                if (span := confirm(match)) and span[1] > len(lead):
                    yield max(span[0] - len(lead), 0), span[1] - len(lead)
                # A true match may begin inside a false one.
                position = span[1] if span else match.start() + 1

    def settled(self, text: str) -> int:
        sign = self.sign.search(text, max(len(text) - self.reach, 0))
        position = sign.start() if sign else len(text)
        gap = _WORD_BREAK.search(text[:position][::-1])  # Before the word that holds it.
        return position - gap.start() if gap else 0


@dataclass(kw_only=True, eq=False, repr=False)
class KindsOrbital(ScanningOrbital):
    """Finds `kinds`, or by default all that it knows."""

    kinds: SomeNames | None = None

    def _choose(self, *known: ShapeDetector) -> None:
        names = [one.kind for one in known]
        wanted = [require_choice("a kind", kind, names) for kind in self.kinds or names]
        self._detectors = [one for one in known if one.kind in wanted]
        self.kinds = tuple(one.kind for one in self._detectors)
