"""tercel's router as a chat client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

import agent_framework as af
from agent_framework.observability import ChatTelemetryLayer

from tercel.connectors._shared import AnyModel, read_response_format, refusals
from tercel.connectors.maf._messages import contents_of, read_messages
from tercel.connectors.maf._tools import describe
from tercel.messages import Message, TextDelta, new_call_id
from tercel.routing import Decision
from tercel.routing._chat import ChatRequest, achat, as_router, finish_reason, total_tokens
from tercel.tools import Tool, as_tool

_MEDIA = ("data", "uri", "hosted_file", "hosted_vector_store")


class TercelModel(
    af.FunctionInvocationLayer[Any],
    af.ChatMiddlewareLayer[Any],
    ChatTelemetryLayer[Any],
    af.BaseChatClient[Any],
):
    """A chat client whose calls are decided by tercel's router. It adds no guards.

    Decoding is greedy, so the options for sampling have no effect.

    Args:
        model: a backend, a spec, a `Router`, or `None` for the default model.
        middleware: as for any chat client.
        function_invocation_configuration: as for any chat client.
        settings: any other keywords of `Router`.
    """

    OTEL_PROVIDER_NAME: ClassVar[str] = "tercel"

    def __init__(
        self,
        model: AnyModel = None,
        *,
        middleware: Sequence[af.ChatAndFunctionMiddlewareTypes] | None = None,
        function_invocation_configuration: af.FunctionInvocationConfiguration | None = None,
        **settings: Any,
    ) -> None:
        self.router = as_router(model, settings)
        self.model = self.router.backend.name
        super().__init__(
            middleware=middleware,
            function_invocation_configuration=function_invocation_configuration,
        )

    def _inner_get_response(
        self,
        *,
        messages: Sequence[af.Message],
        stream: bool,
        options: Mapping[str, Any],
        **kwargs: Any,
    ) -> Awaitable[af.ChatResponse] | af.ResponseStream[af.ChatResponseUpdate, af.ChatResponse]:
        updates = self._build_response_stream(
            self._updates(messages, options), response_format=options.get("response_format")
        )
        return updates if stream else updates.get_final_response()

    async def _updates(
        self, messages: Sequence[af.Message], options: Mapping[str, Any]
    ) -> AsyncGenerator[af.ChatResponseUpdate, None]:
        request = _request(_conversation(messages, options), options)
        # The framework's history takes a turn that equals the one before it for a replay.
        message_id = new_call_id()
        async with aclosing(achat(self.router, request)) as events:
            async for event in events:
                update = _update(event)
                update.message_id, update.model = message_id, self.model
                yield update


def _conversation(messages: Sequence[af.Message], options: Mapping[str, Any]) -> list[Message]:
    for content in contents_of(messages):
        if media := [one.type for one in content.items or [content] if one.type in _MEDIA]:
            raise refusals.unreadable("TercelModel", media[0])
    instructions = options.get("instructions")
    return read_messages(af.prepend_instructions_to_messages(list(messages), instructions))


def _request(messages: Sequence[Message], options: Mapping[str, Any]) -> ChatRequest:
    if options.get("stop"):
        raise refusals.stop_sequences()
    mode = af.validate_tool_mode(options.get("tool_choice")) or {}
    tools = [_tool(one) for one in af.normalize_tools(options.get("tools"))]
    return ChatRequest(
        messages,
        tools,
        choice=mode.get("mode", "auto"),
        only=mode.get("required_function_name"),
        schema=read_response_format(options.get("response_format")),
        max_tokens=options.get("max_tokens"),
        parallel=options.get("allow_multiple_tool_calls") is not False,
        allowed=mode.get("allowed_tools"),
    )


def _tool(tool: object) -> Tool:
    if isinstance(tool, af.FunctionTool):
        return describe(tool)
    if isinstance(tool, Mapping) and tool.get("type", "function") == "function":
        return as_tool(tool)
    kind = tool["type"] if isinstance(tool, Mapping) else type(tool).__name__
    raise refusals.uncallable_tool(kind)


def _update(event: TextDelta | Decision) -> af.ChatResponseUpdate:
    if isinstance(event, TextDelta):
        return af.ChatResponseUpdate(role="assistant", contents=[af.Content.from_text(event.text)])
    usage = af.UsageDetails(
        input_token_count=event.usage.prompt_tokens,
        output_token_count=event.usage.completion_tokens,
        total_token_count=total_tokens(event.usage),
        cache_read_input_token_count=event.usage.cached_tokens,
    )
    calls = [
        af.Content.from_function_call(call.id, call.name, arguments=call.arguments)
        for call in event.calls
    ]
    return af.ChatResponseUpdate(
        role="assistant",
        contents=[*calls, af.Content.from_usage(usage)],
        finish_reason=finish_reason(event),
    )
