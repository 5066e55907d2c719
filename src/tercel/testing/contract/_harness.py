"""What a connector's author supplies, and the props with which the rules drive it."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any
from unittest import SkipTest

from tercel.guards import Atom, Connector, Orbital, OrbitalContext, TurnReport, Verdict
from tercel.messages import Message, ToolCall

Reply = str | Sequence[ToolCall]
Step = Reply | Exception | Callable[[Sequence[Message]], Reply]
INSTRUCTIONS = "You answer for the harbour office."


class ModelFailure(Exception):
    """What a script raises to play a model that fails."""


class Script:
    """Plays the model. A harness's fake model hands each request to `reply`.

    Attributes:
        requests: each request so far, with its system prompt as one or more system messages.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self.requests: list[Sequence[Message]] = []
        self._steps = list(steps)
        self._lock = threading.Lock()

    def reply(self, messages: Sequence[Message]) -> Reply:
        """The model's text or its calls. Where a structure was asked for, the text is its JSON."""
        with self._lock:
            self.requests.append(messages)
            if not self._steps:
                raise AssertionError("the model was called more often than the rule expects")
            step = self._steps.pop(0)
        if isinstance(step, Exception):
            raise step
        return step(messages) if callable(step) else step


class Conversation(ABC):
    """One conversation with a built agent, through the framework's usual calls and its storage."""

    @abstractmethod
    async def send(self, text: str) -> str | None:
        """Take a turn, and return the reply, or `None` if the run paused for approval."""

    @abstractmethod
    def stream(self, text: str) -> AsyncIterator[str]:
        """Take a turn through the streaming API, and yield all the text that a caller gets."""

    @abstractmethod
    async def resume(self, approved: bool) -> str | None:
        """Answer the pause, and go on as `send` does."""

    @abstractmethod
    async def history(self) -> list[Message]:
        """The stored messages that the next turn would start from."""

    def copy(self) -> Conversation:
        """A second conversation on a copy of what is stored now, as another process would load."""
        raise SkipTest("the stored state cannot be copied")

    async def stored(self) -> str:
        """Everything that was stored, as text. Override it to add checkpoints, events or state."""
        return repr(await self.history())

    def send_sync(self, text: str) -> str | None:
        """`send` from sync code. Override it with the framework's sync API, if there is one."""
        return asyncio.run(self.send(text))


class Harness(ABC):
    @abstractmethod
    def connector(self, script: Script) -> Connector[Any]:
        """The connector, holding a fake model that plays `script`, streamed or not."""

    def connector_with_tools(
        self, script: Script, tools: Sequence[Callable[..., Any]]
    ) -> Connector[Any]:
        """The same, with plain functions as the framework's own tools, if it has such tools."""
        raise SkipTest("the framework has no tools of its own")

    @abstractmethod
    def converse(self, agent: Any) -> Conversation:
        """Start a conversation with what the connector built."""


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
        if own_tools:
            options["connector"] = harness.connector_with_tools(self.script, own_tools)
        else:
            options["connector"] = harness.connector(self.script)
        options["on_turn"] = self.reports.append
        self.agent = Atom(name="harbour", instructions=INSTRUCTIONS, **options).build()
        self.chat = harness.converse(self.agent)

    @property
    def actions(self) -> list[str]:
        return [report.final_action for report in self.reports]

    @property
    def drafts(self) -> list[tuple[str | None, str | None]]:
        """Those of the first report, each with its decision."""
        return [(one.nucleus_reply, one.decision) for one in self.reports[0].output]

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


def text_of(messages: Sequence[Message]) -> str:
    return "\n".join(message.content for message in messages)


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


def in_order(text: str, *parts: str) -> bool:
    positions = [text.find(part) for part in parts]
    return -1 not in positions and positions == sorted(positions)
