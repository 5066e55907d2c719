"""The agent's router, as one completion uses it."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator
from typing import Any, cast

from tercel._runtime import relay
from tercel.messages import TextDelta, Usage
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, achat
from tercel.routing._decision import ModelReplied
from tercel.routing._passes import Event
from tercel.tracing import Span


class TurnRouter:
    """Stands between `achat` and `router`, to trace under `span` and to count each pass.

    Attributes:
        usage: also counts the passes of a decision that fails.
    """

    def __init__(self, router: Router, span: Span) -> None:
        self.limits, self.usage = router.limits, Usage()
        self._router, self._span = router, span

    def chat(self, request: ChatRequest) -> AsyncGenerator[TextDelta | Decision, None]:
        return achat(cast(Router, self), request)

    def _decide(self, *given: Any, **options: Any) -> Generator[Event, None, Decision]:
        return relay(self._router._decide(*given, **options, parent=self._span), self._count)

    def _extract(self, *given: Any) -> Generator[Event, None, tuple[Any, str]]:
        return relay(self._router._extract(*given), self._count)

    def _count(self, event: Event) -> Event:
        if isinstance(event, ModelReplied):
            self.usage += event.usage
        return event
