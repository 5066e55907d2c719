"""A model that is written once, as a stream, and serves both of the SDK's calls."""

from __future__ import annotations

import itertools
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from agents import (
    AgentOutputSchemaBase,
    Handoff,
    Model,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
    Usage,
)
from agents.items import TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `Model.get_response`, under their names."""

    system_instructions: str | None
    input: str | list[TResponseInputItem]
    model_settings: ModelSettings
    tools: list[Tool]
    output_schema: AgentOutputSchemaBase | None
    handoffs: list[Handoff]
    tracing: ModelTracing
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: responses.ResponsePromptParam | None = None


class StreamingModel(Model):
    @abstractmethod
    def _respond(
        self, request: ModelRequest, *, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        """Yield the text as it is written, and last the response."""

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        pieces = self._respond(ModelRequest(*args, **kwargs), streamed=False)
        (response,) = [piece async for piece in pieces if isinstance(piece, ModelResponse)]
        return response

    async def stream_response(
        self, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[TResponseStreamEvent, None]:
        events = _Events()
        async with aclosing(self._respond(ModelRequest(*args, **kwargs), streamed=True)) as pieces:
            async for piece in pieces:
                for event in events.text(piece) if isinstance(piece, str) else events.end(piece):
                    yield event


def write_message(
    text: str, *, status: Literal["completed", "incomplete"] = "completed", refusal: bool = False
) -> responses.ResponseOutputMessage:
    """It has the SDK's placeholder for an id, so no server takes it for an item of its own."""
    part = responses.ResponseOutputRefusal(type="refusal", refusal=text) if refusal else _part(text)
    return responses.ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status=status, content=[part]
    )


def _part(text: str) -> responses.ResponseOutputText:
    return responses.ResponseOutputText(type="output_text", text=text, annotations=[])


class _Events:
    """The Responses API's events for one response. Its message has the first index."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._is_open = False
        self._is_speaking = False

    def text(self, delta: str) -> Iterator[TResponseStreamEvent]:
        yield from self._open()
        yield from self._speak()
        yield self._of_text(
            responses.ResponseTextDeltaEvent, "output_text.delta", delta=delta, logprobs=[]
        )

    def end(self, response: ModelResponse) -> Iterator[TResponseStreamEvent]:
        yield from self._open()
        rest = list(response.output)
        message = next((item for item in rest if item.type == "message"), None)
        if message is not None and self._is_speaking:
            rest.remove(message)
            yield from self._fall_silent(message)
        for index, item in enumerate(rest, self._is_speaking):
            yield from self._whole(index, item)
        final = _response("completed", response)
        yield self._event(responses.ResponseCompletedEvent, "completed", response=final)

    def _open(self) -> Iterator[TResponseStreamEvent]:
        # Not sooner than needed: the SDK retries only a stream that has given nothing yet.
        if not self._is_open:
            self._is_open = True
            empty = _response("in_progress", ModelResponse([], Usage(), None))
            yield self._event(responses.ResponseCreatedEvent, "created", response=empty)

    def _speak(self) -> Iterator[TResponseStreamEvent]:
        if not self._is_speaking:
            self._is_speaking = True
            item = write_message("").model_copy(update={"content": [], "status": "in_progress"})
            yield self._added(0, item)
            yield self._of_text(
                responses.ResponseContentPartAddedEvent, "content_part.added", part=_part("")
            )

    def _fall_silent(
        self, message: responses.ResponseOutputMessage
    ) -> Iterator[TResponseStreamEvent]:
        text = "".join(part.text for part in message.content if part.type == "output_text")
        yield self._of_text(
            responses.ResponseTextDoneEvent, "output_text.done", text=text, logprobs=[]
        )
        yield self._of_text(
            responses.ResponseContentPartDoneEvent, "content_part.done", part=_part(text)
        )
        yield self._done(0, message)

    def _whole(
        self, index: int, item: responses.ResponseOutputItem
    ) -> Iterator[TResponseStreamEvent]:
        if item.type == "function_call":
            yield self._added(index, item.model_copy(update={"arguments": ""}))
            yield self._event(
                responses.ResponseFunctionCallArgumentsDeltaEvent,
                "function_call_arguments.delta",
                item_id=item.id or FAKE_RESPONSES_ID,
                output_index=index,
                delta=item.arguments,
            )
        else:
            yield self._added(index, item)
        yield self._done(index, item)

    def _added(self, index: int, item: object) -> TResponseStreamEvent:
        kind = responses.ResponseOutputItemAddedEvent
        return self._event(kind, "output_item.added", output_index=index, item=item)

    def _done(self, index: int, item: object) -> TResponseStreamEvent:
        kind = responses.ResponseOutputItemDoneEvent
        return self._event(kind, "output_item.done", output_index=index, item=item)

    def _of_text(self, kind: Any, name: str, **fields: Any) -> TResponseStreamEvent:
        place = {"item_id": FAKE_RESPONSES_ID, "output_index": 0, "content_index": 0}
        return self._event(kind, name, **place, **fields)

    def _event(self, kind: Any, name: str, **fields: Any) -> TResponseStreamEvent:
        event: TResponseStreamEvent = kind(
            type=f"response.{name}", sequence_number=next(self._numbers), **fields
        )
        return event


def _response(
    status: Literal["in_progress", "completed"], response: ModelResponse
) -> responses.Response:
    usage = responses.ResponseUsage(**_counts(response.usage)) if response.usage.requests else None
    return responses.Response(
        id=response.response_id or FAKE_RESPONSES_ID,
        object="response",
        created_at=time.time(),
        model="tercel",
        status=status,
        output=response.output,
        usage=usage,
        tools=[],
        tool_choice="auto",
        parallel_tool_calls=True,
    )


def read_usage(usage: responses.ResponseUsage | None) -> Usage:
    return Usage(requests=1, **(_counts(usage) if usage else {}))


def _counts(usage: Usage | responses.ResponseUsage) -> dict[str, Any]:
    names = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details")
    return {name: getattr(usage, name) for name in (*names, "total_tokens")}
