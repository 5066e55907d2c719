"""The framework's messages, tools and responses in tercel's terms, and the router as a client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial, reduce
from typing import Any, ClassVar

import agent_framework as af
from agent_framework.observability import ChatTelemetryLayer

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, described, read_response_format, read_role
from tercel.connectors._turn import Draft
from tercel.connectors.maf._internals import schema_of
from tercel.errors import CallError
from tercel.messages import Message, Role, TextDelta, ToolCall, new_call_id
from tercel.routing import ChatRequest, Decision, achat, as_router, finish_reason, total_tokens
from tercel.tools import Tool, as_tool

# Where the guard leaves the function that carries out the call that it has checked.
PERFORM = "tercel_perform"
_FILES = ("data", "uri", "hosted_file")
_MEDIA = (*_FILES, "hosted_vector_store")
_DRAFT_PARTS = ("text", "text_reasoning", "function_call", "usage", "error", *_FILES)
Updates = AsyncGenerator[af.ChatResponseUpdate, None]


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


async def _call(_tercel_context: af.FunctionInvocationContext, **_: Any) -> Any:
    """The context arrives by keyword, so its name must be no argument's."""
    if (perform := _tercel_context.metadata.get(PERFORM)) is None:
        raise af.MiddlewareFailure(
            f'tool "{_tercel_context.function.name}" belongs to an atom, '
            "and runs only in the agent that the atom built."
        )
    return await perform(_tercel_context.kwargs)


def describe(tool: af.FunctionTool) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate."""
    if isinstance(tool, AtomTool):
        return tool._source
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
        request = _request(messages, options)
        # The framework's history takes a turn that equals the one before it for a replay.
        message_id = new_call_id()
        async with aclosing(achat(self.router, request)) as events:
            async for event in events:
                update = _update(event)
                update.message_id, update.model = message_id, self.model
                yield update


def collector(options: Mapping[str, Any]) -> Callable[..., af.ChatResponse]:
    return partial(af.ChatResponse.from_updates, output_format_type=options.get("response_format"))


def _request(messages: Sequence[af.Message], options: Mapping[str, Any]) -> ChatRequest:
    for content in contents_of(messages):
        if media := [one.type for one in content.items or [content] if one.type in _MEDIA]:
            raise refusals.unreadable("TercelModel", media[0])
    if options.get("stop"):
        raise refusals.stop_sequences()
    mode = af.validate_tool_mode(options.get("tool_choice")) or {}
    whole = af.prepend_instructions_to_messages(list(messages), options.get("instructions"))
    return ChatRequest(
        read_messages(whole),
        [_tool(one) for one in af.normalize_tools(options.get("tools"))],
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


def read_draft(response: af.ChatResponse, options: Mapping[str, Any]) -> Draft[list[af.Content]]:
    """The response to a request with `options`. Each of its calls gets a new `id`."""
    for one in (contents := contents_of(response.messages)):
        # Some providers turn hosted tools on by options of their own, so only the reply tells.
        if one.type not in _DRAFT_PARTS or one.hosted or one.informational_only:
            raise refusals.hosted_tool(one.type)
    text, calls = text_of(contents), calls_in(contents)
    mode = (af.validate_tool_mode(options.get("tool_choice")) or {}).get("mode")
    if calls and (mode == "none" or not options.get("tools")):
        if text.strip():
            return Draft([one for one in contents if one.type != "function_call"], text)
        raise CallError(
            "E_LOOP",
            f'the model called "{calls[0].name}" when it had to answer.',
            hint="if the run needs more steps, raise the chat client's max_iterations.",
        )
    for call in calls:
        call.id = new_call_id()
        call.call_id = call.call_id or call.id
    return Draft(contents, text, has_calls=bool(calls))


def only_passed(draft: Draft[list[af.Content]]) -> list[af.Content]:
    """The text that the orbitals passed, the calls, and reasoning that nobody can read."""
    sealed = [one for one in draft.response if one.type == "text_reasoning" and not one.text]
    words = [af.Content.from_text(draft.text)] if draft.text else []
    return [*sealed, *words, *calls_in(draft.response)]


def closing_update(responses: Sequence[af.ChatResponse], is_checked: bool) -> af.ChatResponseUpdate:
    """What all attempts cost, and how the last one ended. Its raw form holds the draft."""
    spent, last = (response.usage_details for response in responses), responses[-1]
    usage = reduce(af.add_usage_details, spent, af.UsageDetails())
    return af.ChatResponseUpdate(
        contents=[af.Content.from_usage(usage)] if usage else [],
        response_id=last.response_id,
        model=last.model,
        created_at=last.created_at,
        finish_reason=last.finish_reason,
        additional_properties=None if is_checked else last.additional_properties,
    )
