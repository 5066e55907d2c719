"""Plain JSON values: making them without loss, and naming them in messages."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

Location = tuple[str | int, ...]

# Python refuses to print an integer of more than 4,300 digits.
MAX_INT_BITS = 14_000
SURROGATE = re.compile("[\ud800-\udfff]")

_MAX_SHOWN_CHARS = 60
_MAX_LISTED = 20
_SERIALISABLE = (date, time, timedelta, Decimal, PurePath, UUID)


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
        if value.bit_length() > MAX_INT_BITS:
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
    if isinstance(value, _SERIALISABLE) or is_record(value):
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


def is_record(value: object) -> bool:
    """Whether `value` is an instance of a dataclass or of a Pydantic model."""
    kind = type(value)
    return dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_serializer__")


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
