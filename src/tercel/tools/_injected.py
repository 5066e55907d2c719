"""The values of `Injected` parameters, from whatever a framework calls a run's context."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.tools._tool import Tool

_ABSENT = object()


def read_context(tools: Iterable[Tool], context: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a caller's `context=`, which must hold all that `tools` need."""
    require_type("context", context, Mapping | None, "a dict")
    injected_values(tools, context or {}, how='context={"NAME": ...}')
    return dict(context or {})


def injected_values(tools: Iterable[Tool], source: object, *, how: str) -> dict[str, Any]:
    """What `tools` take from `source`: its items if it is a mapping, else its attributes.

    A missing value with no default raises `TercelConfigError`. Its hint is `how` the caller passes
    one, with `NAME` for the parameter's name: `'context={"NAME": ...}'`.
    """
    values = {}
    for tool in tools:
        for name in [one.name for one in tool._binding.injected] if tool._binding else ():
            if isinstance(source, Mapping):
                value = source.get(name, _ABSENT)
            else:
                value = getattr(source, name, _ABSENT)
            if value is not _ABSENT:
                values[name] = value
            elif name in tool.injected:
                raise TercelConfigError(
                    f'tool "{tool.name}" needs the injected value "{name}".',
                    hint=f"pass {how.replace('NAME', name)}.",
                )
    return values
