"""The two ways that calls are written: as a Python list of calls, or as a JSON array."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from tercel.messages import ToolCall

Form = Literal["python", "json"]

_KEYWORD = re.compile(r"[^\W\d][\w-]*")


def write_value(value: Any, form: Form) -> str:
    if form == "python":
        if value is None or isinstance(value, bool):
            return repr(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(write_value(item, form) for item in value)}]"
        if isinstance(value, Mapping):
            pairs = (
                f"{write_value(str(k), form)}: {write_value(v, form)}" for k, v in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False, default=str)


def write_keyword(name: str) -> str:
    """A parameter's name in the Python form: quoted, unless it reads as one word."""
    return name if _KEYWORD.fullmatch(name) else write_value(name, "json")


def write_calls(calls: Iterable[ToolCall], form: Form) -> str:
    if form == "json":
        return write_value([{"name": c.name, "arguments": c.arguments} for c in calls], form)
    return f"[{', '.join(_write_python_call(call) for call in calls)}]"


def _write_python_call(call: ToolCall) -> str:
    pairs = (f"{write_keyword(k)}={write_value(v, 'python')}" for k, v in call.arguments.items())
    return f"{call.name}({', '.join(pairs)})"


def format_call(call: ToolCall) -> str:
    """One call as a person reads it."""
    return write_calls([call], "python")[1:-1]
