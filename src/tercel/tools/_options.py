"""The options that every way of making a tool takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from tercel._settings import is_seconds
from tercel.errors import ToolDefinitionError

_NAME_PUNCTUATION = ".:/-"


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    examples: Iterable[str]
    timeout: float | None
    side_effects: bool
    destructive: bool
    untrusted: bool


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options, with `examples` as a tuple, or raise `ToolDefinitionError`."""
    checked = dict(options)
    owner = f'tool "{options["name"]}"' if "name" in options else "a tool"
    if options.get("destructive") is True and options.get("side_effects") is False:
        raise ToolDefinitionError(
            f"{owner} cannot be destructive and have no side effects.", hint="drop one of the two."
        )
    for key, value in options.items():
        expected = None
        if key == "name":
            _check_name(value)
        elif key == "description":
            expected = None if isinstance(value, str) else "text"
        elif key == "examples":
            several = isinstance(value, Iterable) and not isinstance(value, str)
            checked[key] = tuple(value) if several else (value,)
            if not all(isinstance(example, str) for example in checked[key]):
                expected = "a list of sample requests"
        elif key == "timeout":
            if value is not None and not is_seconds(value):
                expected = "a positive number of seconds or None"
        elif key in ("side_effects", "destructive", "untrusted"):
            expected = None if isinstance(value, bool) else "True or False"
        else:
            hint = f"use {', '.join(ToolOptions.__annotations__)}."
            raise ToolDefinitionError(f'a tool has no option "{key}".', hint=hint)
        if expected:
            raise ToolDefinitionError(f"{key} of {owner} must be {expected}, not {value!r}.")
    return checked


def _check_name(name: object) -> None:
    # Identifier characters include the combining marks of many scripts, which `\w` does not.
    if not (
        isinstance(name, str)
        and name.strip(_NAME_PUNCTUATION)
        and all(char in _NAME_PUNCTUATION or f"_{char}".isidentifier() for char in name)
    ):
        raise ToolDefinitionError(
            f"{name!r} cannot be the name of a tool.",
            hint='give it a name of letters, digits and "_.:/-", as in tool(name="get_rate").',
        )
