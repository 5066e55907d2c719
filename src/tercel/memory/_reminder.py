"""The model's copy of a conversation: without what is forgotten, and with what is recalled.

A system message would come before the tools, and so spoil the cached prefix. So the facts stand
just before the request, where the router grounds values as in any history. A small model takes
values best from the user's own words, so a new conversation opens with the facts as those. Later,
such a turn would hide the one before it from a follow-up, so there the assistant quotes them. It
also does where the model has `remember`, with which it would save them in place of the request.
For that reason too, a request that tells a new fact is shown none.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tercel.backends import Backend
from tercel.memory._tools import QUOTED, MemoryTools, as_told, best_of, one_line, scope_for
from tercel.memory._traces import Conversation, Fact, words_of
from tercel.memory._updating import TURN_KEY, Turn
from tercel.messages import Message
from tercel.routing import request_start
from tercel.storage import Scope, terms
from tercel.tools import Registry, cut
from tercel.wire.hawk import SCOPE_KEY

if TYPE_CHECKING:
    from tercel.memory._memory import Memory

# A model on a CPU reads about 40 tokens a second, so only a few clear matches are worth it.
_MAX_FACTS = 3
_MAX_FACT_CHARS = 400
_MIN_SCORE = 0.25
_MAX_FORGOTTEN = 50
_MAX_TERMS = 32
_QUOTING = ("remember", "update_fact", "recall", "forget", "subgraph")
_GONE = "Forgotten."
_NOTED = Message("assistant", "Noted.")
_GREETING = Message("user", "Hello")


class Reminder:
    """For one run. It gives the model's copy of a conversation, and leaves the history alone."""

    def __init__(
        self, memory: Memory, context: Mapping[str, Any], recalls: bool = True, saves: bool = False
    ) -> None:
        self._memory, self._saves = memory, saves
        self._store = memory._store
        self._context = context
        self._shown: list[str] | None = None if recalls else []

    @classmethod
    def of(
        cls, memory: Memory | None, tools: Registry, context: Mapping[str, Any]
    ) -> Reminder | None:
        """With only a memory's tools, it recalls nothing, and keeps out what is forgotten."""
        owners = (getattr(tool.function, "__self__", None) for tool in tools)
        behind = next((owner.memory for owner in owners if isinstance(owner, MemoryTools)), None)
        either = memory or behind
        return cls(either, context, memory is not None, behind is not None) if either else None

    def context_for(self, request: str, backend: Backend) -> dict[str, Any]:
        """What the memory's tools need, to tell an update from a new fact."""
        return {} if backend.capabilities.scripted else {TURN_KEY: Turn(request, backend)}

    @property
    def _scope(self) -> str:
        return scope_for(self._memory, self._context.get(SCOPE_KEY, ...))

    def add_to(self, conversation: Sequence[Message], backend: Backend) -> list[Message]:
        if any(message.role == "assistant" for message in conversation):
            with self._store.read(self._scope) as scope:
                conversation = _without_forgotten(scope, conversation)
        start = request_start(conversation)
        before, request = list(conversation[:start]), conversation[start:]
        asked = [message.content for message in request if message.role == "user"]
        if not (facts := self._facts(asked, backend)):
            return list(conversation)
        if all(message.role == "system" for message in before):
            if not self._saves:
                return [*before, Message("user", "\n".join(facts)), _NOTED, *request]
            before.append(_GREETING)
        # The quotation marks also keep a fact that ends in "?" from passing for our question.
        note = "\n".join(map(as_told, facts))
        if before[-1].role == "assistant" and not before[-1].calls:  # Roles must take turns.
            before[-1] = replace(before[-1], content=f"{before[-1].content}\n{note}")
        else:
            before.append(Message("assistant", note))
        return [*before, *request]

    def _facts(self, asked: Sequence[str], backend: Backend) -> list[str]:
        """Later steps see the first one's facts, less any that were forgotten in between."""
        if self._shown == []:
            return []
        limit = _MAX_FACTS if self._shown is None else 10 * _MAX_FACTS
        found = self._memory.recall("\n".join(reversed(asked)), limit=limit, scope=self._scope)
        if self._shown is None:
            # The latest comes last, where a model gives it the most weight.
            chosen = sorted(best_of(found, _MIN_SCORE), key=lambda node: node.created_at)
            may_copy = chosen and self._saves and not backend.capabilities.scripted
            is_told = may_copy and Turn("\n".join(asked), backend).tells_a_fact()
            self._shown = [] if is_told else [node.id for node in chosen]
        current = {node.id: node for node in found.nodes}
        return [cut(one_line(current[i]), _MAX_FACT_CHARS) for i in self._shown if i in current]


def _without_forgotten(scope: Scope, messages: Sequence[Message]) -> Sequence[Message]:
    """Leave out the earlier turns that tell a forgotten fact, and this turn's quotations of it."""
    gone = {text: at for text, at in _quoted(messages).items() if not _is_live(scope, text)}
    facts = [(Fact(text), at) for text, at in gone.items()]
    # A recalled fact is in no history, but a call may have taken a value from it.
    rows = scope.nodes.forgotten(_MAX_FORGOTTEN)
    replies = (f"{one.content} {one.calls}" for one in messages if one.role == "assistant")
    said = words_of(" ".join(replies)) if rows else set()
    for fact in (Fact(row.data["content"]) for row in rows):
        fact.values = {one for one in fact.values & said if not _is_held(scope, one)}
        facts += [(fact, -1)] if fact.values else []
    if not facts:
        return messages
    last = max((at for at, one in enumerate(messages) if one.role == "user"), default=0)
    earlier = Conversation(messages[:last])
    withheld = {start for fact, at in facts for start in earlier.telling(fact, at)}
    kept, is_shown = [], True
    for at, message in enumerate(messages):
        is_shown = at not in withheld if message.role == "user" else is_shown
        if message.role == "tool" and gone:
            text = QUOTED.sub(lambda m: _GONE if _fact(m) in gone else m[0], message.content)
            message = replace(message, content=text)
        if is_shown or message.role == "system":
            kept.append(message)
    return kept


def _quoted(messages: Sequence[Message]) -> dict[str, float]:
    """The facts that memory's tools gave, each with the place where it was forgotten, if here."""
    ours = {call.id for message in messages for call in message.calls if call.name in _QUOTING}
    return {
        _fact(match): at if match[0].startswith("Forgotten") else math.inf
        for at, message in enumerate(messages)
        if message.call_id in ours
        for match in QUOTED.finditer(message.content)
    }


def _fact(match: re.Match[str]) -> str:
    return match[match.lastindex or 0]


def _is_live(scope: Scope, text: str) -> bool:
    groups = [[scope.text.token(term)] for term in terms(text)[:_MAX_TERMS]]
    rows = scope.nodes.live(scope.text.search(groups)).values() if groups else ()
    return not groups or any(row.data["content"].split() == text.split() for row in rows)


def _is_held(scope: Scope, value: str) -> bool:
    return bool(scope.text.counts([scope.text.token(term) for term in terms(value)]))
