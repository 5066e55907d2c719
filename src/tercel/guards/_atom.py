"""The atom: an agent, described once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, get_args

from tercel._settings import require_count, require_names, require_type
from tercel.errors import TercelConfigError
from tercel.guards._connector import AgentT, Connector
from tercel.guards._engine import Engine
from tercel.guards._knowledge import Knowledge
from tercel.guards._orbital import SIDES, Orbital, Side, as_orbitals, validate_chain
from tercel.guards._reports import Capture, TurnReport
from tercel.guards._turn import Approver
from tercel.tools import Registry, ToolLike, as_tool

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

DEFAULT_REFUSAL = "Sorry, I can't help with that."
DEFAULT_BLOCKED_PLACEHOLDER = "[message removed by tercel]"
DEFAULT_BLOCKED_GUIDANCE = (
    "The user's last message was removed. Decline briefly, and do not mention the removal or the "
    "text that stands in its place."
)

Listener = Callable[[TurnReport], object]

_MARKS = ("untrusted", "read_only", "preapproved")
_log = logging.getLogger("tercel.guards")

_READABLE: dict[Side, tuple[Side, ...]] = {
    "input": (),
    "output": ("input",),
    "call": ("input",),
    "result": ("input", "call"),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Atom(Generic[AgentT]):
    """Instructions, knowledge, tools and guards, which `connector` builds into an agent.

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
    connector: Connector[AgentT]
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
            if not isinstance(text := getattr(self, name), str) or not text.strip():
                raise TercelConfigError(f"an atom's {name} must be some text, not {text!r}.")
        require_type("instructions", self.instructions, str, "text")
        require_type("connector", self.connector, Connector, "a Connector")
        require_type("observe", self.observe, bool, "True or False")
        require_count("max_retries", self.max_retries, 0)
        if self.capture_content not in get_args(Capture):
            raise TercelConfigError(
                f"capture_content must be none, hash or full, not {self.capture_content!r}."
            )
        for name in ("approve", "on_turn", "redactor"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TercelConfigError(f"{name} must be a function, not {function!r}.")
        if not isinstance(self.tools, Registry):
            object.__setattr__(self, "tools", Registry(self.tools))
        for name in _MARKS:
            object.__setattr__(self, name, require_names(name, getattr(self, name)))
        for side in SIDES:
            name = f"{side}_orbitals"
            object.__setattr__(self, name, as_orbitals(name, getattr(self, name)))
        self._knowledge()

    @property
    def system_prompt(self) -> str:
        parts = [self.instructions, *(one.render() for one in self._knowledge())]
        return "\n\n".join(part for part in parts if part)

    def validate(self) -> None:
        """Raise `TercelConfigError` for anything that would leave a guard unable to work."""
        for side in SIDES:
            readable = [one.name for other in _READABLE[side] for one in self._chain(other)]
            validate_chain(self._chain(side), side, readable)
        own, theirs = {as_tool(tool).name for tool in self.tools}, self.connector.tool_names
        if shared := own.intersection(theirs):
            raise TercelConfigError(
                f'the atom and the connector both have a tool named "{min(shared)}".'
            )
        for mark in () if self.connector.finds_more_tools else _MARKS:
            if unknown := set(getattr(self, mark)).difference(own, theirs):
                raise TercelConfigError(
                    f'{mark} names "{min(unknown)}", which is not a tool.',
                    hint="name a tool that the atom or its connector is given.",
                )
        if own and not self.connector.finds_more_tools:
            self._warn_of_idle_rules([*own, *theirs])

    def create_engine(self) -> Engine:
        return Engine(self)

    def build(self) -> AgentT:
        return self.connector.build(self, self.create_engine())

    def _warn_of_idle_rules(self, tools: list[str]) -> None:
        """Only a warning, since a daemon's client may bring that tool."""
        taken = {name for tool in self.tools for name in as_tool(tool).parameters["properties"]}
        for one in (*self.call_orbitals, *self.result_orbitals):
            if (
                (names := one._argument_names())
                and taken.isdisjoint(names)
                and not self.connector.tool_names
            ):
                _log.warning('orbital "%s" judges "%s", which no tool takes', one.name, min(names))
            for name in one._tool_patterns():
                if name not in tools and not set(name) & set("*?["):
                    _log.warning('orbital "%s" names "%s", which is not a tool', one.name, name)

    def _chain(self, side: Side) -> Sequence[Orbital]:
        chain: Sequence[Orbital] = getattr(self, f"{side}_orbitals")
        return chain

    def _knowledge(self) -> list[Knowledge]:
        given: Any = self.knowledge or ()
        items = given if isinstance(given, list | tuple) else [given]
        return [one if isinstance(one, Knowledge) else Knowledge(one) for one in items]
