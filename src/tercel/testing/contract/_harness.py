"""What a connector's author supplies, so that the rules can drive their framework."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any
from unittest import SkipTest

from tercel.guards import Connector
from tercel.messages import Message, ToolCall

Reply = str | Sequence[ToolCall]
Step = Reply | Exception | Callable[[Sequence[Message]], Reply]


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
