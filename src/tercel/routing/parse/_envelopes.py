"""Find the calls in a JSON value: the objects, lists and wrappers that models put them in."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tercel.errors import CallError
from tercel.routing.parse._faults import TRUNCATED, bad_syntax, excerpt
from tercel.routing.parse._reader import Reader, put
from tercel.routing.parse._types import RawCall

NAME_KEYS = ("name", "tool", "tool_name", "function")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
WRAPPER_KEYS = ("tool_calls", "calls", "tool_call", "function_call", "function")

# Any other key beside the name may be a misplaced argument, which must not be lost in silence.
_HARMLESS_KEYS = ("id", "call_id", "type", "index", "thought", "reasoning")
_CALL_KEYS = frozenset(NAME_KEYS + ARGUMENT_KEYS + _HARMLESS_KEYS)

_SHAPE = 'write it as {"name": "...", "arguments": {...}}'


def holds_calls(value: Any, names: Collection[str]) -> bool:
    """Whether a value with no tag around it is meant as calls, rather than as data."""
    return any(_is_call(item, names) for item in _unwrap(value))


def declines(value: Any) -> bool:
    """Whether a value is an empty list of calls and nothing more."""
    return value == [] or any(value == {key: []} for key in WRAPPER_KEYS)


def read_calls(value: Any) -> list[RawCall]:
    """Read a value that is meant as calls."""
    return [_read_call(item) for item in _unwrap(value)]


def read_arguments(value: Any) -> Any:
    """Undo the ways of writing no arguments, and of writing them as a string of JSON."""
    if not isinstance(value, str):
        return {} if value is None else value
    if value.strip() in ("", "null"):
        return {}
    reader = Reader(value)
    if not reader.sees("{"):
        return value
    try:
        arguments = reader.value()
    except CallError as error:
        if error.code == TRUNCATED:  # The string ended, not the reply.
            raise bad_syntax("the arguments are not a complete JSON object") from None
        raise
    reader.skip_space()
    if not reader.at_end:
        raise reader.unexpected("the end of the arguments")
    return arguments


def _unwrap(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [call for item in value for call in _unwrap(item)]
    if isinstance(value, dict) and not any(key in value for key in ARGUMENT_KEYS):
        for key in WRAPPER_KEYS:
            if isinstance(value.get(key), list | dict) and _name(value) is None:
                return _unwrap(value[key])
    return [value]


def _name(item: Any) -> str | None:
    if isinstance(item, dict):
        for key in NAME_KEYS:
            if isinstance(name := item.get(key), str):
                return name
    return None


def _is_call(item: Any, names: Collection[str]) -> bool:
    name = _name(item)
    if name is None:
        return False
    if name in names:
        # With a description it is the tool's definition, repeated from the prompt.
        return "arguments" in item or "description" not in item
    return item.keys() <= _CALL_KEYS and (
        "arguments" in item or any(isinstance(item.get(key), dict) for key in ARGUMENT_KEYS)
    )


def _read_call(item: Any) -> RawCall:
    name = _name(item)
    if not name:
        raise bad_syntax(f"it names no tool; {_SHAPE}")
    parts: dict[str, Any] = {}
    for key, value in item.items():
        if key in ARGUMENT_KEYS:
            put(parts, "arguments", read_arguments(value))
        elif key in NAME_KEYS:
            put(parts, "name", value)
        elif key not in _HARMLESS_KEYS:
            raise bad_syntax(f"{excerpt(key)} is outside the arguments; {_SHAPE}")
    return RawCall(name, parts.get("arguments", {}))
