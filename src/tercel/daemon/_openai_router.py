"""The agent's router, as one completion uses it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from tercel._runtime import relay
from tercel.messages import Message, Usage
from tercel.routing import Decision, Router
from tercel.routing._decision import ModelReplied
from tercel.routing._passes import Event
from tercel.routing._shapes import Shape, T
from tercel.tracing import Span

_ANY_OBJECT = {"type": "object", "additionalProperties": True}
# Shown a schema that names no key, a small model replies with that schema, whatever it is told.
_EXAMPLE = (
    Message("user", "Which colour is grass, and how many legs has a crab?"),
    Message("assistant", '{"grass_colour": "green", "crab_legs": 10}'),
)


class TurnRouter(Router):
    """`usage` also counts the passes of a decision that fails."""

    def __init__(self, router: Router, span: Span) -> None:
        vars(self).update(vars(router))
        self.usage, self._span = Usage(), span

    def _decide(self, *given: Any, **options: Any) -> Generator[Event, None, Decision]:
        options["parent"] = self._span
        return relay(super()._decide(*given, **options), self._count)

    def _extract(
        self, request: Any, shape: Shape[T], max_tokens: int | None = None
    ) -> Generator[Event, None, tuple[T, str]]:
        if shape.schema == _ANY_OBJECT:
            request = [*_EXAMPLE, *request]
        return relay(super()._extract(request, shape, max_tokens), self._count)

    def _count(self, event: Event) -> Event:
        if isinstance(event, ModelReplied):
            self.usage += event.usage
        return event
