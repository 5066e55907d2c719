"""Walk a reply from left to right, sorting it into reasoning, prose and calls.

One scanner serves whole replies and replies that are still arriving. On the latter it stops at
the first thing that more text could change, which is why a stream never shows what the finished
reply turns out not to say.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tercel.errors import CallError
from tercel.routing.parse import _calls
from tercel.routing.parse._calls import CALL_STARTS, MARKER, THINK_TAGS, RawCall
from tercel.routing.parse._untagged import Prose, UntaggedReader
from tercel.routing.parse._values import too_deep, truncated

_STEP = re.compile(r"\s++|\w++|.", re.DOTALL)
# A marker alone between backticks is being talked about, not used.
_MARKER_OR_MENTION = re.compile(f"`(?:{MARKER.pattern})`|{MARKER.pattern}")
_MAX_LEAD_CHARS = 300
# A reply that ends in less of a marker than this ends in prose, such as "a <".
_MIN_CUT_MARKER_CHARS = 4
# Held text is read again with each chunk up to this length, and past it only when it has grown
# by a quarter, which keeps the total time linear.
_EAGER_CHARS = 256


@dataclass(frozen=True)
class Reply:
    """Calls, or else an answer with no reasoning in it. Both are empty if the model declined."""

    text: str
    calls: tuple[RawCall, ...]


def parse_reply(
    text: str, names: Collection[str], *, thinking: bool = False, max_depth: int = 32
) -> Reply:
    """Read `text` as calls or as an answer, in time linear in its length.

    `names` are the registered tools. They only help to tell calls from prose: a clear call to any
    other name is returned too. `thinking` says that the prompt ended in `<think>`. `max_depth`
    counts the arguments themselves as the first level; no call is read past 128 levels in all.

    Raises `CallError` and nothing else: `E_TRUNCATED` if the text ends inside a call or inside
    reasoning, `E_BAD_SYNTAX` for an attempt at a call that cannot be read, and `E_LIMIT` for
    arguments too deep or a number too long.
    """
    scanner = Scanner(names, thinking=thinking)
    scanner.scan(text)
    if any(max(_depth(c.arguments), _depth(c.positional)) > max_depth for c in scanner.calls):
        raise too_deep(max_depth)
    return Reply("" if scanner.calls else "".join(scanner.prose).strip(), tuple(scanner.calls))


def _depth(value: Any) -> int:
    if not isinstance(value, list | tuple | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


class AnswerStream:
    """Pass on the part of an unfinished reply that is safe to show.

    Reasoning, markers, trailing space and whatever may start a call are held back. If the whole
    reply parses as an answer, what `feed` returned is a prefix of it, however it was chunked. If
    it parses as calls, only the prose before the first of them was returned.

    Only a retraction cannot be foreseen. If some of that reasoning was shown already, `feed`
    returns nothing more, and `finish` gives the whole answer as a new paragraph.
    """

    def __init__(self, names: Collection[str], *, thinking: bool = False) -> None:
        self._scanner = Scanner(names, thinking=thinking)
        self._held: list[str] = []
        self._shown: list[str] = []
        self._chars_until_scan = 0

    def feed(self, chunk: str) -> str:
        """Take the next piece of the reply, and return the text that can now be shown."""
        scanner, was_retracted = self._scanner, self._scanner.retracted
        self._held.append(chunk)
        self._chars_until_scan -= len(chunk)
        if scanner.stopped or self._chars_until_scan > 0:
            return ""
        self._held = [scanner.scan_part("".join(self._held))]
        if scanner.retracted and not was_retracted and self._shown:
            scanner.stopped = True
            return ""
        prose = "".join(scanner.prose)
        words = prose.rstrip()
        scanner.prose = [prose[len(words) :]]
        held_chars = len(self._held[0]) + len(scanner.prose[0])
        self._chars_until_scan = held_chars // 4 if held_chars > _EAGER_CHARS else 0
        if words := words if self._shown else words.lstrip():
            self._shown.append(words)
        return words

    def finish(self, answer: str) -> str:
        """Given the text of the parsed reply, return what is still to be shown of it."""
        if answer.startswith(shown := "".join(self._shown)):
            return answer[len(shown) :]
        return f"\n\n{answer}" if answer else ""


class Scanner:
    """Collects `prose` and `calls`.

    Without `thinking`, a closing think tag that nothing opened shows that what came before was
    reasoning. That is then taken out again, and `retracted` turns true.
    """

    def __init__(self, names: Collection[str], *, thinking: bool) -> None:
        self.prose: list[str] = []
        self.calls: list[RawCall] = []
        self.retracted = self.stopped = False
        self._names = frozenset(names)
        self._think_ends = tuple(THINK_TAGS.values()) if thinking else ()
        self._has_thought = thinking
        # The prose since the last call; None once untagged calls are ruled out. That is for good,
        # so text that failed to read as a call is not read again and again.
        self._lead: str | None = ""
        self._seen_calls: set[str] = set()

    def scan(self, text: str) -> None:
        """Read a whole reply."""
        cut = _find_cut_marker(text)
        position = self._advance(text, 0, cut, final=True)
        is_marker = self.calls or len(text) - cut >= _MIN_CUT_MARKER_CHARS
        if position == cut < len(text) and is_marker and not (self.stopped or self._think_ends):
            if any(tag.startswith(text[cut:]) for tag in (*CALL_STARTS, *THINK_TAGS)):
                raise truncated("a tag")
            return
        self._advance(text, position, len(text), final=True)
        if self._think_ends:
            raise truncated("its reasoning")

    def scan_part(self, text: str) -> str:
        """Read the prose of an unfinished reply as far as it is certain, and return the rest."""
        limit = _find_cut_marker(text)
        tick = text.rfind("`", -_calls.LONGEST_MARKER - 1)  # It may open the mention of a marker.
        if tick >= 0 and any(tag.startswith(text[tick + 1 :]) for tag in _calls.MARKERS):
            limit = min(limit, tick)
        return text[self._advance(text, 0, limit, final=False) :]

    def _advance(self, text: str, position: int, limit: int, *, final: bool) -> int:
        while position < limit and not self.stopped:
            if self._think_ends:
                end = self._skip_reasoning(text, position, limit)
            elif marker := _MARKER_OR_MENTION.match(text, position):
                end = self._read_marker(text, marker, final=final)
            elif self._lead is None:
                marker = _MARKER_OR_MENTION.search(text, position)
                end = min(marker.start(), limit) if marker else limit
                self._add_prose(text[position:end])
            else:
                end = self._read_lead(text, position, self._lead, final=final)
            if end == position:
                break
            position = end
        return position

    def _skip_reasoning(self, text: str, position: int, limit: int) -> int:
        for marker in MARKER.finditer(text, position):
            if marker[0] in self._think_ends:
                self._think_ends = ()
                return marker.end()
        return limit

    def _read_marker(self, text: str, marker: re.Match[str], *, final: bool) -> int:
        tag = marker[0]
        if tag in CALL_STARTS and final:
            start = marker.start() if tag == _calls.XML_FUNCTION else marker.end()
            reader = _calls.CallReader(text, start, self._names)
            self._add_calls(reader.tagged_calls())
            return reader.position
        if tag in CALL_STARTS or tag in _calls.TURN_ENDS:
            self.stopped = True
        elif tag in THINK_TAGS:
            self._think_ends, self._has_thought = (THINK_TAGS[tag],), True
        elif tag in THINK_TAGS.values() and not self._has_thought:
            self.prose, self.calls, self._seen_calls, self._lead = [], [], set(), ""
            self._has_thought = self.retracted = True
        elif tag.startswith("`"):
            self._add_prose(tag)
        return marker.end()

    def _read_lead(self, text: str, position: int, lead: str, *, final: bool) -> int:
        """Take one step through prose in which an untagged call may yet start."""
        reader = UntaggedReader(text, position, self._names, lead)
        step = reader.peek(_STEP)
        try:
            found = Prose() if text[position].isspace() else reader.read()
        except CallError:
            if final:
                raise
            return position
        if not final and not (isinstance(found, Prose) and found.settled):
            return position
        if not isinstance(found, Prose):
            # A model that narrates a call it has made is not asking for it again.
            self._add_calls([call for call in found if repr(call) not in self._seen_calls])
            return reader.position
        if found.rules_out_calls:
            self._lead = None
        end = max(step.end() if step else len(text), found.end)
        self._add_prose(text[position:end])
        return end

    def _add_prose(self, prose: str) -> None:
        self.prose.append(prose)
        if self._lead is not None:
            lead = (self._lead + prose).lstrip()
            self._lead = lead if len(lead) <= _MAX_LEAD_CHARS else None

    def _add_calls(self, calls: list[RawCall]) -> None:
        self.calls += calls
        self._seen_calls.update(map(repr, calls))
        if calls and self._lead is not None:
            self._lead = ""


def _find_cut_marker(text: str) -> int:
    """Where the text ends in the beginning of a marker, or else its length."""
    starts = range(max(0, len(text) - _calls.LONGEST_MARKER), len(text))
    return next((start for start in starts if _calls.ends_in_marker(text, start)), len(text))
