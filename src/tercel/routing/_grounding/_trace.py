"""The result of looking for one value, and the state of the search within one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tercel.routing._grounding._evidence import Origin, Passage, Span
from tercel.routing._grounding._parameters import Parameter, parameters_of
from tercel.routing._words import stems
from tercel.tools import Tool

Source = Origin | Literal["default", "derived", "nowhere"]
Likeness = Callable[[Sequence[str], Sequence[str]], Sequence[float]]
"""For each of the first texts, how near in meaning the nearest of the second is."""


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
        own_words: stems of the tool's name, which say what to do and not with what.
        parameters: all of the tool's.
        taken: parts of the request that this call's other values came from.
        spent: parts of the request that earlier calls' values came from.
        likeness: `None` where meanings cannot be compared.
    """

    passages: Sequence[Passage]
    own_words: frozenset[str]
    parameters: Sequence[Parameter]
    taken: list[Span] = field(default_factory=list)
    spent: Sequence[Span] = ()
    likeness: Likeness | None = None

    @property
    def request(self) -> Passage:
        return self.passages[0]

    def is_free(self, start: int, end: int) -> bool:
        return not overlaps((start, end), self.taken)

    def wear(self, passage: Passage, start: int, end: int) -> tuple[bool, bool]:
        """A sort key that puts unused places first."""
        if passage.origin != "request":
            return False, False
        return not self.is_free(start, end), overlaps((start, end), self.spent)


def new_search(
    tool: Tool,
    passages: Sequence[Passage],
    spent: Sequence[Span] = (),
    likeness: Likeness | None = None,
) -> Search:
    return Search(passages, stems(tool.name), parameters_of(tool), [], spent, likeness)


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(span[0] < end and start < span[1] for start, end in others)
