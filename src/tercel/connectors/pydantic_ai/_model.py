"""tercel's router as a Pydantic AI model."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

import pydantic_ai
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.usage import RequestUsage

from tercel.connectors._shared import AnyModel, refusals
from tercel.connectors.pydantic_ai._messages import read_messages, require_text, user_prompts
from tercel.connectors.pydantic_ai._stream import Writing, collect, stream
from tercel.connectors.pydantic_ai._tools import describe
from tercel.errors import BackendError, CallError
from tercel.messages import Message, TextDelta
from tercel.routing import Decision
from tercel.routing._chat import ChatRequest, achat, as_router, finish_reason
from tercel.routing._job import Choice

# Structure is decoded under its grammar: as a call, grounding would refuse the values it infers.
_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    default_structured_output_mode="native",
)


def keep_offline() -> None:
    """Turn off Pydantic AI's first-run banner, which asks a server for the latest version."""
    pydantic_ai.BANNER_ENABLED = False


class TercelModel(Model):
    """A local model for any Pydantic AI agent: `Agent(TercelModel(), tools=[...])`.

    A fault of the engine or the server raises `ModelAPIError`, and one of the model
    `UnexpectedModelBehavior`. Either has tercel's error as its `__cause__`.

    Args:
        model: a router, a backend or a spec; `None` means tercel's default model.
        settings: keywords of `Router`.
    """

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        self.router = as_router(model, settings)
        keep_offline()
        super().__init__(profile=_PROFILE)

    @property
    def model_name(self) -> str:
        return self.router.backend.name

    @property
    def system(self) -> str:
        return "tercel"

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return await collect(self._write(messages, settings or {}, parameters))

    def request_stream(  # type: ignore[override]
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return stream(self._write(messages, settings or {}, parameters), self, parameters)

    async def _write(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings,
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
            raise ModelAPIError(self.model_name, str(error)) from error
        except CallError as error:
            raise UnexpectedModelBehavior(str(error)) from error

    def _conversation(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> list[Message]:
        results = (p for one in messages for p in one.parts if isinstance(p, ToolReturnPart))
        require_text("TercelModel", [*user_prompts(messages), *(part.files for part in results)])
        instructions = self._get_instruction_parts(messages, parameters) or []
        return [Message("system", part.content) for part in instructions] + read_messages(messages)

    def _respond(self, decision: Decision) -> ModelResponse:
        calls = [ToolCallPart(call.name, call.arguments, call.id) for call in decision.calls]
        reason = finish_reason(decision)
        return ModelResponse(
            [*calls] if calls else [TextPart(decision.text)],
            usage=RequestUsage(
                input_tokens=decision.usage.prompt_tokens,
                cache_read_tokens=decision.usage.cached_tokens,
                output_tokens=decision.usage.completion_tokens,
            ),
            model_name=self.model_name,
            provider_name=self.system,
            provider_details={"kind": decision.kind, "confidence": decision.confidence},
            finish_reason="tool_call" if reason == "tool_calls" else reason,
        )


def _read_choice(settings: ModelSettings) -> tuple[Choice, list[str] | None]:
    choice = settings.get("tool_choice")
    if choice is None or isinstance(choice, str):
        return choice or "auto", None
    if isinstance(choice, ToolOrOutput):
        return "auto", list(choice.function_tools)
    return "required" if choice else "auto", list(choice)
