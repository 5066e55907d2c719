"""Walk a reply from left to right, sorting it into reasoning, prose and calls.

One scanner serves whole replies and replies that are still arriving. On the latter it stops at
the first thing that more text could change, which is why a stream never shows what the finished
reply turns out not to say.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from tercel.errors import CallError
from tercel.routing.parse import _markers
from tercel.routing.parse._faults import truncated
from tercel.routing.parse._formats import read_tagged
from tercel.routing.parse._markers import Marker
from tercel.routing.parse._reader import Reader
from tercel.routing.parse._types import RawCall
from tercel.routing.parse._untagged import MAX_LEAD_CHARS, Calls, read_untagged

_STEP = re.compile(r"\s++|\w++|.", re.DOTALL)
_THINK_ENDS = tuple(_markers.THINK_TAGS.values())
# A reply that ends in less of a marker than this ends in prose, such as "a <".
_MIN_CUT_MARKER_CHARS = 4


class Scanner:
    """Collects `prose` and `calls`.

    `retracted` turns true when a closing think tag that nothing opened shows that what came
    before was reasoning. That text is then taken out of `prose`.
    """

    def __init__(self, names: Collection[str], *, thinking: bool) -> None:
        self.prose: list[str] = []
        self.calls: list[RawCall] = []
        self.retracted = False
        self.stopped = False
        self._names = frozenset(names)
        self._think_ends = _THINK_ENDS if thinking else ()
        self._has_thought = thinking
        # The prose since the last call; None once untagged calls are ruled out. That is for good,
        # so text that failed to read as a call is not read again and again.
        self._lead: str | None = ""
        self._seen_calls: set[str] = set()

    def scan(self, text: str) -> None:
        """Read a whole reply."""
        cut = _markers.find_unfinished_marker(text)
        position = self._advance(text, 0, cut, final=True)
        if self.stopped:
            return
        if position == cut < len(text) and not self._think_ends:
            kinds = _markers.unfinished_marker(text, cut)
            if self.calls or len(text) - cut >= _MIN_CUT_MARKER_CHARS:
                if kinds & {Marker.CALL_START, Marker.THINK_START}:
                    raise truncated("a tag")
                return
        self._advance(text, position, len(text), final=True)
        if self._think_ends:
            raise truncated("its reasoning")

    def scan_part(self, text: str) -> int:
        """Read as much of an unfinished reply as is certain, and return how much that was.

        Pass the rest again with the text that follows it. Calls are not collected.
        """
        limit = min(_markers.find_unfinished_marker(text), _markers.find_unfinished_mention(text))
        return self._advance(text, 0, limit, final=False)

    def _advance(self, text: str, position: int, limit: int, *, final: bool) -> int:
        while position < limit and not self.stopped:
            if self._think_ends:
                end = self._skip_reasoning(text, position, limit)
            elif marker := _markers.MARKER_OR_MENTION.match(text, position):
                end = self._read_marker(text, marker, final=final)
            elif self._lead is None:
                marker = _markers.MARKER_OR_MENTION.search(text, position)
                end = self._add_prose(
                    text, position, min(marker.start(), limit) if marker else limit
                )
            else:
                end = self._read_lead(text, position, self._lead, final=final)
            if end == position:
                break
            position = end
        return position

    def _skip_reasoning(self, text: str, position: int, limit: int) -> int:
        for marker in _markers.MARKER.finditer(text, position):
            if marker[0] in self._think_ends:
                self._think_ends = ()
                return marker.end()
        return limit

    def _read_marker(self, text: str, marker: re.Match[str], *, final: bool) -> int:
        tag = marker[0]
        match _markers.MARKERS.get(tag):
            case None:
                self._add_prose(text, marker.start(), marker.end())
            case Marker.CALL_START if final:
                reader = Reader(
                    text, marker.start() if tag == _markers.XML_FUNCTION else marker.end()
                )
                self._add_calls(read_tagged(reader, self._names))
                return reader.position
            case Marker.CALL_START | Marker.TURN_END:
                self.stopped = True
            case Marker.THINK_START:
                self._think_ends = (_markers.THINK_TAGS[tag],)
                self._has_thought = True
            case Marker.THINK_END if not self._has_thought:
                self._retract()
        return marker.end()

    def _read_lead(self, text: str, position: int, lead: str, *, final: bool) -> int:
        """Take one step through prose in which an untagged call may yet start."""
        step = _STEP.match(text, position)
        end = step.end() if step else len(text)
        if text[position].isspace():
            return self._add_prose(text, position, end)
        try:
            verdict = read_untagged(text, position, lead, self._names)
        except CallError:
            if final:
                raise
            return position
        if not final and (isinstance(verdict, Calls) or not verdict.settled):
            return position
        if isinstance(verdict, Calls):
            # A model that narrates a call it has made is not asking for it again.
            self._add_calls([c for c in verdict.calls if repr(c) not in self._seen_calls])
            return verdict.end
        if verdict.rules_out_calls:
            self._lead = None
        return self._add_prose(text, position, max(end, verdict.end))

    def _add_prose(self, text: str, start: int, end: int) -> int:
        prose = text[start:end]
        self.prose.append(prose)
        if self._lead is not None:
            lead = (self._lead + prose).lstrip()
            self._lead = lead if len(lead) <= MAX_LEAD_CHARS else None
        return end

    def _add_calls(self, calls: list[RawCall]) -> None:
        self.calls += calls
        self._seen_calls.update(map(repr, calls))
        if calls and self._lead is not None:
            self._lead = ""

    def _retract(self) -> None:
        self.prose.clear()
        self.calls.clear()
        self._seen_calls.clear()
        self._lead = ""
        self._has_thought = self.retracted = True
