"""The framework's messages and tools in tercel's terms, and tercel's router as a chat client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar

import agent_framework as af
from agent_framework.observability import ChatTelemetryLayer

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, described, read_response_format, read_role
from tercel.connectors.maf._internals import schema_of
from tercel.messages import Message, Role, TextDelta, ToolCall, new_call_id
from tercel.routing import ChatRequest, Decision, achat, as_router, finish_reason, total_tokens
from tercel.tools import Tool, as_tool

# Where the guard leaves the function that carries out the call that it has checked.
PERFORM = "tercel_perform"
_MEDIA = ("data", "uri", "hosted_file", "hosted_vector_store")
Updates = AsyncGenerator[af.ChatResponseUpdate, None]
_Perform = Callable[[Mapping[str, Any]], Awaitable[str]]


def role_of(message: af.Message) -> Role:
    return "tool" if message.role == "tool" else read_role(message.role)


def text_of(contents: Iterable[af.Content], separator: str = "") -> str:
    return separator.join(one.text or "" for one in contents if one.type == "text")


def require_text(reader: refusals.Reader, contents: Iterable[af.Content]) -> None:
    if other := next((one.type for one in contents if one.type != "text"), None):
        raise refusals.unreadable(reader, other)


def contents_of(messages: Iterable[af.Message]) -> list[af.Content]:
    return [content for message in messages for content in message.contents]


def calls_in(contents: Iterable[af.Content]) -> list[af.Content]:
    return [content for content in contents if content.type == "function_call"]


def to_call(content: af.Content, call_id: str | None) -> ToolCall:
    arguments = dict(content.parse_arguments() or {})
    return ToolCall(content.name or "", arguments, call_id or new_call_id())


def read_messages(messages: Iterable[af.Message]) -> list[Message]:
    """The text, the calls and the results. Other parts are left out."""
    read: list[Message] = []
    for message in messages:
        role, contents = role_of(message), message.contents
        read += [
            Message("tool", str(one.result or ""), call_id=one.call_id)
            for one in contents
            if one.type == "function_result"
        ]
        text = text_of(contents, "\n")
        if calls := tuple(to_call(one, one.call_id) for one in calls_in(contents)):
            read.append(Message("assistant", text, calls=calls))
        elif text:
            read.append(Message(role, text))
    return read


class AtomTool(af.FunctionTool):
    """One of an atom's tools. It runs only behind that atom's guards."""

    def __init__(self, source: Tool) -> None:
        super().__init__(
            name=source.name,
            description=source.description,
            input_model=source.to_dict()["parameters"],
            func=_call,
        )
        self._source = source

    @property
    def source(self) -> Tool:
        return self._source


async def _call(_tercel_context: af.FunctionInvocationContext, **_: Any) -> str:
    """The context arrives by keyword, so its name must be no argument's."""
    perform: _Perform | None = _tercel_context.metadata.get(PERFORM)
    if perform is None:
        raise af.MiddlewareFailure(
            f'tool "{_tercel_context.function.name}" belongs to an atom, '
            "and runs only in the agent that the atom built."
        )
    return await perform(_tercel_context.kwargs)


def describe(tool: af.FunctionTool) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate."""
    if isinstance(tool, AtomTool):
        return tool.source
    return described(tool.name, tool.description, schema_of(tool))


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
        updates = af.ResponseStream(self._updates(messages, options), finalizer=collector(options))
        return updates if stream else updates.get_final_response()

    async def _updates(self, messages: Sequence[af.Message], options: Mapping[str, Any]) -> Updates:
        request = _request(_conversation(messages, options), options)
        # The framework's history takes a turn that equals the one before it for a replay.
        message_id = new_call_id()
        async with aclosing(achat(self.router, request)) as events:
            async for event in events:
                update = _update(event)
                update.message_id, update.model = message_id, self.model
                yield update


def collector(options: Mapping[str, Any]) -> Callable[..., af.ChatResponse]:
    return partial(af.ChatResponse.from_updates, output_format_type=options.get("response_format"))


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
