"""Labels as users write them, and the rules by which calls are compared with them.

A label is checked against its tool when it is read, so a typing mistake in it is reported and
never scored as the model's fault. Each argument becomes a list of the values that are right.
"""

from __future__ import annotations

import itertools
import json
import math
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any, Final

from tercel.errors import CallError, TercelConfigError
from tercel.evals._case import wrong_names
from tercel.messages import ToolCall
from tercel.tools import Registry, Tool, equal, show

_ABSENT: Final = object()
_FINAL_PUNCTUATION = ".,;:!?…。！？ "
_MAX_ALTERNATIVES = 1000
_MARKERS = ("$any", "$optional", "$exact")


@dataclass(frozen=True)
class _Expected:
    """One call. `values` lists what each argument may be; `exact` names the strict ones."""

    tool: Tool
    values: dict[str, list[Any]]
    exact: frozenset[str]

    def fault(self, call: ToolCall) -> str | None:
        if call.name != self.tool.name:
            return f"called {call.name} in place of {self.tool.name}"
        for name in {**self.values, **call.arguments}:
            given = call.arguments.get(name, _ABSENT)
            allowed = self.values.get(name, [_ABSENT])
            made = self._canonical(name, given)
            if any(equal(made, self._canonical(name, value)) for value in allowed):
                continue
            wanted = " or ".join("left out" if v is _ABSENT else show(v) for v in allowed)
            actual = "left out" if given is _ABSENT else show(given)
            return f"{call.name}: {name} is {actual}, and should be {wanted}"
        return None

    def _canonical(self, name: str, value: Any) -> Any:
        root = self.tool.parameters
        arguments = {} if value is _ABSENT else {name: value}
        return _canonical(arguments, root, root.get("$defs", {}), name in self.exact)


class CallsLabel:
    """The calls that a request needs, in any order. Raises `TercelConfigError` for a bad one."""

    def __init__(self, calls: Sequence[ToolCall], tools: Registry) -> None:
        self.calls = [{"name": call.name, "arguments": call.arguments} for call in calls]
        try:
            self._expected = [_read(tools.get(call.name), call.arguments) for call in calls]
        except CallError as error:
            raise TercelConfigError(error.message) from error

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        if fault := wrong_names([one.tool.name for one in self._expected], calls):
            return fault
        extra, missing = self.unpaired(calls)
        return next((e.fault(c) for c in extra for e in missing if e.tool.name == c.name), None)

    def unpaired(self, calls: Sequence[ToolCall]) -> tuple[list[ToolCall], list[_Expected]]:
        """The `calls` that are not expected, and the expected ones that were not made."""
        caller = _match([[one.fault(call) is None for one in self._expected] for call in calls])
        return (
            [call for index, call in enumerate(calls) if index not in caller.values()],
            [one for index, one in enumerate(self._expected) if index not in caller],
        )


def _match(fits: list[list[bool]]) -> dict[int, int]:
    """Pair as many columns as can be with a row that fits each, by augmenting paths.

    First come, first served would not do: a call may fit two labels, and another only one.
    """
    row_of: dict[int, int] = {}

    def place(row: int, tried: set[int]) -> bool:
        for column, fit in enumerate(fits[row]):
            if fit and column not in tried:
                tried.add(column)
                if column not in row_of or place(row_of[column], tried):
                    row_of[column] = row
                    return True
        return False

    for row in range(len(fits)):
        place(row, set())
    return row_of


def _read(tool: Tool, arguments: Mapping[str, Any]) -> _Expected:
    options = {name: _alternatives(value) for name, value in arguments.items()}
    usual = {name: values[0] for name, values in options.items()}

    def coerced(changes: Mapping[str, Any]) -> dict[str, Any]:
        return tool.coerce({k: v for k, v in {**usual, **changes}.items() if v is not _ABSENT})

    coerced({})
    values = {
        name: [coerced({name: value}).get(name, _ABSENT) for value in values]
        for name, values in options.items()
    }
    exact = (name for name, v in arguments.items() if isinstance(v, dict) and v.get("$exact"))
    return _Expected(tool, values, frozenset(exact))


def _alternatives(value: Any, nested: bool = False) -> list[Any]:
    """Every plain value that `value` stands for."""
    # Any other key with a dollar is data: a database query has them.
    if isinstance(value, dict) and any(str(key).lower() in _MARKERS for key in value):
        return _choices(value, nested)
    if not isinstance(value, dict | list):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    parts = [_alternatives(item, nested=True) for item in items]
    if math.prod(map(len, parts)) > _MAX_ALTERNATIVES:
        raise TercelConfigError(f"an argument has more than {_MAX_ALTERNATIVES} alternatives.")
    combinations = itertools.product(*parts)
    if isinstance(value, list):
        return [[item for item in items if item is not _ABSENT] for items in combinations]
    return [
        {key: item for key, item in zip(value, items, strict=True) if item is not _ABSENT}
        for items in combinations
    ]


def _choices(marked: dict[str, Any], nested: bool) -> list[Any]:
    choices = marked.get("$any")
    flags = [marked.get(key, False) for key in _MARKERS[1:]]
    well_formed = marked.keys() <= set(_MARKERS) and all(isinstance(flag, bool) for flag in flags)
    if not (well_formed and isinstance(choices, list) and choices):
        raise TercelConfigError(
            f'{show(marked)} must be {{"$any": [one or more values]}}, '
            'with "$optional" or "$exact" as true or false.'
        )
    if nested and "$exact" in marked:
        raise TercelConfigError('"$exact" applies to a whole argument, not to a part of one.')
    values = [value for choice in choices for value in _alternatives(choice, nested=True)]
    return [*values, _ABSENT] if marked.get("$optional") else values


def _canonical(value: Any, schema: Any, definitions: Mapping[str, Any], exact: bool) -> Any:
    """`value` with text folded, sets sorted, and members that equal their defaults left out."""
    if isinstance(value, str):
        form = _branch(schema, "string", definitions).get("format")
        return value if exact else _fold(_in_full(value, form))
    if not isinstance(value, dict | list):
        return value
    schema = _branch(schema, "object" if isinstance(value, dict) else "array", definitions)
    if isinstance(value, list):
        items = [_canonical(item, schema.get("items"), definitions, exact) for item in value]
        return sorted(items, key=_set_order) if schema.get("uniqueItems") else items
    members = {}
    for key, item in value.items():
        member = schema.get("properties", {}).get(key, {})
        folded = _canonical(item, member, definitions, exact)
        default = member.get("default", _ABSENT)
        if not equal(folded, _canonical(default, member, definitions, exact)):
            members[key] = folded
    return members


def _branch(schema: Any, kind: str, definitions: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of `schema` that describes a value of this `kind`, if there is exactly one."""
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema:
        return _branch(definitions[schema["$ref"].rpartition("/")[2]], kind, definitions)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        fitting = [found for option in options if (found := _branch(option, kind, definitions))]
        return fitting[0] if len(fitting) == 1 else {}
    return schema if kind in schema.get("type", kind) else {}


def _set_order(item: Any) -> tuple[float, str]:
    is_number = isinstance(item, int | float)
    return (item, "") if is_number else (math.inf, json.dumps(item, sort_keys=True))


def _in_full(text: str, form: str | None) -> str:
    """One spelling of a moment, which may come with or without its `T` and its seconds."""
    with suppress(ValueError):
        if form == "date-time":
            return datetime.fromisoformat(text).isoformat()
        if form == "time":
            return time.fromisoformat(text).isoformat()
    return text


def _fold(text: str) -> str:
    folded = unicodedata.normalize("NFC", text.casefold()).strip()
    return folded.rstrip(_FINAL_PUNCTUATION) or folded
