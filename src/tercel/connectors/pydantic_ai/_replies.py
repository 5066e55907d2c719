"""The output side: no word of the model reaches a stream or the history before its verdict."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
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
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from tercel.connectors._shared import Attempt, Draft, guarded_response, refusals, render_guidance
from tercel.connectors.pydantic_ai._messages import read_messages
from tercel.connectors.pydantic_ai._stream import Writing, collect, stream
from tercel.guards import Engine, TurnState

Drafting = AsyncGenerator[str | Draft[ModelResponse], None]

# The model's own words in forms that an orbital is not shown.
_UNREAD = (ThinkingPart, FilePart, SpeechPart)


@dataclass
class Replies:
    """The model's responses in one turn.

    Attributes:
        history: the stored messages. What a model is sent has been reworded for it.
    """

    engine: Engine
    turn: TurnState
    history: list[ModelMessage]
    _passed: ModelResponse | None = None

    async def write(self, attempt: Attempt[ModelResponse]) -> Writing:
        items = guarded_response(self.engine, self.turn, read_messages(self.history), attempt)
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
        if not self.turn.is_settled and self.engine.enforces("output"):
            raise refusals.unguardable(
                "an output that a tool or a hook submits",
                "it would skip the output orbitals",
                "return the value from the tool, and let the model reply.",
            )

    def _keep(self, draft: Draft[ModelResponse]) -> ModelResponse:
        response = draft.response
        is_whole = not any(isinstance(part, _UNREAD) for part in response.parts)
        if not self.engine.enforces("output") or (is_whole and draft.text == _text(response)):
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
        self._holds_back = replies.engine.enforces("output")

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
        if not (guidance := render_guidance(self._replies.turn.guidance)):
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
