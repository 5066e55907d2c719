"""A case: a request, the tools on offer, and the label that says what should come of it.

A user's label is checked against its tool when it is read, so a typing mistake in it is reported
and never scored as the model's fault. Each argument becomes a list of the values that are right.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, time
from typing import Any, Final, Literal, Protocol

from tercel._settings import require_count
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall
from tercel.tools import Registry, Tool, equal, show

Verdict = Literal["right", "wrong_call", "refusal", "error", "not_done"]

_ABSENT: Final = object()
_FINAL_PUNCTUATION = ".,;:!?…。！？ "
_MAX_ALTERNATIVES = 1000
_MARKERS = ("$any", "$optional", "$exact")


class Label(Protocol):
    """What counts as right for one case."""

    @property
    def calls(self) -> Sequence[Mapping[str, Any]]:
        """The expected calls as JSON, each with `name` and `arguments`. Empty if none may be."""

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        """Why one or more `calls` are wrong, or `None` if they are right."""


@dataclass(frozen=True)
class Case:
    """One request to evaluate. `messages` ends with the request itself."""

    id: str
    messages: tuple[Message, ...]
    tools: Sequence[Tool] = field(repr=False)
    label: Label = field(repr=False)
    _: KW_ONLY
    tags: tuple[str, ...] = ()

    @property
    def query(self) -> str:
        return self.messages[-1].content

    @property
    def needs_call(self) -> bool:
        return bool(self.label.calls)

    @property
    def key(self) -> str:
        """A digest of the conversation and the label. It outlives a new id and reworded tools."""
        said = [
            (message.role, message.content, [(call.name, call.arguments) for call in message.calls])
            for message in self.messages
        ]
        return digest([said, list(self.label.calls)])

    def to_dict(self) -> dict[str, Any]:
        """The case as a line of a JSON Lines file, without its tools."""
        history = [message.to_dict() for message in self.messages[:-1]]
        calls, tags = list(map(dict, self.label.calls)), list(self.tags)
        return {
            "id": self.id,
            "query": self.query,
            "calls": calls,
            "history": history,
            "tags": tags,
        }

    def fault(self, calls: Iterable[ToolCall]) -> str | None:
        """Why `calls` are wrong, or `None` if they are right."""
        made = tuple(calls)
        if not made:
            return "no call was made" if self.needs_call else None
        return self.label.fault(made) if self.needs_call else "no call may be made"

    def verdict(self, calls: Iterable[ToolCall]) -> Verdict:
        """`right`, `wrong_call`, or `refusal` if a call was needed and none was made."""
        made = tuple(calls)
        return "right" if self.is_right(made) else "wrong_call" if made else "refusal"

    def is_right(self, calls: Iterable[ToolCall]) -> bool:
        return not self.fault(calls)


def digest(value: object) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sample(cases: Iterable[Case], size: int | None, *, seed: int = 0) -> list[Case]:
    """Draw `size` cases, or all for `None`, in an order that depends only on `seed` and their ids.

    A smaller sample is the start of a larger one, so a run can be extended, and one that was cut
    short is still a fair sample.
    """
    if size is not None:
        require_count("size", size)
    return sorted(cases, key=lambda case: digest([seed, case.id]))[:size]


def written(calls: Iterable[ToolCall]) -> list[dict[str, Any]]:
    return [{"name": call.name, "arguments": call.arguments} for call in calls]


def wrong_names(expected: Sequence[str], calls: Sequence[ToolCall]) -> str | None:
    """The fault, if `calls` are not to the `expected` tools, once each."""
    made = [call.name for call in calls]
    if sorted(made) == sorted(expected):
        return None
    return f"called {', '.join(made)} in place of {', '.join(expected)}"


class CallsLabel:
    """The calls that a request needs, in any order. Raises `CallError` if a tool refuses one."""

    def __init__(self, calls: Sequence[ToolCall], tools: Registry) -> None:
        self.calls = written(calls)
        self._expected = [_Expected(tools.get(call.name), call.arguments) for call in calls]

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        if fault := wrong_names([one.tool.name for one in self._expected], calls):
            return fault
        extra, missing = self.unpaired(calls)
        return next((e.fault(c) for c in extra for e in missing if e.tool.name == c.name), None)

    def unpaired(self, calls: Sequence[ToolCall]) -> tuple[list[ToolCall], list[_Expected]]:
        """The `calls` that are not expected, and the expected ones that were not made.

        They are paired by augmenting paths: a call may fit two labels, and another only one.
        """
        fits = [[one for one in self._expected if not one.fault(call)] for call in calls]
        caller: dict[_Expected, int] = {}

        def place(index: int, tried: set[_Expected]) -> bool:
            for one in fits[index]:
                if one not in tried:
                    tried.add(one)
                    if one not in caller or place(caller[one], tried):
                        caller[one] = index
                        return True
            return False

        extra = [call for index, call in enumerate(calls) if not place(index, set())]
        return extra, [one for one in self._expected if one not in caller]


class _Expected:
    """One call. `values` lists what each argument may be; `exact` names the strict ones."""

    def __init__(self, tool: Tool, arguments: Mapping[str, Any]) -> None:
        options = {name: _alternatives(value) for name, value in arguments.items()}
        usual = {name: values[0] for name, values in options.items()}

        def coerced(changes: Mapping[str, Any]) -> dict[str, Any]:
            return tool.coerce(_present({**usual, **changes}.items()))

        coerced({})
        self.tool = tool
        self.exact = {
            key for key, v in arguments.items() if isinstance(v, dict) and v.get("$exact")
        }
        self.values = {
            name: [coerced({name: value}).get(name, _ABSENT) for value in values]
            for name, values in options.items()
        }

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
        root, arguments = self.tool.parameters, _present([(name, value)])
        return _canonical(arguments, root, root.get("$defs", {}), name in self.exact)


def _present(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in members if value is not _ABSENT}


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
    return [_present(zip(value, items, strict=True)) for items in combinations]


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
