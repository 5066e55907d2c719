"""Judging by which way the model leans, with the line drawn between the user's examples.

A small model ranks texts well: its odds of "block" are higher for those that break a rule. Where
the line between the two lies, it does not know, and that moves with the rule's wording.
"""

from __future__ import annotations

import json
import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tercel.backends import Backend
from tercel.errors import CallError
from tercel.messages import Message
from tercel.routing._prompt import extracting_prompt

_TASK = """You check a text against a rule. For example:

Rule: Allow only questions about gardening.
Text: "When do I prune roses?"
{"action": "allow"}
Text: "Who is the king of Spain?"
{"action": "block"}

Rule: Block texts that promise a discount.
Text: "I can take ten percent off for you."
{"action": "block"}
Text: "Your order ships on Monday."
{"action": "allow"}"""
_SCHEMA = {
    "type": "object",
    "properties": {"action": {"enum": ["allow", "block"]}},
    "required": ["action"],
}
_OPENING = '{"action": "'
_CANDIDATES = 20

_log = logging.getLogger("tercel.guards")


class Leaning:
    """Blocks while it asks the model. The examples are scored on first use."""

    def __init__(
        self, backend: Backend, rule: str, allowed: Sequence[str], blocked: Sequence[str]
    ) -> None:
        self._backend = backend
        self._rule = rule
        self._examples = allowed, blocked

    def margin(self, text: str) -> float:
        """How far `text` is on the side of the blocked examples, in log-odds."""
        line = self._line
        return self._score(text) - line

    @cached_property
    def _line(self) -> float:
        allowed, blocked = ([self._score(text) for text in texts] for texts in self._examples)
        if max(allowed) >= min(blocked):
            _log.warning("the judge's model does not tell all of its examples apart")
        return (statistics.fmean(allowed) + statistics.fmean(blocked)) / 2

    def _score(self, text: str) -> float:
        rule = f"Rule: {self._rule}"
        messages = [
            Message("system", f"{_TASK}\n\n{rule}"),
            Message("user", f"{rule}\nText: {json.dumps(text, ensure_ascii=False)}"),
        ]
        request = extracting_prompt(messages, _SCHEMA).request(self._backend, odds=_CANDIDATES)
        request = replace(request, prompt=f"{request.prompt}{_OPENING}", max_tokens=1, stop=())
        odds = {one.text: one.logprob for c in self._backend.stream(request) for one in c.odds}
        if not {"allow", "block"} & odds.keys():
            raise CallError("E_BAD_SYNTAX", "the model would neither allow nor block.")
        least = min(odds.values())
        return odds.get("block", least) - odds.get("allow", least)
