"""Refusing a request that is too large, before it waits for anything or any work is done on it."""

from __future__ import annotations

from collections.abc import Sequence

from tercel._settings import Limits
from tercel.errors import TercelError
from tercel.messages import Message
from tercel.routing._checking import check_size

MAX_MESSAGES = 2048
"""An orbital may read all that came before each message, on the loop that all guards share."""


def check_history(messages: Sequence[Message], limits: Limits) -> None:
    """Raise `E_LIMIT` for a client's history. Left to the router, it would only be trimmed."""
    calls, hint = sum(len(message.calls) for message in messages), "leave out the oldest turns."
    _check_count("messages", len(messages), "messages and results", MAX_MESSAGES, hint)
    _check_count("messages", calls, "calls", MAX_MESSAGES, hint)
    check_size(messages, limits)


def check_tools(tools: Sequence[object], limits: Limits) -> None:
    """A registry counts them too, but only once each schema has been read."""
    _check_count("tools", len(tools), "tools", limits.max_tools, "offer fewer.")


def check_results(count: int, limits: Limits) -> None:
    hint = 'send one for each of the last reply\'s "tool_calls".'
    _check_count("tool_results", count, "results", limits.max_calls, hint)


def _check_count(field: str, count: int, kind: str, most: int, hint: str) -> None:
    if count > most:
        message = f'"{field}" has {count} {kind}, and the limit is {most}.'
        raise TercelError(message, code="E_LIMIT", hint=hint)
