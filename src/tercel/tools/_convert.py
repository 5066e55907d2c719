"""The conversions that involve no guess: each has one reading, and loses nothing."""

from __future__ import annotations

import json
import math
import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d{1,4000}(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_MAX_DIGITS = 4000
_MAX_EXACT_FLOAT = 2**53
_WORDS: dict[str, dict[str, bool | None]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None, "none": None},
}
_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def kind_of(value: Any) -> str:
    """The JSON Schema type of a plain value."""
    return _KINDS[type(value)]


def convert(value: Any, kind: str) -> Any:
    """Read `value`, which is of another type, as a `kind`, or raise `ValueError`."""
    if isinstance(value, str):
        return _from_text(value.strip(), kind)
    if kind == "integer" and isinstance(value, float):
        # Past this size the digits that the model wrote are already lost.
        if value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
            return int(value)
    elif kind == "string" and type(value) is int:  # Not a float: 1.10 would become "1.1".
        return str(value)
    raise ValueError(kind)


def _from_text(text: str, kind: str) -> Any:
    if text.lower() in _WORDS.get(kind, ()):
        return _WORDS[kind][text.lower()]
    if kind in ("integer", "number") and _NUMBER.fullmatch(text):
        number = Decimal(text)
        if kind == "number" and not text.lstrip("+-").isdigit():
            if math.isfinite(float(number)):
                return float(number)
        elif number == int(number) and number.adjusted() < _MAX_DIGITS:
            return int(number)
    elif (kind, text[:1]) in (("array", "["), ("object", "{")):
        return json.loads(text, strict=False)
    raise ValueError(kind)
