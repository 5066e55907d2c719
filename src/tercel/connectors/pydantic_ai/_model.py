"""tercel's router as a Pydantic AI model, and any model under the output orbitals.

No word of a guarded model reaches a stream or the history before its verdict.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.messages import (
    FilePart,
    InstructionPart,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    PartDeltaEvent,
    PartStartEvent,
    SpeechPart,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.usage import RequestUsage

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel
from tercel.connectors._turn import Attempt, Draft, GuardedTurn
from tercel.connectors.pydantic_ai._internals import (
    QuietModel,
    Writing,
    collect,
    instructions_of,
    stream,
)
from tercel.connectors.pydantic_ai._messages import (
    describe,
    read_messages,
    require_text,
    user_prompts,
)
from tercel.errors import BackendError, CallError
from tercel.guards import render_guidance
from tercel.messages import Message, TextDelta
from tercel.routing import ChatRequest, Choice, Decision, achat, as_router, finish_reason

# Structure is decoded under its grammar: as a call, grounding would refuse the values it infers.
_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    default_structured_output_mode="native",
)
Drafting = AsyncGenerator[str | Draft[ModelResponse], None]
# The model's own words in forms that an orbital is not shown.
_UNREAD = (ThinkingPart, FilePart, SpeechPart)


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
        system = [Message("system", text) for text in instructions_of(self, messages, parameters)]
        return system + read_messages(messages)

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


@dataclass
class Replies:
    """The model's responses in one turn.

    Attributes:
        history: the stored messages. What a model is sent has been reworded for it.
    """

    turn: GuardedTurn
    history: list[ModelMessage]
    _passed: ModelResponse | None = None

    async def write(self, attempt: Attempt[ModelResponse]) -> Writing:
        items = self.turn.respond(read_messages(self.history), attempt)
        async with aclosing(items):
            async for item in items:
                if isinstance(item, Draft):
                    self._passed = self._keep(item)
                    yield self._passed
                else:
                    yield item

    async def ensure_checked(self, response: ModelResponse) -> ModelResponse:
        """`response` as it may be stored. A capability may have changed it, or supplied it."""
        passed, self._passed = self._passed, None
        if response.state != "complete" or (passed and _text(passed) == _text(response)):
            return response

        async def repeat(_guidance: str) -> Drafting:
            yield _draft(response)

        checked, self._passed = await collect(self.write(repeat)), None
        return checked

    def require_verdict(self) -> None:
        """Refuse a run that ends on something other than a checked reply."""
        if not self.turn.state.is_settled and self.turn.engine.enforces("output"):
            raise refusals.unguardable(
                "an output that a tool or a hook submits",
                "it would skip the output orbitals",
                "return the value from the tool, and let the model reply.",
            )

    def _keep(self, draft: Draft[ModelResponse]) -> ModelResponse:
        response = draft.response
        is_whole = not any(isinstance(part, _UNREAD) for part in response.parts)
        if not self.turn.engine.enforces("output") or (is_whole and draft.text == _text(response)):
            return response
        # A provider would fetch what was dropped by these ids, and its details may spell it out.
        parts: list[ModelResponsePart] = [TextPart(draft.text)] if draft.text else []
        for part in response.parts:
            if not isinstance(part, (TextPart, *_UNREAD)):
                parts.append(replace(part, id=None) if isinstance(part, ToolCallPart) else part)
        return replace(response, parts=parts, provider_response_id=None, provider_details=None)


class GuardedModel(WrapperModel):
    """Adds the turn's guidance, and holds drafts back where output orbitals may reject them."""

    def __init__(self, wrapped: Model, replies: Replies) -> None:
        super().__init__(wrapped)
        self._replies = replies
        self._holds_back = replies.turn.engine.enforces("output")

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async def attempt() -> Writing:
            parameters = self._guided(model_request_parameters)
            yield await self.wrapped.request(messages, model_settings, parameters)

        return await collect(self._guarded(attempt) if self._holds_back else attempt())

    def request_stream(  # type: ignore[override]
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        def start() -> AbstractAsyncContextManager[StreamedResponse]:
            parameters = self._guided(model_request_parameters)
            return self.wrapped.request_stream(messages, model_settings, parameters, run_context)

        async def attempt() -> Writing:
            async with start() as events:
                async for event in events:
                    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                        yield event.part.content
                    elif isinstance(event, PartDeltaEvent) and isinstance(
                        event.delta, TextPartDelta
                    ):
                        yield event.delta.content_delta
            yield events.get()

        if not self._holds_back:
            return start()
        _, parameters = self.prepare_request(model_settings, model_request_parameters)
        return stream(self._guarded(attempt), self, parameters)

    def _guided(self, parameters: ModelRequestParameters) -> ModelRequestParameters:
        if not (guidance := render_guidance(self._replies.turn.state.guidance)):
            return parameters
        parts = [*(parameters.instruction_parts or ()), InstructionPart(guidance, dynamic=True)]
        return replace(parameters, instruction_parts=parts)

    def _guarded(self, attempt: Callable[[], Writing]) -> Writing:
        spent = RequestUsage()

        async def drafts(_guidance: str) -> Drafting:
            nonlocal spent
            async with aclosing(attempt()) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield item
                        continue
                    if item.state == "suspended":
                        await self.wrapped.cancel_suspended_response(item)
                        raise refusals.unguardable(
                            "a response that the provider suspended",
                            "output orbitals need the whole of it",
                            "turn off the model's background mode.",
                        )
                    spent += item.usage  # Rejected drafts were paid for too.
                    yield _draft(replace(item, usage=spent))

        return self._replies.write(drafts)


def _draft(response: ModelResponse) -> Draft[ModelResponse]:
    return Draft(response, _text(response), has_calls=bool(response.tool_calls))


def _text(response: ModelResponse) -> str:
    """The text as the agent's output joins it. `response.text` puts breaks between parts."""
    return "".join(part.content for part in response.parts if isinstance(part, TextPart))
