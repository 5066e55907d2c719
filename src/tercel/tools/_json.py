"""Values as JSON: without loss for arguments, at any cost for results, and briefly in messages."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import ItemsView, Iterable, KeysView, Mapping, Set, ValuesView
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from tercel.messages import CallResult

Location = tuple[str | int, ...]

# Python refuses to print an integer of more than 4,300 digits.
_MAX_INT_BITS = 14_000
SURROGATE = re.compile("[\ud800-\udfff]")

_MAX_SHOWN_CHARS = 60
_MAX_LISTED = 20
_SERIALISABLE = (date, time, timedelta, Decimal, PurePath, UUID)
_MAX_DEPTH = 64
_ORDERED = (list, tuple, deque, KeysView, ValuesView, ItemsView)


class NotPlainError(ValueError):
    """The value at `location` has no JSON form; the message completes "it must be"."""

    def __init__(self, location: Location, expected: str) -> None:
        super().__init__(expected)
        self.location = location


def plain(value: Any, max_depth: int = 100, location: Location = ()) -> Any:
    """Copy `value` as JSON values, or raise `NotPlainError`; `RecursionError` past `max_depth`."""
    if isinstance(value, Enum):
        return plain(value.value, max_depth, location)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        if SURROGATE.search(value):
            raise NotPlainError(location, "valid Unicode text")
        return str.__str__(value)
    if isinstance(value, int):
        if value.bit_length() > _MAX_INT_BITS:
            raise NotPlainError(location, "a number with fewer digits")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise NotPlainError(location, "a finite number")
        return float(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        if len(location) >= max_depth:
            raise RecursionError
        if isinstance(value, Mapping):
            return _plain_object(value, max_depth, location)
        return [plain(item, max_depth, (*location, index)) for index, item in enumerate(value)]
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_serializer__")
    if is_record or isinstance(value, _SERIALISABLE):
        from pydantic_core import to_jsonable_python

        try:
            serialised = to_jsonable_python(str(value) if isinstance(value, PurePath) else value)
        except ValueError as error:
            raise NotPlainError(location, "a JSON value") from error
        return plain(serialised, max_depth, location)
    raise NotPlainError(location, f"a JSON value, not {type(value).__name__}")


def _plain_object(value: Mapping[Any, Any], max_depth: int, location: Location) -> dict[str, Any]:
    copy: dict[str, Any] = {}
    for key, item in value.items():
        name = None if isinstance(key, tuple | frozenset) else plain(key, max_depth, location)
        name = json.dumps(name) if isinstance(name, int | float) else name
        if not isinstance(name, str) or name in copy:
            raise NotPlainError(location, "an object whose keys are distinct strings")
        copy[name] = plain(item, max_depth, (*location, name))
    return copy


def equal(left: Any, right: Any) -> bool:
    """JSON's equality, under which `true` is not 1."""
    if left != right:
        return False
    if isinstance(left, dict):
        return all(equal(item, right[name]) for name, item in left.items())
    if isinstance(left, list):
        return all(map(equal, left, right))
    return isinstance(left, bool) == isinstance(right, bool)


def show(value: Any) -> str:
    """Quote a value briefly."""
    text = json.dumps(value, ensure_ascii=False, default=repr)
    text = SURROGATE.sub("\ufffd", text)
    return text if len(text) <= _MAX_SHOWN_CHARS else text[: _MAX_SHOWN_CHARS - 1] + "…"


def show_all(values: Iterable[Any]) -> str:
    items = list(values)
    text = ", ".join(show(item) for item in items[:_MAX_LISTED])
    return text if len(items) <= _MAX_LISTED else f"{text} and {len(items) - _MAX_LISTED} more"


def show_location(location: Location) -> str:
    """Name a place in the arguments, as in `"box.items[2]"`."""
    if not location:
        return "the arguments"
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location[1:])
    return show(f"{location[0]}{''.join(steps)}")


def jsonable(value: object, parents: tuple[int, ...] = ()) -> Any:
    """Return any value as plain JSON values. What has no JSON form becomes text; never raises."""
    if id(value) in parents or len(parents) >= _MAX_DEPTH:
        return "…"
    try:
        return _convert(value, (*parents, id(value)))
    except Exception:
        return _printed(value)


def render_result(result: CallResult, max_chars: int | None) -> str:
    """Return what the model sees of `result`: at most `max_chars`, with a mark if it was cut."""
    value = jsonable(f"error: {result.error.message}" if result.error else result.result)
    return cut(_as_text(value), max_chars)


def cut(text: str, max_chars: int | None) -> str:
    if max_chars is None or len(text) <= max_chars:
        return text
    marks = (f"… [cut: {len(text)} characters in all]", "… [cut]", "…")
    mark = next((mark for mark in marks if 2 * len(mark) <= max_chars), "…"[: max(max_chars, 0)])
    return text[: max(max_chars - len(mark), 0)] + mark


def describe_exception(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):  # A task group's own message names no cause.
        error = error.exceptions[0]
    text = _printed(error).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _printed(value: object) -> str:
    try:
        return SURROGATE.sub("\ufffd", str.__str__(str(value)))
    except Exception:
        return f"<{type(value).__name__}>"


def _convert(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, Enum):
        return jsonable(value.value, parents)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _printed(str.__str__(value))
    if isinstance(value, int):
        return int(value) if value.bit_length() <= _MAX_INT_BITS else hex(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Mapping):
        return {_as_text(jsonable(k, parents)): jsonable(v, parents) for k, v in value.items()}
    if isinstance(value, _ORDERED) and not hasattr(value, "_asdict"):
        return [jsonable(item, parents) for item in value]
    if isinstance(value, Set):
        items = [jsonable(item, parents) for item in value]
        with suppress(TypeError):
            return sorted(items)
        return sorted(items, key=_as_text)
    return jsonable(_simplify(value), parents)


def _simplify(value: Any) -> Any:
    """Take one step from an object towards builtin values."""
    kind = type(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        with suppress(UnicodeDecodeError):
            return bytes(value).decode()
        return f"<{len(value)} bytes>"
    if isinstance(value, BaseException):
        return describe_exception(value)
    if hasattr(kind, "model_dump"):
        with suppress(ValueError):
            return value.model_dump(mode="json", warnings=False)
        return value.model_dump(warnings=False)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    for method in ("_asdict", "tolist"):  # Named tuples and database rows; arrays.
        if hasattr(kind, method):
            return getattr(value, method)()
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__") and not hasattr(kind, "__array__"):
        return dict(value)  # As `sqlite3.Row`, which is not a `Mapping`.
    return _printed(value)
