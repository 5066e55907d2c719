"""The capability that ties one turn to the hooks of one run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import (
    CallToolsNode,
    DeferredToolRequests,
    FunctionToolset,
    ModelRequestNode,
    RunContext,
    ToolDefinition,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CapabilityOrdering,
    Instrumentation,
    NodeResult,
    WrapModelRequestHandler,
)
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from tercel.connectors._shared import refusals
from tercel.connectors.pydantic_ai._calls import Calls, Handler
from tercel.connectors.pydantic_ai._messages import user_prompts
from tercel.connectors.pydantic_ai._paused import with_taint, write_paused
from tercel.connectors.pydantic_ai._refusals import check_native_tools, external_call
from tercel.connectors.pydantic_ai._replies import GuardedModel, Replies
from tercel.guards import InputDecision


@dataclass
class Guard(AbstractCapability[Any]):
    """`opening` is what the input orbitals decided; a resumed turn has none."""

    calls: Calls
    replies: Replies
    opening: InputDecision | None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        # Spans are stored too, so they must see only what has been checked.
        return CapabilityOrdering(position="outermost", wrapped_by=[Instrumentation])

    def get_toolset(self) -> FunctionToolset[Any]:
        return self.calls.toolset()

    def get_wrapper_model(self, model: Model) -> Model:
        return GuardedModel(model, self.replies)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self.calls.injected(ctx)

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        self._check_queue(ctx)
        if self.opening and self.opening.reply is not None:
            response = ModelResponse([TextPart(self.opening.reply)], finish_reason="stop")
        else:
            self.calls.new_step(request_context.model_request_parameters.function_tools)
            self.replies.history = ctx.messages
            response = await self.replies.ensure_checked(await handler(request_context))
        return with_taint(response) if self.calls.turn.is_tainted else response

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parameters = request_context.model_request_parameters
        check_native_tools(parameters.native_tools)
        if external := [tool for tool in parameters.function_tools if tool.kind == "external"]:
            raise external_call(external[0].name)
        if self.calls.turn.is_refusing and parameters.function_tools:
            settings = request_context.model_settings or {}
            return replace(request_context, model_settings={**settings, "tool_choice": "none"})
        return request_context

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], result: NodeResult[Any]
    ) -> NodeResult[Any]:
        # Not `before_node_run`: a caller who streams a node runs its tools ahead of that hook.
        self._check_queue(ctx)
        if isinstance(result, CallToolsNode) and result.model_response.tool_calls:
            if isinstance(node, ModelRequestNode):  # Otherwise they come from the pause.
                self.calls.propose(result.model_response.tool_calls)
            if asked := await self._check_step(ctx, result):
                write_paused(result.model_response, ctx.messages, self.calls.save())
                return End(FinalResult(asked))
        elif isinstance(result, End) and isinstance(result.data.output, DeferredToolRequests):
            responses = [one for one in ctx.messages if isinstance(one, ModelResponse)]
            write_paused(responses[-1], ctx.messages, self.calls.save())
        elif isinstance(result, End) and isinstance(node, ModelRequestNode | CallToolsNode):
            self.replies.require_verdict()
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> None:
        """Having this hook also keeps `run_stream` from ending on a call before it is checked."""
        if requests.calls:
            raise external_call(requests.calls[0].tool_name)

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Handler,
    ) -> Any:
        return await self.calls.validate(ctx, call, tool_def, handler)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Handler,
    ) -> Any:
        return await self.calls.execute(ctx, call, args, handler)

    async def _check_step(
        self, ctx: RunContext[Any], node: CallToolsNode[Any, Any]
    ) -> DeferredToolRequests | None:
        """Decide the step's calls, and return those that still wait for a person."""
        assert ctx.root_capability is not None
        if (asked := await self.calls.check(ctx)) and (
            results := await ctx.root_capability.handle_deferred_tool_calls(ctx, requests=asked)
        ):
            self.calls.answer(results)
            asked = await self.calls.check(ctx)
        if not asked:
            self.calls.record_rewrites(node.model_response)
            node.tool_call_answered_by = self.calls.answered_by | (node.tool_call_answered_by or {})
        return asked

    def _check_queue(self, ctx: RunContext[Any]) -> None:
        queued = [message for one in ctx.pending_messages or () for message in one.messages]
        if user_prompts(queued) and self.calls.engine.enforces("input"):
            raise refusals.unguardable(
                "a user's message that is enqueued during a run",
                "it would skip the input orbitals",
                "send it as the next run's prompt.",
            )
