"""Everything in a conversation that a value could have come from."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import islice, pairwise
from typing import Literal

from tercel.messages import Message
from tercel.routing.english import (
    FUNCTION_WORDS,
    Moment,
    Quantity,
    akin,
    family,
    find_dates,
    find_quantities,
    find_times,
    fold,
    stem,
)

Origin = Literal["request", "result", "history", "instructions"]
Span = tuple[int, int]

_QUOTED = re.compile(
    r'(?<![0-9])"([^"]*)"|“([^“”]+)”|„([^„“”]+)[“”]|«\s*+([^«»]*[^«»\s])\s*»|「([^「」]+)」|`([^`]+)`'
    r"|(?<!\w)['‘]((?:[^'‘’\n]|(?<=\w)['’](?=\w))+)['’](?!\w)"
)
_WORD = re.compile(r"[^\W\d_]+|\d+")
_TOKEN = re.compile(r"""[^\s"“”‘’'`«»()\[\]{}<>,;]+""")
# In Thai, Chinese, Japanese and Korean, no space sets an id apart from the words around it.
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]")
_CODE_LIKE = re.compile(
    r"^[\W\d]*[^\W\d]\D*\d|^(?>.*?\d[-_/]).*[^\W\d]|\w[@_\\/]\w|\w\w\.[^\W\d]{2}|^[/~#@]\w"
)
_TODAY = re.compile(
    r"\b(?:today(?:['’]s date)?|current date)(?: is|:) (?:[a-z]+day,? )?(?=([^\n]{6,32}))",
    re.IGNORECASE,
)
_MAX_STATEMENTS = 4


@dataclass(frozen=True)
class Word:
    start: int
    end: int
    stem: str
    meaningful: bool


@dataclass(frozen=True)
class Passage:
    """One text of the conversation, and what can be found in it.

    Attributes:
        fresh: it is the result of a call made for the present request.
    """

    origin: Origin
    text: str
    today: date
    fresh: bool = False

    @cached_property
    def words(self) -> list[Word]:
        return words_of(self.text)

    def places(self, wanted: str) -> list[Span]:
        """Where a form of the stem `wanted` stands, or else two words that make it: "pick up"."""
        words = self._families.get(family(wanted), ())
        spans = [(word.start, word.end) for word in words if akin(word.stem, wanted)]
        return spans or self._compounds.get(wanted, [])

    @cached_property
    def _families(self) -> dict[str, list[Word]]:
        found = defaultdict(list)
        for word in self.words:
            found[family(word.stem)].append(word)
        return found

    @cached_property
    def _compounds(self) -> dict[str, list[Span]]:
        found = defaultdict(list)
        for one, other in pairwise(self.words):
            joined = self.text[one.start : one.end] + self.text[other.start : other.end]
            found[stem(joined)].append((one.start, other.end))
        return found

    @cached_property
    def quantities(self) -> list[Quantity]:
        return find_quantities(self.text)

    @cached_property
    def dates(self) -> list[Moment]:
        return find_dates(self.text, self.quantities, self.today)

    @cached_property
    def statements_of_today(self) -> list[tuple[Span, date]]:
        """Each "Today is 5 March 2027". In a request, a "current date" may be a booking's."""
        found = []
        for match in islice(_TODAY.finditer(self.text), _MAX_STATEMENTS):
            if self.origin != "instructions" and match[0].lower().startswith("current"):
                continue
            for moment in Passage(self.origin, match[1], self.today).dates[:1]:
                day, written = moment.readings[0], match[1][: moment.end]
                is_clear = moment.start == 0 and not moment.ambiguous
                if is_clear and isinstance(day, date) and str(day.year) in written:
                    found.append(((match.start(), match.end() + moment.end), day))
        return found

    @cached_property
    def times(self) -> list[Moment]:
        return find_times(self.text, self.quantities)

    @cached_property
    def quotes(self) -> list[Span]:
        return quoted_spans(self.text)

    @cached_property
    def codes(self) -> list[Span]:
        """Ids, addresses and paths: tokens that mean nothing unless copied exactly."""
        spaced = _UNSPACED.sub(" ", self.text)
        tokens = ((m.start(), m[0].rstrip(".:!?")) for m in _TOKEN.finditer(spaced))
        return [(start, start + len(token)) for start, token in tokens if is_code(token)]


def words_of(text: str) -> list[Word]:
    return [
        Word(*match.span(), stem(match[0]), fold(match[0]) not in FUNCTION_WORDS)
        for match in _WORD.finditer(text)
    ]


def quoted_spans(text: str) -> list[Span]:
    spans = (match.span(match.lastindex or 0) for match in _QUOTED.finditer(text))
    return [(start, end) for start, end in spans if start < end]


def is_code(text: str) -> bool:
    return len(text) <= 300 and not re.search(r"\s", text) and bool(_CODE_LIKE.search(text))


def request_start(conversation: Sequence[Message]) -> int:
    """Where the present request begins. A reply to a question goes on with what led to it."""
    index = max(i for i, message in enumerate(conversation) if message.role == "user")
    while index >= 2:
        asked, question = conversation[index - 2 : index]
        text = question.content.rstrip()
        is_question = question.role == "assistant" and text.endswith(("?", "？", "؟"))
        if asked.role != "user" or not is_question:
            break
        index -= 2
    return index


def passages(conversation: Sequence[Message], start: int, today: date) -> list[Passage]:
    """The request that begins at `start`, and then the rest of the conversation, latest first."""
    request = "\n".join(_unwrap(m.content) for m in conversation[start:] if m.role == "user")
    telling = [Passage("request", request, today)]
    telling += [
        Passage("instructions", m.content, today) for m in conversation if m.role == "system"
    ]
    today = next((day for one in telling for _, day in one.statements_of_today), today)
    found = [Passage("request", request, today)]
    for index, message in reversed(list(enumerate(conversation))):
        if message.role == "tool":
            found.append(Passage("result", message.content, today, fresh=index > start))
        elif message.role == "system":
            found.append(Passage("instructions", message.content, today))
        elif index < start:
            arguments = (json.dumps(c.arguments, ensure_ascii=False) for c in message.calls)
            found.append(Passage("history", " ".join([message.content, *arguments]), today))
    return found


def _unwrap(text: str) -> str:
    """A request that is one quotation from end to end quotes nothing."""
    text = text.strip()
    return text[1:-1] if quoted_spans(text) == [(1, len(text) - 1)] else text
