"""Pydantic AI's messages and tools in tercel's terms, and tercel's router as its model."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pydantic_ai as pai
from pydantic_ai.models import ModelRequestParameters, StreamedResponse

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, described
from tercel.connectors._turn import last_of
from tercel.connectors.pydantic_ai._internals import QuietModel, Writing, instructions_of, stream
from tercel.errors import BackendError, CallError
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


def read_messages(history: Sequence[pai.ModelMessage]) -> list[Message]:
    """The text and the calls of a conversation. Files and reasoning are left out."""
    return [message for one in history for message in _read_message(one)]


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


def _read_message(message: pai.ModelMessage) -> Iterator[Message]:
    if isinstance(message, pai.ModelResponse):
        if message.text or message.tool_calls:
            calls = tuple(map(to_call, message.tool_calls))
            yield Message("assistant", message.text or "", calls=calls)
        return
    for part in message.parts:
        if isinstance(part, pai.SystemPromptPart):
            yield Message("system", part.content)
        elif isinstance(part, pai.UserPromptPart):
            yield Message("user", text_of(part.content))
        elif isinstance(part, pai.ToolReturnPart):
            text = part.model_response_str(wrap_if_error=False)
            failed = part.outcome != "success"
            yield Message("tool", f"error: {text}" if failed else text, call_id=part.tool_call_id)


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
    return _with(plain, tuple(traits["examples"]), traits["side_effects"]) if traits else plain


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _with(tool: Tool, examples: tuple[str, ...], side_effects: bool) -> Tool:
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
        request = ChatRequest(
            self._conversation(messages, parameters),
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

    def _conversation(
        self, messages: list[pai.ModelMessage], parameters: ModelRequestParameters
    ) -> list[Message]:
        results = (p for one in messages for p in one.parts if isinstance(p, pai.ToolReturnPart))
        require_text("TercelModel", [*user_prompts(messages), *(part.files for part in results)])
        system = [Message("system", text) for text in instructions_of(self, messages, parameters)]
        return system + read_messages(messages)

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
