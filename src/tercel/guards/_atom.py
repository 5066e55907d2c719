"""The atom, which describes an agent once, and the connector, which builds it in some framework."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tercel._settings import DEFAULT_LIMITS, Limits, require_type
from tercel.errors import TercelConfigError
from tercel.guards._engine import Engine
from tercel.guards._orbital import SIDES, validate_chain
from tercel.guards._settings import AtomSettings
from tercel.messages import Message
from tercel.tools import as_tool

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tercel.routing import Router

AgentT = TypeVar("AgentT")
ModelT = TypeVar("ModelT", bound="BaseModel")

_log = logging.getLogger("tercel.guards")

_MARKS = ("untrusted", "read_only", "preapproved")


class Connector(ABC, Generic[AgentT]):
    """Holds a framework's model, and builds atoms into that framework's agents.

    Attributes:
        tool_names: those of the framework's own tools that it adds to an agent.
        finds_more_tools: it adds others, whose names only a run learns, as from an MCP server.
        limits: the engine refuses a message past their `max_request_bytes`.
    """

    tool_names: Collection[str] = ()
    finds_more_tools: bool = False
    limits: Limits = DEFAULT_LIMITS

    @abstractmethod
    def build(self, atom: Atom[Any], engine: Engine) -> AgentT:
        """Return a native agent with `engine` as its outermost layer."""

    @abstractmethod
    async def generate_structured(
        self, model: Any, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        """One unguarded call of `model`, or with `None` of the connector's own, as `schema`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Atom(AtomSettings, Generic[AgentT]):
    """Instructions, knowledge, tools and guards, which `connector` builds into an agent."""

    connector: Connector[AgentT]

    def __post_init__(self) -> None:
        require_type("connector", self.connector, Connector, "a Connector")
        super().__post_init__()

    @property
    def limits(self) -> Limits:
        return self.connector.limits

    def validate(self) -> None:
        """Raise `TercelConfigError` for anything that would leave a guard unable to work."""
        for side in SIDES:
            earlier = [*self.input_orbitals, *(self.call_orbitals if side == "result" else ())]
            validate_chain(self.orbitals(side), side, () if side == "input" else earlier)
        own, theirs = {as_tool(tool).name for tool in self.tools}, self.connector.tool_names
        if shared := own.intersection(theirs):
            raise TercelConfigError(
                f'the atom and the connector both have a tool named "{min(shared)}".'
            )
        if self.connector.finds_more_tools:
            return
        for mark in _MARKS:
            if unknown := set(getattr(self, mark)).difference(own, theirs):
                raise TercelConfigError(
                    f'{mark} names "{min(unknown)}", which is not a tool.',
                    hint="name a tool that the atom or its connector is given.",
                )
        # The rest are only warnings, since a daemon's client may bring that tool.
        taken = {name for tool in self.tools for name in as_tool(tool).parameters["properties"]}
        for one in (*self.call_orbitals, *self.result_orbitals) if own else ():
            if (names := one._argument_names) and taken.isdisjoint(names) and not theirs:
                _log.warning('orbital "%s" judges "%s", which no tool takes', one.name, min(names))
            for name in one._tool_patterns:
                if name not in {*own, *theirs} and not set(name) & set("*?["):
                    _log.warning('orbital "%s" names "%s", which is not a tool', one.name, name)

    def create_engine(self) -> Engine:
        self.validate()
        for side in SIDES:
            for one in self.orbitals(side):
                one.bind(self.connector)
        return Engine(self)

    def build(self) -> AgentT:
        return self.connector.build(self, self.create_engine())


async def generate_with(router: Router, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
    """`Connector.generate_structured`, where the model is tercel's."""
    return await router.aextract([Message("system", system), Message("user", prompt)], schema)


def render_guidance(items: Iterable[str]) -> str:
    """The block that joins the system prompt; nothing, if there are no items."""
    lines = [f"- {item}" for item in items]
    return "\n".join(["<guidance>", *lines, "</guidance>"]) if lines else ""
