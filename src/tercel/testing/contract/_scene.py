"""The props that the rules share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import wraps
from typing import Any, TypeVar

from tercel.guards import Atom, Orbital, OrbitalContext, TurnReport, Verdict
from tercel.messages import Message
from tercel.testing.contract._harness import Harness, Script, Step

INSTRUCTIONS = "You answer for the harbour office."
PATIENCE_SECONDS = 60

RulesT = TypeVar("RulesT", bound="Rules")


class Scene:
    """An agent built on a script, and one conversation with it."""

    def __init__(
        self,
        harness: Harness,
        steps: Sequence[Step],
        own_tools: Sequence[Callable[..., Any]] = (),
        **options: Any,
    ) -> None:
        self.script = Script(steps)
        self.reports: list[TurnReport] = []
        self.atom = Atom(
            name="harbour",
            instructions=INSTRUCTIONS,
            connector=harness.connector_with_tools(self.script, own_tools)
            if own_tools
            else harness.connector(self.script),
            on_turn=self.reports.append,
            **options,
        )
        self.agent = self.atom.build()
        self.chat = harness.converse(self.agent)

    @property
    def actions(self) -> list[str]:
        return [report.final_action for report in self.reports]

    def system(self, index: int) -> str:
        """The system prompt of one request to the model."""
        return text_of([one for one in self.script.requests[index] if one.role == "system"])

    def seen(self, index: int) -> str:
        """All the text of one request to the model."""
        return text_of(self.script.requests[index])

    async def said(self) -> list[tuple[str, str]]:
        """The stored words of the user and the agent."""
        history = await self.chat.history()
        spoken = [one for one in history if one.role in ("user", "assistant") and not one.calls]
        return [(one.role, one.content) for one in spoken]


class Rules:
    harness: Harness

    def scene(self, *steps: Step, **options: Any) -> Scene:
        return Scene(self.harness, steps, **options)


class Spy(Orbital):
    """Gives `verdicts` in order and then allows, and keeps what it was shown."""

    calls_model = False

    def __init__(self, *verdicts: Verdict, name: str = "spy") -> None:
        super().__init__(name=name)
        self.shown: list[OrbitalContext] = []
        self._verdicts = list(verdicts)

    async def check(self, ctx: OrbitalContext) -> Verdict:
        self.shown.append(ctx)
        return self._verdicts.pop(0) if self._verdicts else Verdict.allow()


def rule(test: Callable[[RulesT], Coroutine[Any, Any, None]]) -> Callable[[RulesT], None]:
    """Make an async rule a plain test, so that no plugin is needed to run it."""

    @wraps(test)
    def run(self: RulesT) -> None:
        asyncio.run(asyncio.wait_for(test(self), PATIENCE_SECONDS))

    return run


def record_spans() -> tuple[Any, Callable[[], Sequence[Any]]]:
    """A tracer provider, and a function that gives the spans which have ended on it."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


async def fails(turn: Awaitable[object]) -> Exception:
    try:
        reply = await turn
    except Exception as error:
        return error
    raise AssertionError(f"the turn should have failed, and gave {reply!r}")


def text_of(messages: Sequence[Message]) -> str:
    return "\n".join(message.content for message in messages)


def in_order(text: str, *parts: str) -> bool:
    positions = [text.find(part) for part in parts]
    return -1 not in positions and positions == sorted(positions)
