"""The Berkeley Function Calling Leaderboard's rules for the calls of one turn, in Python.

The ground truth lists the values that each parameter may have; `""` among them means that it may
be left out. Figures are comparable with the leaderboard's only if its quirks are kept:

- A value must have the declared type, or else that of the first listed value, which is how a
  variable's name passes for a list. Where those two types differ, it is compared verbatim.
- A whole number passes for a float, though not inside a list.
- Text is compared without case, spaces or any of `,./-_*^`, down to one level inside a list or a
  dict; deeper text is compared verbatim.
- Each expected call takes the first call that fits it, even if another needed that one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tercel.evals._case import wrong_names
from tercel.messages import ToolCall
from tercel.tools import show

_OMITTED = ""
_FOLDING = str.maketrans("'", '"', " ,./-_*^")
_TYPES: dict[str, type] = {
    "any": str,
    "array": list,
    "boolean": bool,
    "dict": dict,
    "float": float,
    "integer": int,
    "string": str,
    "tuple": list,
}


class BfclLabel:
    """One case's `ground_truth`, with the `functions` that declare its types."""

    def __init__(
        self, truth: Sequence[Mapping[str, Any]], functions: Sequence[Mapping[str, Any]]
    ) -> None:
        self._truth = [next(iter(call.items())) for call in truth]
        self._schemas = {one["name"]: one["parameters"] for one in reversed(functions)}
        self.calls = [{"name": name, "arguments": _shown(values)} for name, values in self._truth]

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        if fault := wrong_names([name for name, _ in self._truth], calls):
            return fault
        left = list(calls)
        for name, allowed in self._truth:
            rivals = [call for call in left if call.name == name]
            faults = [_fault(call.arguments, allowed, self._schemas[name]) for call in rivals]
            if None not in faults:
                return f"{name}: {faults[0]}"
            taken = rivals[faults.index(None)]
            del left[next(index for index, call in enumerate(left) if call is taken)]
        return None


class AnyCall:
    """The label of the relevance category, where any call at all is right."""

    @property
    def calls(self) -> Sequence[Mapping[str, Any]]:
        return [{"name": "(any tool)", "arguments": {}}]

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        return None


def _fault(
    arguments: Mapping[str, Any], allowed: Mapping[str, list[Any]], schema: Mapping[str, Any]
) -> str | None:
    needed = [name for name, values in allowed.items() if _OMITTED not in values]
    for name in [*schema.get("required", ()), *needed]:
        if name not in arguments:
            return f"{name} is left out"
    for name, value in arguments.items():
        if name not in allowed or name not in schema["properties"]:
            return f"{name} is {show(value)}, and should be left out"
        if not _fits(value, allowed[name], schema["properties"][name]):
            wanted = " or ".join("left out" if v == _OMITTED else show(v) for v in allowed[name])
            return f"{name} is {show(value)}, and should be {wanted}"
    return None


def _fits(value: Any, allowed: list[Any], schema: Mapping[str, Any]) -> bool:
    declared = _TYPES.get(schema.get("type", "any"), str)
    items = _TYPES.get(schema.get("items", {}).get("type")) if declared is list else None
    if declared is float and type(value) is int:
        value = float(value)
    actual, listed = type(value), _listed_type(allowed)
    if actual is not declared:
        return actual is listed and value in allowed
    if items is not None and not _has_item_types(value, allowed, items):
        return False
    if listed not in (None, declared):
        return value in allowed
    if declared is dict:
        return any(_dict_fits(value, option) for option in allowed)
    if items is dict:
        return any(
            len(value) == len(option) and all(map(_dict_fits, value, option)) for option in allowed
        )
    if declared is list:
        # `""` counts as an empty sequence here, so an empty list passes for an omitted one.
        options = (option for option in allowed if isinstance(option, list | str))
        return any(list(map(_fold, value)) == list(map(_fold, option)) for option in options)
    return _fold(value) in map(_fold, allowed)


def _listed_type(allowed: list[Any]) -> type | None:
    return next((type(value) for value in allowed if value != _OMITTED), None)


def _has_item_types(value: list[Any], allowed: list[Any], declared: type) -> bool:
    return any(
        not isinstance(option, list)
        or all(type(item) in (declared, _listed_type(option)) for item in value)
        for option in allowed
    )


def _dict_fits(value: Any, allowed: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(allowed, dict)):
        return False
    if not all(isinstance(options, list | str) for options in allowed.values()):
        return False
    return value.keys() <= allowed.keys() and all(
        _fold(value[key]) in map(_fold, options) if key in value else _OMITTED in options
        for key, options in allowed.items()
    )


def _fold(value: Any) -> Any:
    return value.translate(_FOLDING).lower() if isinstance(value, str) else value


def _shown(allowed: Any) -> Any:
    """Ground truth in the notation of users' own labels, for reports."""
    if isinstance(allowed, list):
        return [_shown(item) for item in allowed]
    if not (isinstance(allowed, dict) and all(isinstance(v, list) for v in allowed.values())):
        return allowed
    shown = {}
    for name, options in allowed.items():
        values = [_shown(option) for option in options if option != _OMITTED]
        if values and _OMITTED in options:
            shown[name] = {"$any": values, "$optional": True}
        elif values:
            shown[name] = values[0] if len(values) == 1 else {"$any": values}
    return shown
