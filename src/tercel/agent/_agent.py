"""The agent: four thin ways into one loop."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from functools import partial
from typing import Any

from tercel._runtime import acall, aiterate, drain
from tercel._settings import DEFAULT_LIMITS, Limits, require_count, require_type
from tercel.agent._loop import Run
from tercel.agent._results import AgentEvent, AgentResult
from tercel.backends import ModelLike
from tercel.errors import TercelConfigError, ToolDefinitionError
from tercel.messages import Message, MessageLike, as_messages
from tercel.models import Encoder
from tercel.routing import Router
from tercel.tools import Registry, ToolLike

History = Iterable[MessageLike] | None
Context = Mapping[str, Any] | None


class Agent:
    """Turns requests into calls of `tools`, and runs them.

    An agent keeps no conversation, and may be shared between threads and tasks. A mistake in the
    caller's code raises at once. What a model, a server or a tool does never raises: it gives a
    result with `status="error"`.

    Args:
        max_steps: with 1, the chosen calls are run and their results returned. With more, results
            go back to the model until it answers, or has made calls in that many steps.

    The other arguments are those of `Router`.
    """

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        model: ModelLike = None,
        instructions: str | None = None,
        max_steps: int = 1,
        max_repairs: int = 1,
        min_confidence: float | None = None,
        fallback: ModelLike = None,
        grounding: bool = True,
        encoder: Encoder | None = None,
        limits: Limits = DEFAULT_LIMITS,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        self.router = Router(
            model,
            instructions=instructions,
            max_repairs=max_repairs,
            min_confidence=min_confidence,
            fallback=fallback,
            grounding=grounding,
            encoder=encoder,
            limits=limits,
            record=record,
        )
        self.tools = Registry(tools, limits=limits)
        for tool in self.tools:
            if tool.function is None:
                raise ToolDefinitionError(
                    f'tool "{tool.name}" is only a schema, so an agent cannot run it.',
                    hint="use Tool.from_schema(schema, function), or Router to decide only.",
                )
        self.max_steps = require_count("max_steps", max_steps)

    def run(self, request: str, *, history: History = None, context: Context = None) -> AgentResult:
        """Handle one request.

        Args:
            history: the conversation so far, such as an earlier result's `messages`.
            context: the values of the tools' `Injected` parameters, by name.
        """
        return drain(self._start(request, history, context))

    async def arun(
        self, request: str, *, history: History = None, context: Context = None
    ) -> AgentResult:
        return await acall(partial(drain, self._start(request, history, context)))

    def stream(
        self, request: str, *, history: History = None, context: Context = None
    ) -> Generator[AgentEvent, None, object]:
        """`run`, as events; the last is `RunFinished`. Closing the stream ends the run."""
        return self._start(request, history, context)

    def astream(
        self, request: str, *, history: History = None, context: Context = None
    ) -> AsyncGenerator[AgentEvent, None]:
        return aiterate(self._start(request, history, context))

    def _start(
        self, request: str, history: History, context: Context
    ) -> Generator[AgentEvent, None, AgentResult]:
        if not isinstance(request, str):
            raise TercelConfigError(
                f"the request must be text, not {type(request).__name__}.",
                hint="pass earlier messages as history=.",
            )
        if not request.strip():
            raise TercelConfigError("the request is empty.")
        require_type("context", context, Mapping | None, "a dict")
        context = dict(context or {})
        for tool in self.tools:
            for name in tool.injected:
                if name not in context:
                    raise TercelConfigError(
                        f'tool "{tool.name}" needs the injected value "{name}".',
                        hint=f'pass context={{"{name}": ...}}.',
                    )
        messages = [*as_messages(history or ()), Message("user", request)]
        return Run(self.router, self.tools, self.max_steps, messages, context).events()
