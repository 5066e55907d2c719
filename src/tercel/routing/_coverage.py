"""What of a request the calls so far have left undone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tercel.messages import ToolCall
from tercel.routing._grounding import (
    Span,
    TracedCall,
    Word,
    mentioned_choices,
    new_search,
    overlaps,
    parameters_of,
    trace_call,
)
from tercel.routing._phrasing import is_enquiry
from tercel.routing._reading import NEAR, Part, Reading, tool_words
from tercel.routing._words import akin

# How much nearer a part must be to another tool than to those called, to count as undone.
_CLEAR_LEAD = 0.08
_COMPOUND_UNIT = re.compile(r"(?<![^\W\d])[A-Za-z]{1,3}/[A-Za-z]{1,3}(?:\^?\d|²|³)?(?![\w/])")


@dataclass(frozen=True)
class Coverage:
    reading: Reading
    calls: Sequence[TracedCall] = ()

    def after(self, calls: Iterable[ToolCall]) -> Coverage:
        """The coverage once `calls` are made too."""
        tools = {tool.name: tool for tool in self.reading.tools}
        coverage = self
        for call in calls:
            if tool := tools.get(call.name):
                passages = self.reading.passages
                traced = trace_call(tool, call.arguments, {}, passages, coverage.spent)
                coverage = coverage.including(traced)
        return coverage

    def including(self, call: TracedCall) -> Coverage:
        return Coverage(self.reading, (*self.calls, call))

    def already_has(self, call: TracedCall) -> bool:
        """Whether `call` is an earlier one again, or an earlier one with less."""
        # "Rome in Celsius, and Rome again" names Rome anew, so the lesser call is its own.
        is_anew = any(not overlaps(span, self.spent) for span in call.spans)
        return any(
            earlier.arguments == call.arguments
            or (
                not is_anew
                and all(earlier.arguments.get(k) == v for k, v in call.arguments.items())
            )
            for earlier in self.calls
            if earlier.tool is call.tool
        )

    @cached_property
    def is_stalled(self) -> bool:
        """Whether the last call took nothing new from the request."""
        if len(self.calls) < 2:
            return False
        before, last = Coverage(self.reading, self.calls[:-1]), self.calls[-1]
        if before.already_has(last):
            return not self.reading.wants_repeats
        return bool(last.missing) and all(overlaps(span, before.spent) for span in last.spans)

    @cached_property
    def spent(self) -> list[Span]:
        return [span for call in self.calls for span in call.spans]

    @cached_property
    def undone_parts(self) -> list[Part]:
        """Parts that are about a tool which has not been called."""
        called = {call.tool.name for call in self.calls}
        return [
            part
            for part in self.reading.parts
            if not part.negated
            and (best := part.nearness[part.best]) >= NEAR
            and all(best - part.nearness.get(name, 0.0) >= _CLEAR_LEAD for name in called)
        ]

    @cached_property
    def spare_words(self) -> list[Word]:
        """Words that neither gave a value nor are among the called tools' own."""
        known = frozenset().union(*(tool_words(call.tool) for call in self.calls))
        return [
            word
            for word in self.reading.request.words
            if word.meaningful
            and self._is_spare((word.start, word.end))
            and word.stem not in known
            and not any(akin(word.stem, other) for other in known)
        ]

    @cached_property
    def spare_values(self) -> list[Span]:
        """Numbers, ids, quotations and names that no call has used."""
        request = self.reading.request
        starts = {
            part.span[0] for part in self.reading.parts if _opens_sentence(part, request.text)
        }
        names = [
            (word.start, word.end)
            for word in self.spare_words
            if request.text[word.start].isupper() and word.start not in starts
        ]
        numbers = [(q.start, q.end) for q in request.quantities if not q.loose]
        spans = [*numbers, *request.codes, *request.quotes, *names, *self._other_choices()]
        # A value that is said twice, as in "20 km ... over those 20 km", is used once.
        used = {request.text[slice(*span)] for span in spans if overlaps(span, self.spent)}
        spare = [s for s in spans if self._is_spare(s) and request.text[slice(*s)] not in used]
        terms = self._terms()
        return [span for span in spare if not overlaps(span, terms)]

    def _terms(self) -> list[Span]:
        """What only looks like a value: a parameter's name such as `point2`, or a unit as "m/s"."""
        request = self.reading.request
        names = {p.name.lower() for call in self.calls for p in parameters_of(call.tool)}
        after_numbers = {q.end + gap for q in request.quantities for gap in (0, 1)}
        codes = [(a, b) for a, b in request.codes if request.text[a:b].lower() in names]
        units = (m.span() for m in _COMPOUND_UNIT.finditer(request.text))
        return [*codes, *(span for span in units if span[0] in after_numbers)]

    @property
    def explained(self) -> float:
        """The share of the request's words that the calls account for."""
        words = sum(word.meaningful for word in self.reading.request.words)
        return 1 - len(self.spare_words) / max(words, 1)

    @cached_property
    def is_only_enquiry(self) -> bool:
        """Whether what is left of the request asks for information, and for no deed."""
        parts = [part for part in self.reading.parts if not part.negated]
        if self.calls:
            parts = [part for part in parts if overlaps(part.span, self.spare_values)]
            parts += self.undone_parts
        return bool(parts) and all(is_enquiry(part.text) for part in parts)

    def _other_choices(self) -> list[Span]:
        """Choices that the request names beside the one that a call took: "French and German"."""
        spans: list[Span] = []
        for call in self.calls[-1:]:
            search = new_search(call.tool, self.reading.passages)
            for parameter in search.parameters:
                if parameter.name in call.arguments:
                    spans += [s for t in mentioned_choices(parameter, search) for s in t.spans]
        return spans

    def _is_spare(self, span: Span) -> bool:
        negated = (part.span for part in self.reading.parts if part.negated)
        return not overlaps(span, self.spent) and not overlaps(span, negated)


def _opens_sentence(part: Part, text: str) -> bool:
    return text[: part.span[0]].rstrip(" ")[-1:] in ("", ".", "!", "?", "\n")
