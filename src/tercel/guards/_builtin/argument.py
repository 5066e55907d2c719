"""A rule for one argument."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, Unpack, get_args

from tercel._runtime import call_either
from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._options import (
    CallAction,
    optional_text,
    require_choice,
    require_text,
    stop_call,
    tool_names,
    values_of,
)
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions, Verdict
from tercel.tools import jsonable, show_all

Bound = float | Decimal | None


class ArgumentOrbital(Orbital):
    """Stops a call whose `argument` breaks any of the rules given. An omitted one has its default.

    Args:
        tools: names or globs; by default, every tool that has the argument.
        predicate: given the JSON value, and may be async. It must give something true.
        choices: the values that it may have. This and the range apply to each item of a list.
        optional: lets `None` pass, and an omitted argument whose default is not known.
    """

    sides = frozenset({"call"})
    calls_model = False

    def __init__(
        self,
        argument: str,
        *,
        tools: Iterable[str] | None = None,
        predicate: Callable[[Any], object | Awaitable[object]] | None = None,
        choices: Iterable[Any] | None = None,
        minimum: Bound = None,
        maximum: Bound = None,
        optional: bool = False,
        action: CallAction = "block",
        reply: str | None = None,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        self.argument = require_text("argument", argument)
        super().__init__(**options)
        if all(rule is None for rule in (predicate, choices, minimum, maximum)):
            raise TercelConfigError(
                f'there is no rule for "{argument}".',
                hint="give a predicate, choices, a minimum or a maximum.",
            )
        if predicate is not None and not callable(predicate):
            raise TercelConfigError(f"predicate must be a function, not {predicate!r}.")
        require_type("optional", optional, bool, "True or False")
        require_choice("action", action, get_args(CallAction))
        self.tools = tool_names(tools)
        self.predicate = predicate
        self.choices = None if choices is None else _read_choices(choices)
        self.minimum, self.maximum = (
            _read_bound("minimum", minimum),
            _read_bound("maximum", maximum),
        )
        if self.minimum is not None and self.maximum is not None and self.minimum > self.maximum:
            raise TercelConfigError(f"the minimum {minimum} is above the maximum {maximum}.")
        self.optional = optional
        self.action = action
        self.reply = optional_text("reply", reply)

    async def check(self, ctx: OrbitalContext) -> Verdict:
        for value in values_of(ctx, [self.argument], self.tools).values():
            if fault := await self._fault(value):
                reason, words = fault
                return stop_call(self.action, self.reply or f'"{self.argument}" {words}.', reason)
        return Verdict.allow()

    async def _fault(self, value: Any) -> tuple[str, str] | None:
        if value is None:
            is_allowed = self.optional or None in (self.choices or ())
            return None if is_allowed else ("argument_missing", "must be given")
        items = value if isinstance(value, list) else [value]
        if self.choices and not all(_is_among(item, self.choices) for item in items):
            return "argument_not_a_choice", f"must be one of {show_all(self.choices)}"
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

    def _argument_names(self) -> tuple[str, ...]:
        return (self.argument,)

    def _tool_patterns(self) -> Iterable[str]:
        return self.tools or ()

    def config(self) -> dict[str, Any]:
        names = (
            "argument",
            "tools",
            "choices",
            "minimum",
            "maximum",
            "optional",
            "action",
            "reply",
        )
        function = getattr(self.predicate, "func", self.predicate)
        predicate = function and getattr(function, "__qualname__", type(function).__qualname__)
        own = {name: jsonable(getattr(self, name)) for name in names}
        return super().config() | own | {"predicate": predicate}

    def default_name(self) -> str:
        return f"{super().default_name()}({self.argument})"


def _read_choices(choices: object) -> list[Any]:
    if isinstance(choices, str | bytes | Mapping) or not isinstance(choices, Iterable):
        raise TercelConfigError(f"choices must be a list of values, not {choices!r}.")
    values: list[Any] = jsonable(choices if isinstance(choices, set | frozenset) else [*choices])
    if not values:
        raise TercelConfigError("choices is empty, so no call could pass.")
    return values


def _read_bound(name: str, bound: object) -> Decimal | None:
    number = None if isinstance(bound, str) else _as_number(bound)
    if bound is not None and number is None:
        raise TercelConfigError(f"{name} must be a finite number, not {bound!r}.")
    return number


def _as_number(value: object) -> Decimal | None:
    """Text counts, since that is how a `Decimal` argument arrives."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
        return None
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def _is_among(value: object, choices: list[Any]) -> bool:
    """As JSON compares, where `true` is not 1."""
    return any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in choices)
