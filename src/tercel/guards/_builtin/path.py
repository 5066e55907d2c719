"""Paths, confined to a folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from tercel._runtime import acall
from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._options import optional_text, require_some, tool_names, values_of
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions, Verdict

# Resolving takes time with the square of a path's length.
_MAX_PATH_CHARS = 4096
_FAULTS = {
    "path_missing": "must be given",
    "path_invalid": "is not a usable path",
    "path_outside_folder": "must be inside the working folder",
}


class _Refused(Exception):
    """Its argument is a key of `_FAULTS`."""


class PathOrbital(Orbital):
    """Blocks a call whose `arguments`, each a path or a list of them, lead out of `folder`.

    A relative path starts at `folder`, and an omitted one has its default. The tool is given the
    absolute path with its links resolved, so it opens what was judged.

    Args:
        tools: names or globs; by default, every tool that has one of the arguments.
        optional: lets `None` pass, and an omitted argument whose default is not known.
        relative: gives the tool that path relative to `folder`, from where it must then open it.
            The history holds what the tool got, and a small model imitates long paths.
    """

    sides = frozenset({"call"})
    calls_model = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        arguments: Iterable[str] = ("path",),
        tools: Iterable[str] | None = None,
        optional: bool = False,
        relative: bool = False,
        reply: str | None = None,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        require_type("folder", folder, str | os.PathLike, "a path")
        require_type("optional", optional, bool, "True or False")
        require_type("relative", relative, bool, "True or False")
        if not os.path.isdir(expanded := _expand(os.fspath(folder))):  # noqa: PTH112 - never raises
            raise TercelConfigError(f"there is no folder {expanded!r}.", hint="create it first.")
        self.folder = Path(os.path.realpath(expanded))
        self.arguments = require_some("arguments", arguments)
        self.tools = tool_names(tools)
        self.optional = optional
        self.relative = relative
        self.reply = optional_text("reply", reply)

    async def check(self, ctx: OrbitalContext) -> Verdict:
        assert ctx.call is not None
        given, values = ctx.call.arguments, values_of(ctx, self.arguments, self.tools)
        return await acall(lambda: self._judge(given, values)) if values else Verdict.allow()

    def _judge(self, given: dict[str, Any], values: dict[str, Any]) -> Verdict:
        resolved = dict(given)
        for name, value in values.items():
            try:
                if isinstance(value, list):
                    resolved[name] = [self._resolve(item) for item in value]
                elif value is not None or not self.optional:
                    resolved[name] = self._resolve(value)
            except _Refused as refused:
                (reason,) = refused.args
                return Verdict.block(self.reply or f'"{name}" {_FAULTS[reason]}.', reason=reason)
        if resolved == given:
            return Verdict.allow()
        return Verdict.rewrite(resolved, reason="path_resolved")

    def _resolve(self, value: object) -> str:
        if value is None:
            raise _Refused("path_missing")
        if not isinstance(value, str) or "\0" in value or len(value) > _MAX_PATH_CHARS:
            raise _Refused("path_invalid")
        try:
            path = self.folder / _expand(value)
            # Windows would connect to another machine's share just to resolve it.
            if path.drive.lower() != self.folder.drive.lower():
                raise _Refused("path_outside_folder")
            real = os.path.realpath(path)
            # After a loop of links, `realpath` leaves the rest of the path unresolved.
            if os.path.realpath(real) != real:
                raise _Refused("path_invalid")
            target = real
            if os.path.islink(path):  # noqa: PTH114 - never raises
                # Given its target, a tool that deletes would delete that.
                real = str(Path(os.path.realpath(path.parent), path.name))
        except (OSError, ValueError, RecursionError) as error:
            raise _Refused("path_invalid") from error
        if not all(Path(one).is_relative_to(self.folder) for one in (real, target)):
            raise _Refused("path_outside_folder")
        if not self.relative:
            return real
        inside = Path(real).relative_to(self.folder).as_posix()
        # A tool might take such a name for a home folder, and a program for an option.
        # A "./" in front would not do, since `Path` drops it.
        return real if inside.startswith(("~", "-")) else inside

    def _argument_names(self) -> tuple[str, ...]:
        return tuple(self.arguments)

    def _tool_patterns(self) -> Iterable[str]:
        return self.tools or ()

    def config(self) -> dict[str, Any]:
        names = ("arguments", "tools", "optional", "relative", "reply")
        own = {name: getattr(self, name) for name in names}
        return super().config() | own | {"folder": str(self.folder)}


def _expand(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user
