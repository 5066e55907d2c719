"""What can be known about a request before the model sees it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache

from tercel.messages import Message, ToolCall
from tercel.models import Encoder
from tercel.routing import _phrasing as phrasing
from tercel.routing._grounding import (
    Passage,
    Span,
    overlaps,
    parameters_of,
    passages,
    request_start,
)
from tercel.routing._questions import asks_values_for
from tercel.routing._relevance import ToolIndex
from tercel.routing._words import stems
from tercel.tools import Tool

NEAR = 0.35
"""From here on, a text is taken to be about a tool."""

SHOW_ALL = 16
"""Up to this many tools, the model is shown them all; past it, a shortlist."""

_SHORTLIST = 5
_SHORTLIST_MARGIN = 0.2
_MAX_SHOWN = 12


@dataclass(frozen=True)
class Part:
    """A clause of the request, and its nearness to each tool shown."""

    span: Span
    text: str
    negated: bool
    nearness: dict[str, float]

    @property
    def best(self) -> str:
        return max(self.nearness, key=self.nearness.__getitem__)


@dataclass(frozen=True)
class Reading:
    """A request, placed among the tools.

    Attributes:
        tools: those that the model is shown.
        whole: the nearness to each of the request as one text.
        small_talk: its nearness to greetings, thanks and the like.
        english: whether the encoder's scale and the patterns of wording can be trusted.
        passages: where values may come from, the request first.
        earlier: the calls of the turn before.
        awaited: the tool for which our question asked for values, if the request replies to one.
        is_withdrawn: it is a "no" to our question, or it ends by taking itself back.
        done: the calls already made for this request.
    """

    tools: tuple[Tool, ...]
    whole: dict[str, float]
    parts: tuple[Part, ...]
    small_talk: float
    english: bool
    passages: list[Passage]
    earlier: tuple[ToolCall, ...]
    done: tuple[ToolCall, ...]
    awaited: Tool | None
    is_withdrawn: bool
    encoder: Encoder

    @property
    def request(self) -> Passage:
        return self.passages[0]

    @property
    def wants_repeats(self) -> bool:
        """Whether the request may mean one call several times, as "roll the die twice" does."""
        return len(self.parts) <= 2 and phrasing.asks_for_repeats(self.request.text)

    def nearness(self, name: str) -> float:
        """The tool's nearness to the request, or to the part of it that is nearest."""
        scores = [part.nearness.get(name, 0.0) for part in self.parts if not part.negated]
        if len(scores) == len(self.parts):
            scores.append(self.whole.get(name, 0.0))
        return max(scores, default=0.0)

    def likeness(self, texts: Sequence[str], others: Sequence[str]) -> list[float]:
        vectors = self.encoder.encode([*texts, *others])
        return [float((vectors[len(texts) :] @ row).max()) for row in vectors[: len(texts)]]

    def part_for(self, name: str, values: Sequence[Span], spent: Sequence[Span]) -> Part:
        """The part that a call answers: one with its values and its name, or else the nearest
        that is not another call's, as `spent` shows."""

        def fit(part: Part) -> tuple[bool, bool, float]:
            has_values = overlaps(part.span, values)
            is_own = has_values and not stems(name).isdisjoint(stems(part.text))
            is_open = has_values or not overlaps(part.span, spent)
            return is_own, is_open, part.nearness.get(name, 0.0)

        return max(self.parts, key=fit)


def read_request(
    conversation: Sequence[Message], tools: tuple[Tool, ...], encoder: Encoder
) -> Reading:
    import numpy as np

    index = _index(_Named(encoder.name, encoder), tools)
    start = _start(conversation, index)
    found = passages(conversation, start, date.today())
    request = found[0]
    english = phrasing.is_english(request.text)
    spans = phrasing.split_parts(request.text) or [(0, len(request.text))]
    clauses = [request.text[slice(*span)] for span in spans]
    # Ids and quotations say nothing about the tool, and can drown out what does.
    texts = [request.text, _without_values(request, (0, len(request.text)))]
    texts += [_without_values(request, span) for span in spans]
    unique = list(dict.fromkeys(texts))
    compared, small_talk = index.compare(unique)
    rows = compared[[unique.index(text) for text in texts]]
    rows = np.vstack([rows[:2].max(axis=0), rows[2:]])
    earlier = _last_calls(conversation[:start])
    done = tuple(call for message in conversation[start:] for call in message.calls)
    names = [tool.name for tool in tools]
    if phrasing.is_elliptical(request.text):
        called = [names.index(call.name) for call in earlier if call.name in names]
        rows[:, called] = np.maximum(rows[:, called], NEAR)
    if any(map(phrasing.is_enquiry, clauses)):
        # No description is near every question, yet a search of the web fits any.
        rows[:, index.encyclopaedic] = np.maximum(rows[:, index.encyclopaedic], NEAR)
    shown: Sequence[int] = range(len(tools))
    if len(tools) > SHOW_ALL:
        shown = _shortlist([row.tolist() for row in rows])
    whole, *scores = [{names[i]: float(row[i]) for i in shown} for row in rows]
    negated = phrasing.negations(request.text, spans) if english else [False] * len(spans)
    parts = tuple(map(Part, spans, clauses, negated, scores))
    is_reply = request_start(conversation) < start
    said = [clause for clause in clauses if not phrasing.is_aside(clause)] or clauses
    is_withdrawn = (is_reply or len(said) > 1) and phrasing.is_withdrawal(said[-1], is_reply)
    shortlist = tuple(tools[i] for i in shown)
    questions = [m.content for m in conversation[start:] if m.role == "assistant"][-1:]
    awaited = (tool for tool in shortlist for text in questions if asks_values_for(text, tool))
    return Reading(
        tools=shortlist,
        whole=whole,
        parts=parts,
        small_talk=small_talk[0],
        english=english,
        passages=found,
        earlier=earlier,
        done=done,
        awaited=next(awaited, None),
        is_withdrawn=is_withdrawn,
        encoder=encoder,
    )


def tool_words(tool: Tool) -> frozenset[str]:
    """The stems of everything that the model is told about `tool`."""
    details = (
        f"{p.name} {p.description} {' '.join(map(str, p.choices))}" for p in parameters_of(tool)
    )
    return stems(" ".join([tool.name, tool.description, *details, *tool.examples]))


@dataclass(frozen=True)
class _Named:
    """An encoder as a cache key; the encoder itself need not be hashable."""

    name: str
    encoder: Encoder

    def __hash__(self) -> int:
        return hash(self.name)


@lru_cache(maxsize=8)
def _index(named: _Named, tools: tuple[Tool, ...]) -> ToolIndex:
    return ToolIndex(named.encoder, tools)


def _start(conversation: Sequence[Message], index: ToolIndex) -> int:
    """Where the request begins: at the last message, unless that only answers our question."""
    last = max(i for i, message in enumerate(conversation) if message.role == "user")
    first = request_start(conversation)
    if first == last or phrasing.is_dissent(conversation[last].content):
        return last
    (before, now), _ = index.compare([conversation[first].content, conversation[last].content])
    changes_topic = now.max() >= max(NEAR, now[before.argmax()]) + 0.1
    return last if changes_topic else first


def _last_calls(history: Sequence[Message]) -> tuple[ToolCall, ...]:
    start = max((i for i, message in enumerate(history) if message.role == "user"), default=0)
    return tuple(call for message in history[start:] for call in message.calls)


def _without_values(request: Passage, span: Span) -> str:
    pieces, position = [], span[0]
    for start, end in sorted([*request.quotes, *request.codes]):
        if position <= start and end <= span[1]:
            pieces.append(request.text[position:start])
            position = end
    text = "".join([*pieces, request.text[position : span[1]]])
    return text if re.search(r"[^\W\d]", text) else request.text[slice(*span)]


def _shortlist(rows: list[list[float]]) -> list[int]:
    """The tools near the whole request and each part's nearest, in the order they were given.

    That order gives like requests the same prompt, and so a cached prefix.
    """
    whole, *parts = rows
    ranked = sorted(range(len(whole)), key=lambda index: -whole[index])[:_SHORTLIST]
    chosen = [i for i in ranked if whole[i] >= whole[ranked[0]] - _SHORTLIST_MARGIN]
    for scores in parts:
        if max(scores) >= NEAR + 0.1:
            chosen.append(scores.index(max(scores)))
    return sorted(list(dict.fromkeys(chosen))[:_MAX_SHOWN])
