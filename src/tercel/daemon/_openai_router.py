"""The agent's router, as one completion uses it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from tercel._runtime import relay
from tercel.messages import Usage
from tercel.routing import Decision, Router
from tercel.routing._decision import ModelReplied
from tercel.routing._passes import Event
from tercel.routing._shapes import Shape, T
from tercel.tracing import Span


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
        return relay(super()._extract(request, shape, max_tokens), self._count)

    def _count(self, event: Event) -> Event:
        if isinstance(event, ModelReplied):
            self.usage += event.usage
        return event
