"""The extension point: what builds an atom into some framework's agent."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tercel._settings import DEFAULT_LIMITS, Limits
from tercel.messages import Message

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tercel.guards._atom import Atom
    from tercel.guards._engine import Engine
    from tercel.routing import Router

AgentT = TypeVar("AgentT")
ModelT = TypeVar("ModelT", bound="BaseModel")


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


async def generate_with(router: Router, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
    """`Connector.generate_structured`, where the model is tercel's."""
    return await router.aextract([Message("system", system), Message("user", prompt)], schema)


def render_guidance(items: Iterable[str]) -> str:
    """The block that joins the system prompt; nothing, if there are no items."""
    lines = [f"- {item}" for item in items]
    return "\n".join(["<guidance>", *lines, "</guidance>"]) if lines else ""
