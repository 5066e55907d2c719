"""Pydantic AI's messages and tools in tercel's terms, and two models: the router, and a guard."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import pydantic_ai as pai
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, described
from tercel.connectors._turn import Draft, GuardedTurn, converted, last_of
from tercel.connectors.pydantic_ai._internals import QuietModel, Writing, instructions_of, stream
from tercel.errors import BackendError, CallError
from tercel.guards import render_guidance
from tercel.messages import Message, TextDelta, ToolCall
from tercel.routing import ChatRequest, Choice, Decision, achat, as_router, finish_reason
from tercel.tools import Tool

Prompt = str | Sequence[pai.UserContent]

_KEY = "tercel"
# Structure is decoded under its grammar: as a call, grounding would refuse the values it infers.
_PROFILE = pai.ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    default_structured_output_mode="native",
)
# The model's own words in forms that an orbital is not shown.
_UNREAD = (pai.ThinkingPart, pai.FilePart, pai.SpeechPart)


def read_messages(history: Sequence[pai.ModelMessage]) -> list[Message]:
    """The text and the calls of a conversation. Files and reasoning are left out."""
    read: list[Message] = []
    for one in history:
        if isinstance(one, pai.ModelResponse) and (one.text or one.tool_calls):
            calls = tuple(map(to_call, one.tool_calls))
            read.append(Message("assistant", one.text or "", calls=calls))
        for part in one.parts:
            if isinstance(part, pai.SystemPromptPart):
                read.append(Message("system", part.content))
            elif isinstance(part, pai.UserPromptPart):
                read.append(Message("user", text_of(part.content)))
            elif isinstance(part, pai.ToolReturnPart):
                text = part.model_response_str(wrap_if_error=False)
                text = text if part.outcome == "success" else f"error: {text}"
                read.append(Message("tool", text, call_id=part.tool_call_id))
    return read


def to_call(part: pai.ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_name, part.args_as_dict(), part.tool_call_id)


def text_of(prompt: Prompt) -> str:
    items = [item.content if isinstance(item, pai.TextContent) else item for item in _items(prompt)]
    return "\n".join(item for item in items if isinstance(item, str))


def require_text(reader: refusals.Reader, prompts: Iterable[Prompt]) -> None:
    for item in (item for prompt in prompts for item in _items(prompt)):
        if not isinstance(item, str | pai.TextContent | pai.CachePoint):
            raise refusals.unreadable(reader, item.kind)


def user_prompts(history: Sequence[pai.ModelMessage]) -> list[Prompt]:
    parts = (part for message in history for part in message.parts)
    return [part.content for part in parts if isinstance(part, pai.UserPromptPart)]


def tail_start(history: Sequence[pai.ModelMessage]) -> int:
    """Where the requests begin that no response has followed yet."""
    start = len(history)
    while start and isinstance(history[start - 1], pai.ModelRequest):
        start -= 1
    return start


def _items(prompt: Prompt) -> Sequence[pai.UserContent]:
    return [prompt] if isinstance(prompt, str) else prompt


def offer(tool: Tool, function: Callable[..., Awaitable[Any]]) -> pai.Tool[Any]:
    """One of the atom's tools."""
    name, about, schema = tool.name, tool.description, tool.to_dict()["parameters"]
    offered: pai.Tool[Any] = pai.Tool.from_schema(function, name, about, schema, takes_ctx=True)
    # The router uses these, and a schema has no room for them.
    offered.metadata = {_KEY: {"examples": list(tool.examples), "side_effects": tool.side_effects}}
    return offered


def describe(tool: pai.ToolDefinition) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate but not run."""
    plain = described(tool.name, tool.description, tool.parameters_json_schema)
    traits = (tool.metadata or {}).get(_KEY)
    return _marked(plain, tuple(traits["examples"]), traits["side_effects"]) if traits else plain


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _marked(tool: Tool, examples: tuple[str, ...], side_effects: bool) -> Tool:
    return replace(tool, examples=examples, side_effects=side_effects)


class TercelModel(QuietModel):
    """A local model for any Pydantic AI agent: `Agent(TercelModel(), tools=[...])`.

    A fault of the engine or the server raises `ModelAPIError`, and one of the model
    `UnexpectedModelBehavior`. Either has tercel's error as its `__cause__`.

    Args:
        model: a router, a backend or a spec; `None` means tercel's default model.
        settings: keywords of `Router`.
    """

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        self.router = as_router(model, settings)
        super().__init__(profile=_PROFILE)

    @property
    def model_name(self) -> str:
        return self.router.backend.name

    @property
    def system(self) -> str:
        return "tercel"

    async def request(
        self,
        messages: list[pai.ModelMessage],
        model_settings: pai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> pai.ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return await last_of(self._write(messages, settings or {}, parameters), pai.ModelResponse)

    def request_stream(  # type: ignore[override]
        self,
        messages: list[pai.ModelMessage],
        model_settings: pai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: pai.RunContext[Any] | None = None,
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return stream(self._write(messages, settings or {}, parameters), self, parameters)

    async def _write(
        self,
        messages: list[pai.ModelMessage],
        settings: pai.ModelSettings,
        parameters: ModelRequestParameters,
    ) -> Writing:
        if settings.get("stop_sequences"):
            raise refusals.stop_sequences()
        tools, (choice, allowed) = parameters.declared_function_tools, _read_choice(settings)
        forced = [] if parameters.allow_text_output else parameters.output_tools
        if choice == "auto" and not forced:
            tools = [*tools, *parameters.output_tools]
            if allowed is not None:
                allowed = [*allowed, *(tool.name for tool in parameters.output_tools)]
        results = (p for one in messages for p in one.parts if isinstance(p, pai.ToolReturnPart))
        require_text("TercelModel", [*user_prompts(messages), *(part.files for part in results)])
        system = [Message("system", text) for text in instructions_of(self, messages, parameters)]
        request = ChatRequest(
            system + read_messages(messages),
            [describe(tool) for tool in tools],
            choice,
            schema=parameters.output_object.json_schema if parameters.output_object else None,
            max_tokens=settings.get("max_tokens"),
            parallel=settings.get("parallel_tool_calls", True),
            allowed=allowed,
            outputs={tool.name: tool.parameters_json_schema for tool in forced},
        )
        try:
            async with aclosing(achat(self.router, request)) as events:
                async for event in events:
                    yield event.text if isinstance(event, TextDelta) else self._respond(event)
        except BackendError as error:
            raise pai.ModelAPIError(self.model_name, str(error)) from error
        except CallError as error:
            raise pai.UnexpectedModelBehavior(str(error)) from error

    def _respond(self, decision: Decision) -> pai.ModelResponse:
        calls = [pai.ToolCallPart(call.name, call.arguments, call.id) for call in decision.calls]
        reason = finish_reason(decision)
        return pai.ModelResponse(
            [*calls] if calls else [pai.TextPart(decision.text)],
            usage=pai.RequestUsage(
                input_tokens=decision.usage.prompt_tokens,
                cache_read_tokens=decision.usage.cached_tokens,
                output_tokens=decision.usage.completion_tokens,
            ),
            model_name=self.model_name,
            provider_name=self.system,
            provider_details={"kind": decision.kind, "confidence": decision.confidence},
            finish_reason="tool_call" if reason == "tool_calls" else reason,
        )


def _read_choice(settings: pai.ModelSettings) -> tuple[Choice, list[str] | None]:
    choice = settings.get("tool_choice")
    if choice is None or isinstance(choice, str):
        return choice or "auto", None
    if isinstance(choice, pai.ToolOrOutput):
        return "auto", list(choice.function_tools)
    return "required" if choice else "auto", list(choice)


@dataclass
class Replies:
    """The model's responses in one turn.

    Attributes:
        history: the stored messages. What a model is sent has been reworded for it.
        passed: the text that the output orbitals let out for the request under way.
    """

    turn: GuardedTurn
    history: list[pai.ModelMessage]
    passed: str | None = None

    def write(self, attempt: Callable[[], Writing]) -> Writing:
        spent = pai.RequestUsage()

        def draft(response: pai.ModelResponse) -> Draft[pai.ModelResponse]:
            nonlocal spent
            spent += response.usage  # Rejected drafts were paid for too.
            return _draft(replace(response, usage=spent))

        said = self.turn.respond(read_messages(self.history), lambda _: converted(attempt(), draft))
        return converted(said, self._keep)

    async def ensure_checked(self, response: pai.ModelResponse) -> pai.ModelResponse:
        """`response` as it may be stored. A capability may have changed it, or supplied it."""
        if response.state != "complete" or _text(response) == self.passed:
            return response
        return self._keep(await self.turn.recheck(read_messages(self.history), _draft(response)))

    def _keep(self, draft: Draft[pai.ModelResponse]) -> pai.ModelResponse:
        response, self.passed = draft.response, draft.text
        is_whole = not any(isinstance(part, _UNREAD) for part in response.parts)
        if not self.turn.engine.enforces("output") or (is_whole and draft.text == _text(response)):
            return response
        # A provider would fetch what was dropped by these ids, and its details may spell it out.
        parts: list[pai.ModelResponsePart] = [pai.TextPart(draft.text)] if draft.text else []
        for part in response.parts:
            if not isinstance(part, (pai.TextPart, *_UNREAD)):
                parts.append(replace(part, id=None) if isinstance(part, pai.ToolCallPart) else part)
        return replace(response, parts=parts, provider_response_id=None, provider_details=None)


class GuardedModel(WrapperModel):
    """Adds the turn's guidance, and holds drafts back where output orbitals may reject them."""

    def __init__(self, wrapped: Model, replies: Replies) -> None:
        super().__init__(wrapped)
        self._replies = replies
        self._holds_back = replies.turn.engine.enforces("output")

    async def request(
        self,
        messages: list[pai.ModelMessage],
        model_settings: pai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> pai.ModelResponse:
        async def attempt() -> Writing:
            parameters = self._guided(model_request_parameters)
            response = await self.wrapped.request(messages, model_settings, parameters)
            yield await self._whole(response)

        writing = self._replies.write(attempt) if self._holds_back else attempt()
        return await last_of(writing, pai.ModelResponse)

    def request_stream(  # type: ignore[override]
        self,
        messages: list[pai.ModelMessage],
        model_settings: pai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: pai.RunContext[Any] | None = None,
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        def start() -> AbstractAsyncContextManager[StreamedResponse]:
            parameters = self._guided(model_request_parameters)
            return self.wrapped.request_stream(messages, model_settings, parameters, run_context)

        async def attempt() -> Writing:
            async with start() as events:
                async for event in events:
                    match event:
                        case pai.PartStartEvent(part=pai.TextPart(content=text)):
                            yield text
                        case pai.PartDeltaEvent(delta=pai.TextPartDelta(content_delta=text)):
                            yield text
            yield await self._whole(events.get())

        if not self._holds_back:
            return start()
        _, parameters = self.prepare_request(model_settings, model_request_parameters)
        return stream(self._replies.write(attempt), self, parameters)

    def _guided(self, parameters: ModelRequestParameters) -> ModelRequestParameters:
        if not (guidance := render_guidance(self._replies.turn.state.guidance)):
            return parameters
        parts = [*(parameters.instruction_parts or ()), pai.InstructionPart(guidance, dynamic=True)]
        return replace(parameters, instruction_parts=parts)

    async def _whole(self, response: pai.ModelResponse) -> pai.ModelResponse:
        if self._holds_back and response.state == "suspended":
            await self.wrapped.cancel_suspended_response(response)
            raise refusals.unguardable(
                "a response that the provider suspended",
                "output orbitals need the whole of it",
                "turn off the model's background mode.",
            )
        return response


def _draft(response: pai.ModelResponse) -> Draft[pai.ModelResponse]:
    return Draft(response, _text(response), has_calls=bool(response.tool_calls))


def _text(response: pai.ModelResponse) -> str:
    """The text as the agent's output joins it. `response.text` puts breaks between parts."""
    return "".join(part.content for part in response.parts if isinstance(part, pai.TextPart))
