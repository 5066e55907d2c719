"""The result of looking for one value, and the state of the search within one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeGuard

from tercel.routing.english import Quantity, stems
from tercel.routing.ground._evidence import Origin, Passage, Span
from tercel.routing.ground._parameters import Parameter
from tercel.tools import Tool

Source = Origin | Literal["default", "derived", "nowhere"]
IsImplied = Callable[[Parameter, Any, float | None], bool]
"""Whether the request implies a value that it does not hold, given the model's odds of it."""


@dataclass(frozen=True)
class Trace:
    """Where a value came from.

    Attributes:
        value: as the model wrote it, or as the conversation corrects it.
        excerpt: the words that it was found in.
        spans: where those stand in the request, if they do.
    """

    value: Any
    source: Source
    excerpt: str = ""
    spans: tuple[Span, ...] = ()

    @property
    def is_found(self) -> bool:
        return self.source not in ("default", "derived", "nowhere")

    @classmethod
    def at(cls, value: Any, passage: Passage, *spans: Span) -> Trace:
        excerpt = " ".join(passage.text[start:end] for start, end in spans)
        return cls(value, passage.origin, excerpt, spans if passage.origin == "request" else ())


@dataclass
class Search:
    """What one call's values are looked for in.

    Attributes:
        passages: the request first.
        parameters: all of the tool's.
        taken: parts of the request that this call's other values came from.
        spent: parts of the request that earlier calls' values came from.
        written: all that the model wrote for this call. No value is corrected into another one.
        days: each date written so far, and what became of it.
    """

    passages: Sequence[Passage]
    tool: Tool
    parameters: Sequence[Parameter]
    spent: Sequence[Span]
    written: Mapping[str, Any]
    is_implied: IsImplied
    taken: list[Span] = field(default_factory=list)
    days: dict[str, Trace] = field(default_factory=dict)

    @property
    def request(self) -> Passage:
        return self.passages[0]

    @property
    def own_words(self) -> frozenset[str]:
        """Those of the tool's name, which say what to do and not with what."""
        return stems(self.tool.name)

    @cached_property
    def present(self) -> list[Passage]:
        """The request and the results of its own calls, whose values are never overruled."""
        return [self.request, *(passage for passage in self.passages[1:] if passage.fresh)]

    @cached_property
    def _values(self) -> list[Any]:
        return list(_leaves(self.written))

    def other_texts(self, value: str) -> list[str]:
        return [other for other in self._values if isinstance(other, str) and other != value]

    def claims(self, quantity: Quantity, but: float | None = None) -> bool:
        """Whether the model wrote `quantity` as one of the call's numbers."""
        numbers = (n for n in self._values if is_number(n) and n != but)
        meant = (n for n in numbers if not (quantity.loose and n == 1))
        return any(quantity.reads_as(n) or quantity.converts_to(n) for n in meant)

    def freshest(self, passage: Passage, spans: Iterable[Span]) -> Span:
        """The first of `spans` that is least used."""
        worn = []
        for span in spans:
            if not any(wear := self.wear(passage, *span)):
                return span
            worn.append((wear, span))
        return min(worn)[1]

    def is_free(self, start: int, end: int) -> bool:
        return not overlaps((start, end), self.taken)

    def wear(self, passage: Passage, start: int, end: int) -> tuple[bool, bool]:
        """A sort key that puts unused places first."""
        if passage.origin != "request":
            return False, False
        return not self.is_free(start, end), overlaps((start, end), self.spent)


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a number that arithmetic on floats can take."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e200


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(span[0] < end and start < span[1] for start, end in others)
