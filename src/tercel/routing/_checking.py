"""From calls as a model wrote them to calls that their tools accept."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tercel._settings import Limits
from tercel.backends import Backend, context_overflow, restore
from tercel.errors import DECLINED, CallError, TercelError
from tercel.messages import Message, ToolCall
from tercel.routing._schema import members
from tercel.routing.parse import RawCall
from tercel.tools import Registry, Tool

_MOST_CHARS_A_TOKEN = 16
# How tercel, and the frameworks, word a failure. "error.log is deleted" is none.
_ERROR = re.compile(
    r"\s*(?:an )?error(?::|\[| (?:occurred|executing|invoking|calling|while)\b)", re.I
)


def check_calls(calls: Sequence[RawCall], registry: Registry, limits: Limits) -> list[ToolCall]:
    """Validate every call, or raise `CallError`: a step runs whole or not at all."""
    check_count(calls, limits)
    checked = []
    for call in calls:
        tool = registry.get(call.name)
        arguments = written_arguments(call, tool, limits)
        checked.append(ToolCall(tool.name, tool.coerce(arguments, max_depth=limits.max_depth)))
    return checked


def written_arguments(call: RawCall, tool: Tool, limits: Limits) -> Any:
    return restored(_by_name(call, tool), limits.max_depth)


def check_count(calls: Sequence[RawCall], limits: Limits) -> None:
    if len(calls) > limits.max_calls:
        raise CallError(
            "E_LIMIT",
            f"the reply has {len(calls)} calls, and a step may have {limits.max_calls}.",
            hint="raise Limits.max_calls.",
        )


def check_size(conversation: Sequence[Message], limits: Limits) -> None:
    """Raise `E_LIMIT` for a conversation that is too large, its calls' arguments included."""
    calls = [call for message in conversation for call in message.calls]
    if any(is_deeper(call.arguments, limits.max_depth) for call in calls):
        raise TercelError(
            f"a call in the history is nested more than {limits.max_depth} levels deep.",
            code="E_LIMIT",
            hint="remove it, or raise Limits.max_depth.",
        )
    texts = [*(message.content for message in conversation), *(str(c.arguments) for c in calls)]
    size = sum(len(text.encode(errors="replace")) for text in texts)
    if size > limits.max_request_bytes:
        raise TercelError(
            f"the request has {size} bytes, and the limit is {limits.max_request_bytes}.",
            code="E_LIMIT",
            hint="shorten it, or raise Limits.max_request_bytes.",
        )


def check_window(conversation: Sequence[Message], backend: Backend) -> None:
    """Refuse a request that alone overflows the context window, before any work on it."""
    window = backend.context_tokens
    request = next(m.content for m in reversed(conversation) if m.role == "user")
    # Fewer characters cannot fill it, and counting would load the model.
    if window and len(request) * 4 >= window:
        tokens = backend.count_tokens(request[: window * _MOST_CHARS_A_TOKEN]) or 0
        if tokens >= window:
            raise context_overflow(f"at least {tokens}", window)


class Made(NamedTuple):
    """A call of the present turn, with its result as the model sees it."""

    call: ToolCall
    result: str

    @property
    def has_failed(self) -> bool:
        return bool(_ERROR.match(self.result))

    @property
    def error(self) -> str:
        return self.result.partition(":")[2].strip() or self.result

    @property
    def is_declined(self) -> bool:
        return self.error == DECLINED.message

    @property
    def is_list(self) -> bool:
        return not isinstance(self.items, dict)

    @property
    def items(self) -> Collection[object]:
        """The things that the result lists. An empty result has none."""
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(self.result), list | dict | None):
                return value or ()
        return [line for line in self.result.splitlines() if line.strip() not in ("", "None")]


def made_this_turn(conversation: Sequence[Message]) -> list[Made]:
    turn = conversation[
        max((i for i, m in enumerate(conversation) if m.role == "user"), default=0) :
    ]
    results = {message.call_id: message.content for message in turn}
    return [Made(call, results.get(call.id, "")) for message in turn for call in message.calls]


def is_deeper(value: Any, levels: int) -> bool:
    """Whether `value` has more than `levels` levels of objects and arrays."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return levels < 1 or any(is_deeper(item, levels - 1) for item in items)


def restored(value: Any, depth: int) -> Any:
    """`value` without the marks that kept control tokens in the prompt as text."""
    if isinstance(value, str):
        return restore(value)
    if depth >= 0 and isinstance(value, list | tuple):
        return [restored(item, depth - 1) for item in value]
    if depth >= 0 and isinstance(value, Mapping):
        return {restored(key, 0): restored(item, depth - 1) for key, item in value.items()}
    return value


def _by_name(call: RawCall, tool: Tool) -> Any:
    if not call.positional:
        return call.arguments
    names = [name for name, _, _ in members(tool.parameters)]
    named = dict(zip(names, call.positional, strict=False))
    if len(call.positional) > len(names) or not named.keys().isdisjoint(call.arguments):
        raise CallError(
            "E_UNEXPECTED_ARG",
            f'"{tool.name}" was given values that match no parameter. Name each one: '
            f"{', '.join(names) or 'it takes none'}.",
        )
    return {**named, **call.arguments}
