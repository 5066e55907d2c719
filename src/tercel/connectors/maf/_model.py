"""tercel's router as a chat client, and any client's responses under the guards."""

from __future__ import annotations

import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar

import agent_framework as af
from agent_framework.observability import ChatTelemetryLayer

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, read_response_format
from tercel.connectors._turn import Draft
from tercel.connectors.maf._approval import Paused, Turn
from tercel.connectors.maf._internals import Next, call_inside, is_agent
from tercel.connectors.maf._messages import calls_in, contents_of, describe, read_messages, text_of
from tercel.errors import CallError, TercelConfigError
from tercel.messages import Message, TextDelta, new_call_id
from tercel.routing import ChatRequest, Decision, achat, as_router, finish_reason, total_tokens
from tercel.tools import Tool, as_tool

_MEDIA = ("data", "uri", "hosted_file", "hosted_vector_store")
_SERVICE_OPTIONS = ("store", "conversation_id", "continuation_token", "background")
_DRAFT_PARTS = (
    "text",
    "text_reasoning",
    "function_call",
    "usage",
    "data",
    "uri",
    "error",
    "hosted_file",
)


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
        updates = af.ResponseStream(self._updates(messages, options), finalizer=_collector(options))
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


def _collector(options: Mapping[str, Any]) -> Callable[..., af.ChatResponse]:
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


class StepGuard(af.ChatMiddleware):
    """The outermost chat middleware of one run.

    The framework's loop gets one message a step, made here from what the guards passed. A step that
    pauses gives it no calls, so none runs and none is stored. On resumption the saved step stands
    in for the model, and the loop goes on as if the calls had just been made.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def process(self, context: af.ChatContext, call_next: Next) -> None:
        check_options(context.client, {**context.kwargs, **(context.options or {})})
        collect = _collector(context.options or {})
        updates = self._updates(context, call_next)
        if not context.stream:
            context.result = collect([update async for update in updates])
            return
        # The framework takes up what compaction did to the messages as soon as this returns.
        first = await anext(updates)
        context.result = af.ResponseStream(_after(first, updates), finalizer=collect)

    async def _updates(
        self, context: af.ChatContext, call_next: Next
    ) -> AsyncGenerator[af.ChatResponseUpdate, None]:
        turn, message_id = self._turn, uuid.uuid4().hex
        turn.message_ids.add(message_id)
        update = partial(af.ChatResponseUpdate, role="assistant", message_id=message_id)
        history, tools = read_messages(context.messages), (context.options or {}).get("tools") or []
        if turn.paused:  # Agent middleware has called again.
            yield update()
        elif turn.reply is not None:
            turn.released.append(turn.reply)
            yield update(contents=[af.Content.from_text(turn.reply)], finish_reason="stop")
        elif pause := turn.resumed:
            _require_offered(pause, context)
            contents = await turn.clear(pause.step, tools, history, pause.answers)
            turn.resumed = None
            turn.remember()
            yield update(contents=contents, finish_reason="tool_calls")
        else:
            responses: list[af.ChatResponse] = []
            attempt = partial(self._attempt, context, call_next, responses)
            async with aclosing(turn.respond(history, attempt)) as items:
                async for item in items:
                    text = item if isinstance(item, str) else item.text
                    turn.released.append(text)
                    if isinstance(item, str):
                        yield update(contents=[af.Content.from_text(text)])
                        continue
                    contents = await turn.clear(self._passed(item), tools, history, {})
                    # What was streamed may begin with a draft that was then rejected.
                    yield update(contents=contents, merge_mode="replace")
            yield self._closing(responses)

    async def _attempt(
        self,
        context: af.ChatContext,
        call_next: Next,
        responses: list[af.ChatResponse],
        guidance: str,
    ) -> AsyncGenerator[str | Draft[list[af.Content]], None]:
        given = context.options
        context.options = options = self._options(given or {}, guidance)
        may_call = bool(options.get("tools")) and not _forbids_calls(options.get("tool_choice"))
        try:
            response = await call_inside(context, call_next) or af.ChatResponse()
        finally:
            context.options = given
        if isinstance(response, af.ResponseStream):
            async with response as stream:
                async for update in stream:
                    if update.merge_mode != "replace" and (text := text_of(update.contents)):
                        yield text
                response = await stream.get_final_response()
        responses.append(response)
        check_draft(contents := contents_of(response.messages))
        text, calls = text_of(contents), calls_in(contents)
        if calls and not may_call:
            if not text.strip():
                raise CallError(
                    "E_LOOP",
                    f'the model called "{calls[0].name}" when it had to answer.',
                    hint="if the run needs more steps, raise the chat client's max_iterations.",
                )
            contents, calls = [one for one in contents if one.type != "function_call"], []
        for call in calls:
            call.id = new_call_id()
            call.call_id = call.call_id or call.id
        yield Draft(contents, text, has_calls=bool(calls))

    def _options(self, given: Mapping[str, Any], guidance: str) -> dict[str, Any]:
        options = dict(given)
        if guidance:
            options |= af.merge_chat_options(
                {"instructions": options.get("instructions")}, {"instructions": guidance}
            )
        if self._turn.state.is_refusing:
            options["tool_choice"] = "none"
        return options

    def _passed(self, draft: Draft[list[af.Content]]) -> list[af.Content]:
        """Under output orbitals: their text, the calls, and reasoning that nobody can read."""
        if not self._turn.engine.enforces("output"):
            return draft.response
        sealed = [one for one in draft.response if one.type == "text_reasoning" and not one.text]
        words = [af.Content.from_text(draft.text)] if draft.text else []
        return [*sealed, *words, *calls_in(draft.response)]

    def _closing(self, responses: Sequence[af.ChatResponse]) -> af.ChatResponseUpdate:
        """What all attempts cost, and how the last one ended. Its raw form holds the draft."""
        usage, last = af.UsageDetails(), responses[-1]
        for response in responses:
            usage = af.add_usage_details(usage, response.usage_details)
        return af.ChatResponseUpdate(
            contents=[af.Content.from_usage(usage)] if usage else [],
            response_id=last.response_id,
            model=last.model,
            created_at=last.created_at,
            finish_reason=last.finish_reason,
            additional_properties=None
            if self._turn.engine.enforces("output")
            else last.additional_properties,
        )


def _require_offered(pause: Paused, context: af.ChatContext) -> None:
    offered = {tool.name for tool in (context.options or {}).get("tools") or ()}
    for call in (request.function_call for request in pause.requests):
        if call and call.name not in offered:
            raise TercelConfigError(
                f'the paused call is of "{call.name}", which this run does not have.',
                hint="resume with the tools of the run that paused.",
            )


def _forbids_calls(tool_choice: Any) -> bool:
    return (af.validate_tool_mode(tool_choice) or {}).get("mode") == "none"


async def _after(
    first: af.ChatResponseUpdate, rest: AsyncGenerator[af.ChatResponseUpdate, None]
) -> AsyncGenerator[af.ChatResponseUpdate, None]:
    async with aclosing(rest):
        yield first
        async for update in rest:
            yield update


def check_options(client: Any, options: Mapping[str, Any]) -> None:
    for name in (*_SERVICE_OPTIONS, *getattr(client, "SERVICE_CONTINUATION_OPTION_NAMES", ())):
        if options.get(name):
            raise refusals.server_history(name)
    for tool in af.normalize_tools(options.get("tools")):
        _check_tool(tool)


def _check_tool(tool: object) -> None:
    if not isinstance(tool, af.FunctionTool):
        kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
        raise refusals.hosted_tool(kind)
    if tool.declaration_only:
        why = "it is only declared, so no orbital would see its result"
        raise refusals.unguardable(f'tool "{tool.name}"', why, "give it a function.")
    if is_agent(tool):
        raise refusals.other_agent(f'tool "{tool.name}"')


def check_draft(contents: Iterable[af.Content]) -> None:
    """Some providers turn hosted tools on by options of their own, so only the reply tells."""
    for content in contents:
        if content.type not in _DRAFT_PARTS or content.hosted or content.informational_only:
            raise refusals.hosted_tool(content.type)
