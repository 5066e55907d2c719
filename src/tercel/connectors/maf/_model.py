"""tercel's router as a chat client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar, cast

import agent_framework as af
from agent_framework.observability import ChatTelemetryLayer

from tercel._runtime import aiterate
from tercel.backends import ModelLike
from tercel.connectors.maf._messages import contents_of, read_messages
from tercel.connectors.maf._tools import AtomTool, describe
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta, new_call_id
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, as_router, chat
from tercel.routing._shapes import model_shape
from tercel.tools import Tool, as_tool
from tercel.tools._render import cut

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
        router_settings: any other keywords of `Router`.
    """

    OTEL_PROVIDER_NAME: ClassVar[str] = "tercel"

    def __init__(
        self,
        model: Router | ModelLike = None,
        *,
        middleware: Sequence[af.ChatAndFunctionMiddlewareTypes] | None = None,
        function_invocation_configuration: af.FunctionInvocationConfiguration | None = None,
        **router_settings: Any,
    ) -> None:
        self._router = as_router(model, router_settings)
        self.model = self._router.backend.name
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
        request = _request(self._conversation(messages, options), options)
        # The framework's history takes a turn that equals the one before it for a replay.
        message_id = new_call_id()
        async with aclosing(aiterate(chat(self._router, request))) as events:
            async for event in events:
                update = _update(event)
                update.message_id, update.model = message_id, self.model
                yield update

    def _conversation(
        self, messages: Sequence[af.Message], options: Mapping[str, Any]
    ) -> list[Message]:
        for content in contents_of(messages):
            if media := [one.type for one in content.items or [content] if one.type in _MEDIA]:
                raise TercelConfigError(
                    f'a message has a part of type "{media[0]}"; TercelModel reads only text.'
                )
        opening = af.prepend_instructions_to_messages(list(messages), options.get("instructions"))
        limit = self._router.limits.max_result_chars
        return [
            replace(one, content=cut(one.content, limit)) if one.role == "tool" else one
            for one in read_messages(opening)
        ]


def _request(messages: Sequence[Message], options: Mapping[str, Any]) -> ChatRequest:
    if options.get("stop"):
        raise TercelConfigError(
            "TercelModel has no stop sequences.", hint="bound the reply with max_tokens."
        )
    mode = af.validate_tool_mode(options.get("tool_choice")) or {}
    tools = [_tool(one) for one in af.normalize_tools(options.get("tools"))]
    if "allowed_tools" in mode:
        tools = [tool for tool in tools if tool.name in mode["allowed_tools"]]
    return ChatRequest(
        messages,
        tools,
        choice=mode.get("mode", "auto"),
        only=mode.get("required_function_name"),
        schema=_schema(options.get("response_format")),
        max_tokens=options.get("max_tokens"),
        parallel=options.get("allow_multiple_tool_calls") is not False,
    )


def _tool(tool: object) -> Tool:
    if isinstance(tool, AtomTool):
        return tool.source
    if isinstance(tool, af.FunctionTool):
        return describe(tool)
    if isinstance(tool, Mapping) and tool.get("type", "function") == "function":
        return as_tool(tool)
    kind = tool["type"] if isinstance(tool, Mapping) else type(tool).__name__
    raise TercelConfigError(f'TercelModel calls only functions, not a tool of type "{kind}".')


def _schema(response_format: Any) -> Mapping[str, Any] | None:
    """A Pydantic model, a JSON Schema, or one of OpenAI's three formats."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object", "additionalProperties": True}
        case {"json_schema": {"schema": {**schema}}} | {"schema": {**schema}} | {**schema}:
            return cast("Mapping[str, Any]", schema)
    return model_shape(response_format).schema


def _update(event: TextDelta | Decision) -> af.ChatResponseUpdate:
    if isinstance(event, TextDelta):
        return af.ChatResponseUpdate(role="assistant", contents=[af.Content.from_text(event.text)])
    usage = af.UsageDetails(
        input_token_count=event.usage.prompt_tokens,
        output_token_count=event.usage.completion_tokens,
        total_token_count=event.usage.prompt_tokens + event.usage.completion_tokens,
        cache_read_input_token_count=event.usage.cached_tokens,
    )
    calls = [
        af.Content.from_function_call(call.id, call.name, arguments=call.arguments)
        for call in event.calls
    ]
    return af.ChatResponseUpdate(
        role="assistant",
        contents=[*calls, af.Content.from_usage(usage)],
        finish_reason="tool_calls" if calls else "length" if event.truncated else "stop",
    )
