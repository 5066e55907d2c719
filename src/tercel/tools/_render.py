"""A tool's result as JSON, and as the text that the model reads."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import deque
from collections.abc import ItemsView, KeysView, Mapping, Set, ValuesView
from contextlib import suppress
from datetime import date, time
from enum import Enum
from typing import Any

from tercel.messages import CallResult
from tercel.tools._json import MAX_INT_BITS, SURROGATE

_MAX_DEPTH = 64
_ORDERED = (list, tuple, deque, KeysView, ValuesView, ItemsView)


def jsonable(value: object) -> Any:
    """Return any value as plain JSON values. What has no JSON form becomes text; never raises."""
    return _jsonable(value, ())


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
    text = _printed(error).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _printed(value: object) -> str:
    try:
        return SURROGATE.sub("\ufffd", str.__str__(str(value)))
    except Exception:
        return f"<{type(value).__name__}>"


def _jsonable(value: Any, parents: tuple[int, ...]) -> Any:
    if id(value) in parents or len(parents) >= _MAX_DEPTH:
        return "…"
    try:
        return _convert(value, (*parents, id(value)))
    except Exception:
        return _printed(value)


def _convert(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, Enum):
        return _jsonable(value.value, parents)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _printed(str.__str__(value))
    if isinstance(value, int):
        return int(value) if value.bit_length() <= MAX_INT_BITS else hex(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Mapping):
        return {_as_text(_jsonable(k, parents)): _jsonable(v, parents) for k, v in value.items()}
    if isinstance(value, _ORDERED) and not hasattr(value, "_asdict"):
        return [_jsonable(item, parents) for item in value]
    if isinstance(value, Set):
        items = [_jsonable(item, parents) for item in value]
        with suppress(TypeError):
            return sorted(items)
        return sorted(items, key=_as_text)
    return _jsonable(_simplify(value), parents)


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
