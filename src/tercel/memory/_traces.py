"""Finding the turns of a conversation that tell a fact, so that forgetting it covers them too.

A turn tells a fact if it has all of the fact's words, or its values and one more of its words. It
also does if the assistant used one of those values when nothing else in the conversation had given
it: the value then came from the fact. A value is a name, or three or more characters with a digit.

This goes by words, so a turn that puts a fact in quite other words is not found.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tercel.messages import Message, ToolCall
from tercel.storage import Sessions, fold, key_terms, names, strings_in, terms

_TOKEN = re.compile(r"[^\W_]+(?:[-_./:@,][^\W_]+)*")
_MIN_VALUE_CHARS = 3


class Fact:
    """A fact's text, as it is looked for."""

    def __init__(self, text: str) -> None:
        own = key_terms(text)
        self.terms = set(own if len(own) > 1 else terms(text))  # "I like jazz" is more than "jazz".
        self.words = {word for word in words_of(text) if key_terms(word)}
        numbers = (w for w in self.words if len(w) >= _MIN_VALUE_CHARS and not w.isalpha())
        self.values = {*numbers, *map(fold, names(text))}
        self._topic = self.terms - set(terms(" ".join(self.values)))

    def is_in(self, text: _Text) -> bool:
        has_values = self.values and self.values <= text.words
        return bool(self.terms and self.terms <= text.terms) or bool(
            has_values and self._topic & text.terms
        )


@dataclass
class _Text:
    text: str = ""

    @cached_property
    def terms(self) -> set[str]:
        return set(terms(self.text))

    @cached_property
    def words(self) -> set[str]:
        return words_of(self.text)


@dataclass
class _Turn(_Text):
    """`given` are the words of the user and the tools. The others had not been given in this turn
    when the assistant `said` them, or `passed` them to a tool."""

    given: set[str] = field(default_factory=set)
    said: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)


class Conversation:
    """Messages, read once for many facts. Each turn is known by the place of its first message."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._turns: dict[int, _Turn] = {}
        turn = _Turn()
        for position, message in enumerate(messages):
            if message.role == "user":
                turn = self._turns[position] = _Turn()
            calls = [[call.name, call.arguments] for call in message.calls]
            turn.text += " ".join([" ", message.content, *strings_in(calls)])
            if message.role == "assistant":
                values = [list(call.arguments.values()) for call in message.calls]
                turn.passed |= words_of(" ".join(strings_in(values))) - turn.given
                turn.said |= words_of(message.content) - turn.given
            else:
                turn.given |= words_of(message.content)

    def telling(self, fact: Fact, forgotten_at: float) -> Iterator[int]:
        """The turns that tell `fact`. After the place `forgotten_at`, the user may tell it anew."""
        known: set[str] = set()
        was_told = False
        for position, turn in self._turns.items():
            is_earlier = position <= forgotten_at
            drawn = (turn.passed | turn.said) & fact.values
            if was_told and is_earlier:  # A password may be any word.
                drawn |= turn.passed & fact.words
            if drawn - known or (is_earlier and fact.is_in(turn)):
                was_told = True
                yield position
            else:
                known |= turn.given & (fact.words | fact.values)


def find_turns(
    sessions: Sessions, scope: str, facts: Mapping[str, Fact]
) -> list[tuple[str, int, str]]:
    """The session, position and fact's id of each stored turn of `scope` that tells a fact."""
    found = []
    # Reading a conversation costs far more than seeing that no fact can be in it.
    starts = {term[:3] for fact in facts.values() for term in fact.terms | fact.words}
    for session_id, stored in sessions.conversations(scope) if facts else ():
        text = fold(" ".join(strings_in([[one["content"], one.get("calls")] for one in stored])))
        if any(start in text or not start.isascii() for start in starts):
            conversation = Conversation(list(map(_as_message, stored)))
            for name, fact in facts.items():
                found += [(session_id, at, name) for at in conversation.telling(fact, len(stored))]
    return found


def has_any(facts: Iterable[Fact], text: str) -> bool:
    read = _Text(text)
    return any(fact.is_in(read) for fact in facts)


def words_of(text: str) -> set[str]:
    """Whole, so that a date is not its year; and without their separators, as 1,420 is 1420."""
    return {re.sub(r"[\W_]", "", token) for token in _TOKEN.findall(fold(text))}


def _as_message(stored: Mapping[str, Any]) -> Message:
    calls = tuple(ToolCall(call["name"], call["arguments"], "") for call in stored.get("calls", ()))
    return Message(stored["role"], stored["content"], calls=calls)
