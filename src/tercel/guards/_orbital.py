"""The orbital: one guard, what it is shown, and the verdict that it gives."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypedDict, TypeVar, Unpack, get_args, overload

from tercel._runtime import call_either
from tercel._settings import is_number, require_count, require_names, require_type
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall
from tercel.tools import Tool

Action = Literal["allow", "block", "respond", "rewrite", "ask"]
Annotations = Mapping[str, Any]
Side = Literal["input", "output", "call", "result"]
ErrorPolicy = Literal["block", "allow"]
T = TypeVar("T")

SIDES: tuple[Side, ...] = get_args(Side)

_ACTIONS = get_args(Action)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class _Flags(TypedDict, total=False):
    escalate: bool
    annotations: Annotations | None


class _Labels(_Flags, total=False):
    reason: str | None


@dataclass(frozen=True)
class Verdict:
    """Made by the class methods.

    Attributes:
        reason: a short label for reports and spans. It must not quote the text.
        escalate: flags the turn's report, and does nothing else.
        annotations: facts for later orbitals, which name this one in `reads`.
        value: what `rewrite` puts in the original's place.
    """

    action: Action
    _: KW_ONLY
    reply: str | None = None
    guidance: str | None = None
    reason: str | None = None
    escalate: bool = False
    annotations: Annotations = field(default_factory=dict)
    value: Any = None

    def __post_init__(self) -> None:
        require_choice("a verdict's action", self.action, _ACTIONS)
        for name in ("reply", "guidance", "reason"):
            require_type(f"a verdict's {name}", getattr(self, name), str | None, "text")
        require_type("a verdict's annotations", self.annotations, Mapping, "a dict")
        if self.reply is not None and self.guidance is not None:
            raise TercelConfigError(
                "give a reply or guidance, not both.",
                hint="a reply is said as it is; guidance has the model write one.",
            )
        if self.reply is not None and not self.reply.strip():  # Nobody is to be told nothing.
            object.__setattr__(self, "reply", None)
        if self.action == "respond" and self.reply is None:
            raise TercelConfigError("respond needs some text.")

    @classmethod
    def allow(cls, guidance: str | None = None, **labels: Unpack[_Labels]) -> Verdict:
        """Let it pass. On input, `guidance` joins the system prompt for this turn."""
        return cls("allow", guidance=guidance, **_labelled(**labels))

    @classmethod
    def block(
        cls, reply: str | None = None, *, guidance: str | None = None, **labels: Unpack[_Labels]
    ) -> Verdict:
        """Stop it, and say `reply` or the refusal. With `guidance` the model writes instead."""
        return cls("block", reply=reply, guidance=guidance, **_labelled(**labels))

    @classmethod
    def respond(cls, text: str, **labels: Unpack[_Labels]) -> Verdict:
        """Answer in the place of the model, or of the tool."""
        return cls("respond", reply=text, **_labelled(**labels))

    @classmethod
    def rewrite(cls, value: Any, **labels: Unpack[_Labels]) -> Verdict:
        """Replace the text, the arguments (a dict) or the result. Later orbitals see `value`."""
        return cls("rewrite", value=value, **_labelled(**labels))

    @classmethod
    def ask(
        cls, reason: str | None = None, *, reply: str | None = None, **flags: Unpack[_Flags]
    ) -> Verdict:
        """Have a person approve the call. Later orbitals may still block or rewrite it.

        The person is told `reply`, or else `reason`. Only `reply` may quote the call.
        """
        return cls("ask", reply=reply, **_labelled(reason, **flags))


def _labelled(
    reason: str | None = None, escalate: bool = False, annotations: Annotations | None = None
) -> dict[str, Any]:
    return {"reason": reason, "escalate": escalate, "annotations": annotations or {}}


@dataclass(frozen=True)
class OrbitalContext:
    """What an orbital is shown.

    Attributes:
        message: the user's message, the draft, the arguments as JSON, or the result as text.
        history: on input, what was said before; on output, that and the user's message. On the
            other two sides it also holds calls and results.
        annotations: those of earlier orbitals, by their names.
        attempt: which draft this is, from 1.
        call: the call; on the result side a `CallResult`.
        tool: the call's tool, if the atom has it or the connector describes it.
        earlier_calls: this turn's other calls that were not blocked.
        partial: `message` is the start of a draft that is still being written.
    """

    side: Side
    message: str
    _: KW_ONLY
    history: tuple[Message, ...] = ()
    annotations: Mapping[str, Annotations] = field(default_factory=dict)
    attempt: int = 1
    turn_id: str = ""
    conversation_id: str = ""
    call: ToolCall | None = None
    tool: Tool | None = None
    earlier_calls: tuple[ToolCall, ...] = ()
    partial: bool = False


class OrbitalOptions(TypedDict, total=False):
    """The keywords that every orbital takes."""

    name: str | None
    reads: Iterable[str]
    timeout: float | None
    on_error: ErrorPolicy
    observe: bool


class Orbital(ABC):
    """A guard. One instance serves many turns at once, so it keeps no state about them.

    Attributes:
        sides: where it may be put.
        calls_model: every subclass says whether `check` calls a model.
        lookahead: makes an output orbital incremental. It promises that more text cannot change
            its verdict on anything but the last this many characters.

    Args:
        reads: the earlier orbitals whose annotations it needs.
        timeout: seconds, after which it counts as failed.
        on_error: what its failure means.
        observe: its verdicts are reported and not acted on.
    """

    sides: Collection[Side] = frozenset(SIDES)
    calls_model: bool
    lookahead: int | None = None

    # What a built-in tells the engine of itself.
    _counts_history = False  # It may judge differently if it is shown only the latest messages.
    _checks_again = False  # Another call can change what it judges, so it runs again at the start.
    _argument_names: Collection[str] = ()  # The arguments that it judges, if only some.
    _tool_patterns: Iterable[str] = ()  # The tools that it restrains, to point out a misspelt one.

    def __init__(
        self,
        *,
        name: str | None = None,
        reads: Iterable[str] = (),
        timeout: float | None = 30.0,
        on_error: ErrorPolicy = "block",
        observe: bool = False,
    ) -> None:
        if not isinstance(getattr(self, "calls_model", None), bool):
            raise TercelConfigError(
                f"{type(self).__name__} does not say whether it calls a model.",
                hint="add `calls_model = False`, or True, to the class.",
            )
        self.name = require_text("an orbital's name", self.default_name() if name is None else name)
        if timeout is not None and not (is_number(timeout) and timeout > 0):
            raise TercelConfigError(f"timeout must be seconds above 0, or None, not {timeout!r}.")
        require_choice("on_error", on_error, get_args(ErrorPolicy))
        require_type("observe", observe, bool, "True or False")
        self.reads: Iterable[str] = require_names("reads", reads)
        self.timeout = timeout
        self.on_error = on_error
        self.observe = observe

    @abstractmethod
    async def check(self, ctx: OrbitalContext) -> Verdict:
        """Judge `ctx.message`. Work that blocks belongs in a thread."""

    def bind(self, connector: Any) -> None:  # noqa: B027 (most orbitals need none)
        """Called with the atom's `Connector` when an engine is made."""

    def config(self) -> dict[str, Any]:
        """The settings that decide its verdicts. A subclass adds its own."""
        return {
            "kind": type(self).__name__,
            "name": self.name,
            "reads": list(self.reads),
            "timeout": self.timeout,
            "on_error": self.on_error,
        }

    def fingerprint(self) -> str:
        """The SHA-256 of `config()`, which tells reports of two configurations apart."""
        text = json.dumps(self.config(), sort_keys=True, default=_stable)
        return hashlib.sha256(text.encode()).hexdigest()

    def default_name(self) -> str:
        kind = type(self).__name__
        return _WORD_START.sub("_", kind.removesuffix("Orbital") or kind).lower()

    def _is_instant(self, ctx: OrbitalContext) -> bool:
        """Whether `check` will end at once, so that it needs no task and no timeout."""
        return False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={getattr(self, 'name', None)!r})"


def is_built_in(one: Orbital) -> bool:
    """Whether it is of one of tercel's own classes, and not of a user's subclass."""
    return type(one).__module__.startswith("tercel.guards._builtin.")


def _stable(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


Check = Callable[[OrbitalContext], Verdict | Awaitable[Verdict]]


class FunctionOptions(OrbitalOptions, total=False):
    calls_model: bool
    sides: Iterable[Side]
    lookahead: int | None


class FunctionOrbital(Orbital):
    """An orbital made of a function. A sync one runs in a thread."""

    def __init__(
        self,
        function: Check,
        *,
        calls_model: bool = False,
        sides: Iterable[Side] = SIDES,
        lookahead: int | None = None,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        if not callable(function):
            raise TercelConfigError(
                f"an orbital needs a function, not {type(function).__name__}.",
                hint='options are keywords: @orbital(name="...").',
            )
        self.function = function
        self.calls_model = calls_model
        named: Iterable[Any] = require_names("sides", sides)
        self.sides = frozenset(require_choice("a side", side, SIDES) for side in named)
        self.lookahead = None if lookahead is None else require_count("lookahead", lookahead, 0)
        super().__init__(**options)

    async def check(self, ctx: OrbitalContext) -> Verdict:
        verdict: Verdict = await call_either(self.function, ctx)
        return verdict

    def config(self) -> dict[str, Any]:
        function = unwrapped(self.function)
        return super().config() | {"function": f"{function.__module__}.{function.__qualname__}"}

    def default_name(self) -> str:
        return str(unwrapped(self.function).__name__)


def unwrapped(function: Any) -> Any:
    """What names a callable: the function behind a partial or a decorator, or else its class."""
    function = inspect.unwrap(getattr(function, "func", function))
    return function if hasattr(function, "__qualname__") else type(function)


@overload
def orbital(function: Check, /, **options: Unpack[FunctionOptions]) -> FunctionOrbital: ...
@overload
def orbital(**options: Unpack[FunctionOptions]) -> Callable[[Check], FunctionOrbital]: ...
def orbital(
    function: Check | None = None, /, **options: Unpack[FunctionOptions]
) -> FunctionOrbital | Callable[[Check], FunctionOrbital]:
    """Make an orbital of a function from an `OrbitalContext` to a `Verdict`."""
    if function is None:
        return lambda decorated: FunctionOrbital(decorated, **options)
    return FunctionOrbital(function, **options)


def validate_chain(chain: Iterable[Orbital], side: Side, earlier: Iterable[Orbital]) -> None:
    """`earlier` are those of other sides whose annotations `chain` may read."""
    names: set[str] = set()
    readable = {one.name for one in earlier}
    for one in chain:
        if one.name in names:
            raise TercelConfigError(
                f'two {side} orbitals are named "{one.name}".', hint="give one a name=."
            )
        if side not in one.sides:
            fits = " or ".join(other for other in SIDES if other in one.sides)
            raise TercelConfigError(
                f'orbital "{one.name}" cannot check the {side} side.',
                hint=f"put it among the {fits} orbitals.",
            )
        if missing := [name for name in one.reads if name not in readable | names]:
            raise TercelConfigError(
                f'orbital "{one.name}" reads "{missing[0]}", which does not run before it.'
            )
        if one.lookahead is not None:
            require_count(f'the lookahead of "{one.name}"', one.lookahead, 0)
        names.add(one.name)


def require_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TercelConfigError(f"{name} must be some text, not {value!r}.")
    return value


def require_choice(name: str, value: T, choices: Collection[object]) -> T:
    if value not in choices:
        hint = f"use {', '.join(map(str, choices))}."
        raise TercelConfigError(f"{name} cannot be {value!r}.", hint=hint)
    return value
