"""A turn whose tools run in this process: the daemon chooses calls, and gets their results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tercel import messages
from tercel._effects import effects_of
from tercel._runtime import acall
from tercel._settings import DEFAULT_LIMITS, require_count, require_type
from tercel.client._connection import Connection
from tercel.client._errors import HawkAPIError, ToolLoopError
from tercel.client._flow import Flow, either
from tercel.client._replies import Reply
from tercel.client._requests import chat_call, chat_request
from tercel.errors import CallError
from tercel.tools import Registry, ToolLike, execute, injected_values, no_function, render_result
from tercel.wire.hawk import ChatRequest, ChatResponse, Message, ToolCall, ToolResult

DEFAULT_MAX_ROUNDS = 10
DEFAULT_MAX_RESULT_CHARS = DEFAULT_LIMITS.max_result_chars


class ToolLoop:
    """The rounds of one turn. A round is one reply of the daemon, and the calls in it."""

    def __init__(
        self,
        connection: Connection,
        request: ChatRequest,
        tools: Iterable[ToolLike],
        *,
        max_rounds: int,
        context: Mapping[str, Any] | None,
        max_result_chars: int = DEFAULT_MAX_RESULT_CHARS,
    ) -> None:
        self._connection = connection
        self._tools = runnable(tools, context)
        self._context = context
        self._max_rounds = require_count("max_rounds", max_rounds)
        self._max_result_chars = require_count("max_result_chars", max_result_chars)
        self._rounds = 0
        self.request = chat_request(request, {"tools": self._tools})

    def finish(self, reply: ChatResponse) -> Flow[ChatResponse]:
        """Go on from `reply` to the one that asks for nothing more."""
        while answer := (yield from self.answer(reply)):
            reply = answer.chat()
        return reply

    def answer(self, reply: ChatResponse, *, stream: bool = False) -> Flow[Reply | None]:
        """Run the calls of `reply` and send their results; `None` if it ends the turn."""
        if not reply.tool_calls or reply.finish_reason == "stop" or self.request.dry_run:
            return None
        self._rounds += 1
        if self._rounds >= self._max_rounds:  # Nobody would hear of these calls' effects.
            error = ToolLoopError(
                f"the model still wants tools after {self._rounds} rounds.",
                hint="raise max_rounds, or pass this error's response to chat_with_tools.",
            )
            error.response = reply
            raise error
        made: list[messages.CallResult] = []
        for call in reply.tool_calls:
            made.append((yield from self._run(call, reply.session_id, made)))
        results = [
            ToolResult(
                tool_use_id=one.id,
                content=render_result(one, self._max_result_chars),
                is_error=one.error is not None,
            )
            for one in made
        ]
        history = [
            *(self.request.messages or ()),
            Message(role="assistant", content=reply.response, tool_use=reply.tool_calls),
            Message(role="tool", tool_results=results),
        ]
        self.request = self.request.model_copy(
            update={"prompt": "", "tool_results": results, "messages": history}
        )
        with _after_effects():
            return (yield from self._connection.send(chat_call(self.request, stream=stream)))

    def _run(
        self, wanted: ToolCall, session_id: str, earlier: list[messages.CallResult]
    ) -> Flow[messages.CallResult]:
        call = messages.ToolCall(wanted.name, wanted.arguments, wanted.id)

        def run() -> messages.CallResult:
            try:
                tool = self._tools.get(call.name)
            except CallError as unknown:
                return messages.CallResult(call.name, call.arguments, call.id, error=unknown.info)
            with effects_of((self._connection, session_id)):
                return execute(tool, call, context=self._context, after=earlier)

        return either(run, lambda: acall(run))


def runnable(tools: Iterable[ToolLike], context: Mapping[str, Any] | None) -> Registry:
    """The tools, if each has a function and finds its `Injected` parameters in `context`."""
    require_type("context", context, Mapping | None, "a dict")
    registry = Registry(tools)
    for tool in registry:
        if tool.function is None:
            raise no_function(tool)
    injected_values(registry, context or {}, how='context={"NAME": ...}')
    return registry


@contextmanager
def _after_effects() -> Iterator[None]:
    """Once a tool has run, starting the turn again would run it again."""
    try:
        yield
    except HawkAPIError as error:
        error.safe_to_repeat = False
        raise
