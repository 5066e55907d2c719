"""The values that a tool will get for the arguments which a rule names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tercel.errors import TercelConfigError
from tercel.guards._builtin._options import covers
from tercel.guards._orbital import OrbitalContext


def values_of(
    ctx: OrbitalContext, names: Sequence[str], tools: Sequence[str] | None
) -> dict[str, Any]:
    """Those of `names` that the call's tool takes, if it is among `tools`.

    An omitted argument has its default, or `None` if that is not known.
    """
    assert ctx.call is not None
    given = ctx.call.arguments
    if not covers(tools, ctx.call.name):
        return {}
    if ctx.tool is None:  # With no schema, a tool that the rule names is taken to have them all.
        return {name: given.get(name) for name in names if name in given or tools}
    declared = ctx.tool.parameters["properties"]
    values = {
        name: given[name] if name in given else declared[name].get("default")
        for name in names
        if name in given or name in declared
    }
    if not values and ctx.call.name in (tools or ()):
        raise TercelConfigError(
            f'tool "{ctx.call.name}" has no argument "{names[0]}".',
            hint=f"its arguments are {', '.join(declared) or 'none'}.",
        )
    return values
