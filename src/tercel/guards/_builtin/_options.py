"""What several built-ins share: checks on their settings, and the calls that those select."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from tercel._settings import require_names
from tercel.errors import TercelConfigError
from tercel.guards._orbital import Annotations, OrbitalContext, Verdict

CallAction = Literal["block", "ask"]


def require_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TercelConfigError(f"{name} must be some text, not {value!r}.")
    return value


def optional_text(name: str, value: object) -> str | None:
    return None if value is None else require_text(name, value)


def reply_or_guidance(reply: object, guidance: object) -> tuple[str | None, str | None]:
    if reply is not None and guidance is not None:
        raise TercelConfigError("give a reply or guidance, not both.")
    return optional_text("reply", reply), optional_text("guidance", guidance)


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (known := tuple(choices)):
        raise TercelConfigError(f"{name} cannot be {value!r}.", hint=f"use {', '.join(known)}.")


def require_some(name: str, value: object) -> tuple[str, ...]:
    """A list of names that is not empty, since a guard of nothing would pass everything."""
    if not (names := require_names(name, value)):
        raise TercelConfigError(f"{name} is empty, so the orbital would check nothing.")
    return tuple(dict.fromkeys(require_text(f"each of {name}", one) for one in names))


def tool_names(tools: object) -> tuple[str, ...] | None:
    return None if tools is None else require_some("tools", tools)


def covers(globs: Iterable[str] | None, name: str) -> bool:
    """Whether one of `globs` matches a tool's name. `None` stands for every tool."""
    return globs is None or any(fnmatchcase(name, glob) for glob in globs)


def stop_call(
    action: CallAction, reply: str, reason: str, annotations: Annotations | None = None
) -> Verdict:
    if action == "ask":
        return Verdict.ask(reason, reply=reply, annotations=annotations)
    return Verdict.block(reply, reason=reason, annotations=annotations)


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
