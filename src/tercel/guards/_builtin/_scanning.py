"""What the orbitals that search text share: blocking, redacting, structures and streams.

A fixed lookahead cannot serve a stream here. A private key or a run of invisible characters may
be of any length, and the gate counts characters after redaction has changed their number. So these
orbitals declare a lookahead of 0 and do their own holding back: they rewrite a partial draft to the
part of it that no further text can change.
"""

import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from tercel._runtime import acall, check_cancelled
from tercel.errors import CallError
from tercel.guards._builtin._base import Text, ToolOrbital, require_one_answer
from tercel.guards._orbital import OrbitalContext, Verdict, instant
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


Span = tuple[int, int]
ScanAction = Literal["block", "redact"]

# Up to here a search costs less than the thread that would keep it off the loop.
_MAX_CHARS_IN_LOOP = 1000
_SUBJECTS = {"input": "message", "output": "reply", "call": "call", "result": "result"}


class Detector(Protocol):
    @property
    def kind(self) -> str: ...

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

    action: ScanAction = "redact"
    replacement: Text | None = None
    reply: Text | None = None
    guidance: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_answer(self.reply, self.guidance)
        self.lookahead = 0
        self._detectors: Sequence[Detector] = ()

    @instant(_MAX_CHARS_IN_LOOP)
    async def check(self, ctx: OrbitalContext) -> Verdict:
        if ctx.call and not self.covers(ctx.call.name):
            return Verdict.allow(annotations={"found": {}})
        if len(ctx.message) <= _MAX_CHARS_IN_LOOP:
            return self._judge(ctx)
        return await acall(lambda: self._judge(ctx))

    def _views(self, text: str) -> list[View]:
        return [fold(text)]

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        counts: Counter[str] = Counter()
        try:
            cleaned = self._clean(ctx, counts)
        except TooManyMatches:
            return self._block(ctx, "too_many_matches", counts)
        if counts and (self.action == "block" or not _is_accepted(ctx, cleaned)):
            return self._block(ctx, self._reason, counts)
        notes = {"found": dict(counts)}
        if counts or ctx.partial:
            return Verdict.rewrite(cleaned, reason=self._reason, annotations=notes)
        return Verdict.allow(annotations=notes)

    def _block(self, ctx: OrbitalContext, reason: str, counts: Counter[str]) -> Verdict:
        usual = f"The {_SUBJECTS[ctx.side]} was blocked because it holds {self._sought}."
        reply = None if self.guidance else self.reply or usual
        notes = {"found": dict(counts)}
        return Verdict.block(reply, guidance=self.guidance, reason=reason, annotations=notes)

    def _clean(self, ctx: OrbitalContext, counts: Counter[str]) -> Any:
        call = ctx.call
        if call is None:
            return self._clean_text(ctx.message, "", counts, partial=ctx.partial)
        if isinstance(call, CallResult):
            value = call.error.message if call.error else call.result
            return self._clean_value(jsonable(value), "", counts)
        declared = ctx.tool.parameters["properties"] if ctx.tool else call.arguments
        return self._clean_dict(jsonable(call.arguments), counts, kept=declared)

    def _clean_value(self, value: Any, field: str, counts: Counter[str]) -> Any:
        if isinstance(value, dict):
            return self._clean_dict(value, counts)
        if isinstance(value, list):
            return [self._clean_value(item, field, counts) for item in value]
        if value is None or isinstance(value, bool):
            return value
        cleaned = self._clean_text(text := str(value), field, counts)
        return value if cleaned == text else cleaned

    def _clean_dict(
        self, value: dict[str, Any], counts: Counter[str], kept: Collection[str] = ()
    ) -> dict[str, Any]:
        cleaned: dict[str, Any] = {}
        repeats: Counter[str] = Counter()
        for key, item in value.items():
            name = marked = key if key in kept else self._clean_text(key, "", counts)
            while name != key and (name in cleaned or name in value):  # No entry may be lost.
                repeats[marked] += 1
                name = f"{marked} {repeats[marked] + 1}"
            cleaned[name] = self._clean_value(item, key, counts)
        return cleaned

    def _clean_text(
        self, text: str, field: str, counts: Counter[str], *, partial: bool = False
    ) -> str:
        views = self._views(text)
        found = _merged(self._find(views, field))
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

    def _find(self, views: Sequence[View], field: str) -> Iterator[_Found]:
        for view in views:
            check_cancelled()
            for detector in self._detectors:
                for start, end in detector.find(view.text, field):
                    yield _Found(view.start(start), view.end(end), detector.kind)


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
