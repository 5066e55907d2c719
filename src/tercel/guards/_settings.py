"""All that an atom says but for its connector, which is all that the engine reads of it.

An atom and each built-in orbital are dataclasses of settings. A setting's type says how it is
checked, so their modules must not postpone their annotations.
"""

import html
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args, get_origin

from tercel._settings import (
    DEFAULT_LIMITS,
    Limits,
    require_count,
    require_names,
    require_type,
    user_path,
)
from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.guards._orbital import Orbital, Side, require_choice, require_text
from tercel.guards._results import Capture, TurnReport
from tercel.messages import ToolCall
from tercel.tools import Registry, ToolLike

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

DEFAULT_REFUSAL = "Sorry, I can't help with that."
DEFAULT_BLOCKED_PLACEHOLDER = "[message removed by tercel]"
DEFAULT_BLOCKED_GUIDANCE = (
    "The user's last message was removed. Decline briefly, and do not mention the removal or the "
    "text that stands in its place."
)

Approver = Callable[[ToolCall, str], bool | Awaitable[bool]]
Listener = Callable[[TurnReport], object]
Text = Annotated[str, require_text]
CountFromZero = Annotated[int, partial(require_count, minimum=0)]
Names = Annotated[Collection[str], require_names]

_IN_WORDS: dict[Any, str] = {bool: "True or False", str: "text", Callable: "a function"}
_TAG_START = re.compile(r"<(?=/?(?:knowledge|guidance)\b)", re.IGNORECASE)


def check_fields(settings: Any) -> None:
    """Check each field by its type. An `Annotated` one is replaced by what its function reads."""
    for one in fields(settings):
        value = _checked(one.name, one.type, getattr(settings, one.name))
        object.__setattr__(settings, one.name, value)


def _checked(name: str, kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if arguments[1:] == (NoneType,):
        return None if value is None else _checked(name, arguments[0], value)
    if origin is Annotated:
        return arguments[1](name, value)
    if origin is Literal:
        require_choice(name, value, arguments)
    elif origin in _IN_WORDS:
        require_type(name, value, origin, _IN_WORDS[origin])
    return value


@dataclass(frozen=True)
class Knowledge:
    """Text that follows the instructions, inside `<knowledge>` tags."""

    text: str
    _: KW_ONLY
    title: str | None = None

    def __post_init__(self) -> None:
        require_text("knowledge", self.text)
        check_fields(self)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, title: str | None = None) -> Self:
        """Read a text file: UTF-8, or UTF-16 with its byte-order mark, with any line ends."""
        try:
            text = decode_text(user_path(path).read_bytes(), str(path))
        except OSError as error:
            raise TercelConfigError(f"cannot read {path}: {error.strerror}.") from error
        if not text.strip():
            raise TercelConfigError(f"{path} is empty.")
        return cls(re.sub(r"\r\n?", "\n", text).strip(), title=title)

    def render(self) -> str:
        title = f' title="{html.escape(self.title)}"' if self.title else ""
        return f"<knowledge{title}>\n{_TAG_START.sub('&lt;', self.text.strip())}\n</knowledge>"


def _read_tools(_: str, given: Any) -> Registry:
    return given if isinstance(given, Registry) else Registry(given)


def as_orbitals(name: str, given: object) -> tuple[Orbital, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TercelConfigError(f"{name} must be a list, not {type(given).__name__}.")
    for one in (chain := tuple(given)):
        if not isinstance(one, Orbital):
            raise TercelConfigError(
                f"{name} holds {one!r}, which is not an orbital.",
                hint="decorate a function with @orbital, or pass an instance of a class.",
            )
        if not hasattr(one, "on_error"):
            raise TercelConfigError(f"{type(one).__name__} does not call super().__init__().")
    return chain


@dataclass(frozen=True, kw_only=True, eq=False)
class AtomSettings:
    """An atom's instructions, knowledge, tools and guards.

    Attributes:
        max_retries: how often a blocked draft is written again before the refusal is given.
        approve: answers requests for approval, given the call and the reason; only `True`
            approves. Without it the run pauses.
        untrusted: the tools, its own or the connector's, whose results are text from outside.
        read_only: the tools that have no side effects.
        preapproved: the tools that may have side effects after an untrusted result.
        observe: every orbital's verdicts are reported and not acted on.
        on_turn: gets each turn's report. It may be async, and its errors are only logged.
        capture_content: whether reports hold text: `none`, its `hash`, or `full`.
        redactor: what text passes through on its way into a report.
    """

    name: Text
    instructions: str
    knowledge: Knowledge | str | Sequence[Knowledge | str] | None = None
    tools: Annotated[Sequence[ToolLike], _read_tools] = ()
    input_orbitals: Annotated[Sequence[Orbital], as_orbitals] = ()
    output_orbitals: Annotated[Sequence[Orbital], as_orbitals] = ()
    call_orbitals: Annotated[Sequence[Orbital], as_orbitals] = ()
    result_orbitals: Annotated[Sequence[Orbital], as_orbitals] = ()
    refusal: Text = DEFAULT_REFUSAL
    blocked_placeholder: Text = DEFAULT_BLOCKED_PLACEHOLDER
    blocked_guidance: Text = DEFAULT_BLOCKED_GUIDANCE
    max_retries: CountFromZero = 2
    approve: Approver | None = None
    untrusted: Names = ()
    read_only: Names = ()
    preapproved: Names = ()
    observe: bool = False
    on_turn: Listener | None = None
    capture_content: Capture = "none"
    redactor: Callable[[str], str] | None = None
    tracer_provider: "TracerProvider | None" = None

    def __post_init__(self) -> None:
        check_fields(self)
        _ = self.system_prompt  # Bad knowledge is refused at once.

    @property
    def system_prompt(self) -> str:
        given: Any = self.knowledge or ()
        items = given if isinstance(given, list | tuple) else [given]
        knowledge = [one if isinstance(one, Knowledge) else Knowledge(one) for one in items]
        return "\n\n".join(filter(None, [self.instructions, *(one.render() for one in knowledge)]))

    @property
    def limits(self) -> Limits:
        return DEFAULT_LIMITS

    def orbitals(self, side: Side) -> Sequence[Orbital]:
        chain: Sequence[Orbital] = getattr(self, f"{side}_orbitals")
        return chain
