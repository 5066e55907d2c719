"""Rules for a call: which tools may be called, with which values, and on which paths."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Unpack

from tercel._runtime import call_either
from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._base import (
    BuiltIn,
    CallAction,
    SomeNames,
    ToolOrbital,
    matches,
    require_some,
)
from tercel.guards._orbital import OrbitalContext, OrbitalOptions, Verdict
from tercel.guards._settings import Names, Text
from tercel.tools import aliased, equal, jsonable, show_all


@dataclass(kw_only=True, eq=False, repr=False)
class ToolListOrbital(BuiltIn):
    """Stops a call to a tool that is in `deny`, or that is not in `allow`. Names may be globs.

    Args:
        side_effects_only: lets every tool pass that declares `side_effects=False`.
        reply: what a block tells the model, or a question the person.
    """

    sides = frozenset({"call"})

    allow: Names | None = None
    deny: Names | None = None
    action: CallAction = "block"
    side_effects_only: bool = False
    reply: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.allow is None and self.deny is None:
            raise TercelConfigError("a list of tools needs allow=, deny= or both.")
        why = "it has side effects" if self.side_effects_only else "this tool needs approval"
        self.reply = self.reply or (why if self.action == "ask" else "This tool may not be used.")
        self.deny = self._tool_patterns = self.deny or ()

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        assert ctx.call is not None
        is_exempt = self.side_effects_only and ctx.tool and not ctx.tool.side_effects
        is_allowed = self.allow is None or matches(self.allow, ctx.call.name)
        if is_exempt or (is_allowed and not matches(self.deny or (), ctx.call.name)):
            return Verdict.allow()
        reason = "tool_needs_approval" if self.action == "ask" else "tool_not_allowed"
        return Verdict(self.action, reply=self.reply, reason=reason)


class _ListOptions(OrbitalOptions, total=False):
    reply: str | None


def allow_only(*names: str, **options: Unpack[_ListOptions]) -> ToolListOrbital:
    """Block a call to any tool but these."""
    return _list_of("allow_only", names, allow=names, **options)


def deny(*names: str, **options: Unpack[_ListOptions]) -> ToolListOrbital:
    """Block a call to any of these tools."""
    return _list_of("deny", names, deny=require_some("deny", names), **options)


def ask(*names: str, **options: Unpack[_ListOptions]) -> ToolListOrbital:
    """Have a person approve each call to these tools; with no names, to any with side effects."""
    return _list_of(
        "ask", names, deny=names or ["*"], action="ask", side_effects_only=not names, **options
    )


def _list_of(verb: str, names: tuple[str, ...], **settings: Any) -> ToolListOrbital:
    """Its name tells two lists apart, so both can stand in one chain."""
    if not all(isinstance(name, str) for name in names):
        raise TercelConfigError(
            f"{verb} takes the names of tools, not {names!r}.",
            hint=f'write {verb}("delete_file", "send_*").',
        )
    settings.setdefault("name", f"{verb}({', '.join(names)})")
    return ToolListOrbital(**settings)


@dataclass(kw_only=True, eq=False, repr=False)
class _ValueOrbital(ToolOrbital):
    """Judges some arguments of a call. An omitted one has its default.

    Args:
        tools: names or globs; by default, every tool that has one of the arguments.
        optional: lets `None` pass, and an omitted argument whose default is not known.
    """

    sides = frozenset({"call"})

    optional: bool = False
    reply: Text | None = None

    def _values(self, ctx: OrbitalContext) -> dict[str, Any]:
        """The arguments to judge, by name. A default that is not known is `None`."""
        assert ctx.call is not None
        given, names = ctx.call.arguments, self._argument_names
        if not self.covers(ctx.call.name):
            return {}
        if ctx.tool is None:  # With no schema, a tool that the rule names is taken to have all.
            return {name: given.get(name) for name in names if name in given or self.tools}
        declared = ctx.tool.parameters["properties"]
        values = {
            name: given[name] if name in given else declared[name].get("default")
            for name in names
            if name in given or name in declared
        }
        # One that has an alias would otherwise pass unjudged.
        unseen = aliased(ctx.tool).intersection(names).difference(values)
        if unseen or (not values and ctx.call.name in (self.tools or ())):
            raise TercelConfigError(
                f'tool "{ctx.call.name}" has no argument "{min(unseen or names)}".',
                hint=f"its arguments are {', '.join(declared) or 'none'}.",
            )
        return values


def _read_choices(name: str, choices: object) -> Any:
    if isinstance(choices, str | bytes | Mapping) or not isinstance(choices, Iterable):
        raise TercelConfigError(f"{name} must be a list of values, not {choices!r}.")
    if not (values := jsonable(choices if isinstance(choices, set | frozenset) else [*choices])):
        raise TercelConfigError(f"{name} is empty, so no call could pass.")
    return values


def _read_bound(name: str, bound: object) -> Decimal:
    if isinstance(bound, str) or (number := _as_number(bound)) is None:
        raise TercelConfigError(f"{name} must be a finite number, not {bound!r}.")
    return number


Bound = Annotated[float | Decimal, _read_bound]


@dataclass(eq=False, repr=False)
class ArgumentOrbital(_ValueOrbital):
    """Stops a call whose `argument` breaks any of the rules given.

    Args:
        predicate: given the JSON value, and may be async. It must give something true.
        choices: the values that it may have. This and the range apply to each item of a list.
    """

    argument: Text
    _: KW_ONLY
    predicate: Callable[[Any], object | Awaitable[object]] | None = None
    choices: Annotated[Iterable[Any], _read_choices] | None = None
    minimum: Bound | None = None
    maximum: Bound | None = None
    action: CallAction = "block"

    def __post_init__(self) -> None:
        super().__post_init__()
        least, most = self.minimum, self.maximum
        if all(rule is None for rule in (self.predicate, self.choices, least, most)):
            raise TercelConfigError(
                f'there is no rule for "{self.argument}".',
                hint="give a predicate, choices, a minimum or a maximum.",
            )
        if least is not None and most is not None and least > most:
            raise TercelConfigError(f"the minimum {least} is above the maximum {most}.")
        self._argument_names = (self.argument,)

    async def check(self, ctx: OrbitalContext) -> Verdict:
        for value in self._values(ctx).values():
            if fault := await self._fault(value):
                reply = self.reply or f'"{self.argument}" {fault[1]}.'
                return Verdict(self.action, reply=reply, reason=fault[0])
        return Verdict.allow()

    async def _fault(self, value: Any) -> tuple[str, str] | None:
        """The reason, and the same in words."""
        choices = [*(self.choices or ())]
        if value is None:
            is_allowed = self.optional or None in choices
            return None if is_allowed else ("argument_missing", "must be given")
        items = value if isinstance(value, list) else [value]
        if choices and not all(any(equal(item, one) for one in choices) for item in items):
            return "argument_not_a_choice", f"must be one of {show_all(choices)}"
        bounds = {"at least": self.minimum, "at most": self.maximum}
        limits = [f"{words} {bound}" for words, bound in bounds.items() if bound is not None]
        if limits and not all(map(self._is_in_range, items)):
            return "argument_out_of_range", f"must be {' and '.join(limits)}"
        if self.predicate and not await call_either(self.predicate, value):
            return "argument_refused", "may not have this value"
        return None

    def _is_in_range(self, value: object) -> bool:
        return (
            (number := _as_number(value)) is not None
            and (self.minimum is None or number >= self.minimum)
            and (self.maximum is None or number <= self.maximum)
        )

    def default_name(self) -> str:
        return f"{super().default_name()}({self.argument})"


def _as_number(value: object) -> Decimal | None:
    """Text counts, since that is how a `Decimal` argument arrives."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
        return None
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


# Resolving takes time with the square of a path's length.
_MAX_PATH_CHARS = 4096
_FAULTS = {
    "path_missing": "must be given",
    "path_invalid": "is not a usable path",
    "path_outside_folder": "must be inside the working folder",
}


def _read_folder(name: str, folder: Any) -> Path:
    require_type(name, folder, str | os.PathLike, "a path")
    # Here and below, `os.path` never raises, where `Path` does for an unknown user or a long name.
    if not os.path.isdir(expanded := os.path.expanduser(folder)):  # noqa: PTH111, PTH112
        raise TercelConfigError(f"there is no folder {expanded!r}.", hint="create it first.")
    return Path(os.path.realpath(expanded))


class _Refused(Exception):
    """Its argument is a key of `_FAULTS`."""


@dataclass(eq=False, repr=False)
class PathOrbital(_ValueOrbital):
    """Blocks a call whose `arguments`, each a path or a list of them, lead out of `folder`.

    A relative path starts at `folder`, and an omitted one has its default. The tool is given the
    absolute path with its links resolved, so it opens what was judged.

    Args:
        relative: gives the tool that path relative to `folder`, from where it must then open it.
            The history holds what the tool got, and a small model imitates long paths.
    """

    _instant_chars = -1  # It waits for the disk.
    _checks_again = True  # An earlier call of the step may have made a link.

    folder: Annotated[str | os.PathLike[str], _read_folder]
    _: KW_ONLY
    arguments: SomeNames = ("path",)
    relative: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._argument_names = tuple(self.arguments)

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        assert ctx.call is not None
        resolved = dict(given := ctx.call.arguments)
        for name, value in self._values(ctx).items():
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
            path = Path(self.folder, os.path.expanduser(value))  # noqa: PTH111
            # Windows would connect to another machine's share just to resolve it.
            if path.drive.lower() != Path(self.folder).drive.lower():
                raise _Refused("path_outside_folder")
            real = os.path.realpath(path)
            # After a loop of links, `realpath` leaves the rest of the path unresolved.
            if os.path.realpath(real) != real:
                raise _Refused("path_invalid")
            target = real
            if os.path.islink(path):  # noqa: PTH114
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
