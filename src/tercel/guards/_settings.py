"""All that an atom says but for its connector, which is all that the engine reads of it."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from tercel._settings import DEFAULT_LIMITS, Limits, require_count, require_names, require_type
from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.guards._orbital import SIDES, Orbital, Side, as_orbitals, require_choice, require_text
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

MARKS = ("untrusted", "read_only", "preapproved")

Approver = Callable[[ToolCall, str], bool | Awaitable[bool]]
Listener = Callable[[TurnReport], object]

_TAG_START = re.compile(r"<(?=/?(?:knowledge|guidance)\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Knowledge:
    """Text that follows the instructions, inside `<knowledge>` tags."""

    text: str
    _: KW_ONLY
    title: str | None = None

    def __post_init__(self) -> None:
        require_type("knowledge", self.text, str, "text")
        require_type("title", self.title, str | None, "text")
        if not self.text.strip():
            raise TercelConfigError("the knowledge is empty.")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, title: str | None = None) -> Knowledge:
        """Read a text file: UTF-8, or UTF-16 with its byte-order mark, with any line ends."""
        try:
            text = decode_text(Path(path).expanduser().read_bytes(), str(path))
        except OSError as error:
            raise TercelConfigError(f"cannot read {path}: {error.strerror}.") from error
        if not text.strip():
            raise TercelConfigError(f"{path} is empty.")
        return cls(re.sub(r"\r\n?", "\n", text).strip(), title=title)

    def render(self) -> str:
        title = f' title="{html.escape(self.title)}"' if self.title else ""
        return f"<knowledge{title}>\n{_TAG_START.sub('&lt;', self.text.strip())}\n</knowledge>"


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

    name: str
    instructions: str
    knowledge: Knowledge | str | Sequence[Knowledge | str] | None = None
    tools: Sequence[ToolLike] = ()
    input_orbitals: Sequence[Orbital] = ()
    output_orbitals: Sequence[Orbital] = ()
    call_orbitals: Sequence[Orbital] = ()
    result_orbitals: Sequence[Orbital] = ()
    refusal: str = DEFAULT_REFUSAL
    blocked_placeholder: str = DEFAULT_BLOCKED_PLACEHOLDER
    blocked_guidance: str = DEFAULT_BLOCKED_GUIDANCE
    max_retries: int = 2
    approve: Approver | None = None
    untrusted: Collection[str] = ()
    read_only: Collection[str] = ()
    preapproved: Collection[str] = ()
    observe: bool = False
    on_turn: Listener | None = None
    capture_content: Capture = "none"
    redactor: Callable[[str], str] | None = None
    tracer_provider: TracerProvider | None = None

    def __post_init__(self) -> None:
        for name in ("name", "refusal", "blocked_placeholder", "blocked_guidance"):
            require_text(f"an atom's {name}", getattr(self, name))
        require_type("instructions", self.instructions, str, "text")
        require_type("observe", self.observe, bool, "True or False")
        require_count("max_retries", self.max_retries, 0)
        require_choice("capture_content", self.capture_content, get_args(Capture))
        for name in ("approve", "on_turn", "redactor"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TercelConfigError(f"{name} must be a function, not {function!r}.")
        if not isinstance(self.tools, Registry):
            object.__setattr__(self, "tools", Registry(self.tools))
        for name in MARKS:
            object.__setattr__(self, name, require_names(name, getattr(self, name)))
        for side in SIDES:
            name = f"{side}_orbitals"
            object.__setattr__(self, name, as_orbitals(name, getattr(self, name)))
        self._knowledge()

    @property
    def system_prompt(self) -> str:
        parts = [self.instructions, *(one.render() for one in self._knowledge())]
        return "\n\n".join(part for part in parts if part)

    @property
    def limits(self) -> Limits:
        return DEFAULT_LIMITS

    def orbitals(self, side: Side) -> Sequence[Orbital]:
        chain: Sequence[Orbital] = getattr(self, f"{side}_orbitals")
        return chain

    def _knowledge(self) -> list[Knowledge]:
        given: Any = self.knowledge or ()
        items = given if isinstance(given, list | tuple) else [given]
        return [one if isinstance(one, Knowledge) else Knowledge(one) for one in items]
