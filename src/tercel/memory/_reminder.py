"""What an agent recalls by itself, placed where it disturbs neither the cache nor the router.

A system message would come before the tools, and so spoil the cached prefix. So the facts stand
just before the request, where the router grounds values as in any history. A small model takes
values best from the user's own words, so a new conversation opens with the facts as those. Later,
such a turn would hide the one before it from a follow-up, so there the assistant quotes them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tercel.memory._tools import as_told, best_of, one_line, scope_for
from tercel.messages import Message
from tercel.routing._grounding import request_start
from tercel.tools._render import cut
from tercel.wire.hawk import SCOPE_KEY

if TYPE_CHECKING:
    from tercel.memory._memory import Memory

# A model on a CPU reads about 40 tokens a second, so only a few clear matches are worth it.
_MAX_FACTS = 3
_MAX_FACT_CHARS = 400
_MIN_SCORE = 0.25
_NOTED = Message("assistant", "Noted.")


class Reminder:
    """For one run. It gives the model's copy of a conversation, and leaves the history alone."""

    def __init__(self, memory: Memory, context: Mapping[str, Any]) -> None:
        self._memory = memory
        self._scope = scope_for(memory, context.get(SCOPE_KEY, ...))
        self._shown: list[str] | None = None

    def add_to(self, conversation: Sequence[Message]) -> list[Message]:
        start = request_start(conversation)
        before, request = list(conversation[:start]), conversation[start:]
        asked = [message.content for message in request if message.role == "user"]
        if not (facts := self._facts("\n".join(reversed(asked)))):
            return list(conversation)
        if all(message.role == "system" for message in before):
            return [*before, Message("user", "\n".join(facts)), _NOTED, *request]
        # The quotation marks also keep a fact that ends in "?" from passing for our question.
        note = "\n".join(map(as_told, facts))
        if before[-1].role == "assistant" and not before[-1].calls:  # Roles must take turns.
            before[-1] = replace(before[-1], content=f"{before[-1].content}\n{note}")
        else:
            before.append(Message("assistant", note))
        return [*before, *request]

    def _facts(self, query: str) -> list[str]:
        """Later steps see the first one's facts, less any that were forgotten in between."""
        if self._shown == []:
            return []
        limit = _MAX_FACTS if self._shown is None else 10 * _MAX_FACTS
        found = self._memory.recall(query, limit=limit, scope=self._scope)
        if self._shown is None:
            # The latest comes last, where a model gives it the most weight.
            chosen = sorted(best_of(found, _MIN_SCORE), key=lambda node: node.created_at)
            self._shown = [node.id for node in chosen]
        current = {node.id: node for node in found.nodes}
        return [cut(one_line(current[i]), _MAX_FACT_CHARS) for i in self._shown if i in current]
