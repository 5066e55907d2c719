"""The guards as middleware. Each hook is written once, and its twin only drives it.

LangChain nests the `wrap` hooks in the order of the list, and runs the `after` hooks in reverse. So
the agent's middleware is `Approval`, `Guard`, the developer's own, and last `Core`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import ExtendedModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, SystemMessage
from langgraph.runtime import Runtime
from langgraph.types import Command

from tercel._runtime import acall, wait
from tercel.connectors._shared import with_guidance
from tercel.connectors.langchain import _calls as calls
from tercel.connectors.langchain._approval import answer_step, check_step
from tercel.connectors.langchain._calls import Outcome
from tercel.connectors.langchain._messages import last_step
from tercel.connectors.langchain._refusals import require_guardable
from tercel.connectors.langchain._replies import Handler, ModelCall
from tercel.connectors.langchain._run import (
    SAVED_KEY,
    UNTRUSTED_KEY,
    GuardedState,
    cannot_go_on,
    current_run,
)
from tercel.guards import Engine
from tercel.tools import Registry

Update = dict[str, Any] | None
SyncHandler = Callable[[ModelRequest[Any]], ModelResponse[Any]]
AsyncToolHandler = Callable[[ToolCallRequest], Awaitable[Outcome]]


class _Layer(AgentMiddleware[GuardedState, Any, Any]):
    """`natives` has the schemas of the agent's LangChain tools."""

    state_schema = GuardedState

    def __init__(self, engine: Engine, natives: Registry) -> None:
        self._engine = engine
        self._natives = natives

    @property
    def name(self) -> str:
        return f"Tercel{type(self).__name__}"


class Approval(_Layer):
    def after_model(self, state: GuardedState, runtime: object) -> Update:
        return answer_step(current_run(self._engine), state, self._natives)

    async def aafter_model(self, state: GuardedState, runtime: object) -> Update:
        return await acall(partial(self.after_model, state, runtime))


class Guard(_Layer):
    """`streams` is false where other middleware may change or repeat the model's response."""

    def __init__(self, engine: Engine, natives: Registry, *, streams: bool) -> None:
        super().__init__(engine, natives)
        self._streams = streams

    @hook_config(can_jump_to=["end"])
    def before_agent(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        run = current_run(self._engine)
        if run.is_resumed:  # The stored turn is an older one, and this message's verdict is lost.
            raise cannot_go_on()
        run.injected(runtime.context)
        update = run.save() | ({UNTRUSTED_KEY: True} if run.turn.state.is_tainted else {})
        if run.reply is None:
            return update
        stale = {"structured_response": None} if state.get("structured_response") else {}
        return {**update, **stale, "messages": [AIMessage(run.reply)], "jump_to": "end"}

    async def abefore_agent(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        return self.before_agent(state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: SyncHandler
    ) -> ExtendedModelResponse[Any]:
        return wait(self.awrap_model_call(request, lambda inner: acall(partial(handler, inner))))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Handler
    ) -> ExtendedModelResponse[Any]:
        run = current_run(self._engine)
        response = await ModelCall(run, request, handler, self._streams).respond()
        goes_on = response.structured_response is None and last_step(response.result)[0].tool_calls
        update = run.save() if goes_on else {SAVED_KEY: None}
        return ExtendedModelResponse(response, Command(update=update))

    def after_model(self, state: GuardedState, runtime: object) -> Update:
        return check_step(current_run(self._engine), state, self._natives)

    async def aafter_model(self, state: GuardedState, runtime: object) -> Update:
        return await acall(partial(self.after_model, state, runtime))

    def wrap_tool_call(self, request: ToolCallRequest, handler: calls.Handler) -> Outcome:
        run = current_run(self._engine)
        if not calls.is_hidden(run, request):
            return calls.carry_out(run, request, handler, self._natives)
        work = partial(calls.carry_out_hidden, run, request, handler, self._natives)
        tool = calls.stand_in(request, function=lambda **_: work())
        outcome: Outcome = tool.invoke(request.tool_call, request.runtime.config)
        return outcome

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Outcome:
        def blocking(inner: ToolCallRequest) -> Outcome:
            return wait(handler(inner))

        run = current_run(self._engine)
        if not calls.is_hidden(run, request):
            return await acall(partial(calls.carry_out, run, request, blocking, self._natives))
        work = partial(calls.carry_out_hidden, run, request, blocking, self._natives)
        tool = calls.stand_in(request, coroutine=lambda **_: acall(work))
        outcome: Outcome = await tool.ainvoke(request.tool_call, request.runtime.config)
        return outcome

    def after_agent(self, state: GuardedState, runtime: object) -> None:
        current_run(self._engine).has_ended = True

    async def aafter_agent(self, state: GuardedState, runtime: object) -> None:
        self.after_agent(state, runtime)


class Core(_Layer):
    """Sees what really reaches the model and the tools, after all other middleware."""

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: SyncHandler
    ) -> ModelResponse[Any]:
        return handler(self._guided(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Handler
    ) -> ModelResponse[Any]:
        return await handler(self._guided(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: calls.Handler) -> Outcome:
        calls.require_cleared(run := current_run(self._engine), request)
        if self._engine.tools.find(request.tool_call["name"]):
            return calls.perform(run, request)
        return handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Outcome:
        calls.require_cleared(run := current_run(self._engine), request)
        if self._engine.tools.find(request.tool_call["name"]):
            return await acall(partial(calls.perform, run, request))
        return await handler(request)

    def _guided(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        run = current_run(self._engine)
        require_guardable(self._engine, request.tools, request.response_format)
        if run.turn.state.is_refusing:
            request = request.override(tools=[], tool_choice=None, response_format=None)
        if not run.guidance:
            return request
        system = request.system_message or SystemMessage("")
        content: str | list[Any]
        if isinstance(system.content, str):
            content = with_guidance(system.content, run.guidance)
        else:
            content = [*system.content, {"type": "text", "text": run.guidance}]
        return request.override(system_message=system.model_copy(update={"content": content}))
