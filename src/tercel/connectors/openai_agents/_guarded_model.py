"""The model of one guarded run. The SDK sees only the response that the engine has passed."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from agents import Model, ModelBehaviorError, ModelResponse, Usage
from agents.items import TResponseOutputItem
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest
from openai.types.responses import ResponseOutputMessage

from tercel.connectors._shared import (
    Draft,
    as_json,
    distinct_ids,
    guarded_response,
    refusals,
    with_guidance,
)
from tercel.connectors.openai_agents._messages import as_items, read_messages
from tercel.connectors.openai_agents._streaming import (
    ModelRequest,
    StreamingModel,
    read_usage,
    write_message,
)
from tercel.connectors.openai_agents._tools import check_step
from tercel.connectors.openai_agents._turn import Proposal, Turn

_FAILURES = ("response.incomplete", "response.failed", "response.error", "error")


class GuardedModel(StreamingModel):
    def __init__(self, model: Model, turn: Turn) -> None:
        self._model, self._turn = model, turn

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self._model.get_retry_advice(request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._model._cleanup_on_run_end(owner)

    async def _respond(
        self, request: ModelRequest, *, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        turn, usage = self._turn, Usage()
        # No guard's words fit an output type, so there they are what the SDK calls a refusal.
        is_typed = request.output_schema is not None and not request.output_schema.is_plain_text()
        if turn.reply is not None:
            yield turn.reply
            yield ModelResponse([write_message(turn.reply, refusal=is_typed)], usage, None)
            return
        if turn.state.is_refusing:
            settings = replace(request.model_settings, tool_choice=None, parallel_tool_calls=None)
            request = replace(request, tools=[], output_schema=None, model_settings=settings)
        turn.history = read_messages(as_items(request.input))

        async def attempt(guidance: str) -> AsyncGenerator[str | Draft[ModelResponse], None]:
            system = with_guidance(request.system_instructions, guidance)
            guided = replace(request, system_instructions=system or None)
            async with aclosing(self._ask(guided, streamed)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, str):
                        yield piece
                    else:
                        usage.add(piece.usage)
                        yield _draft(piece)

        steps = guarded_response(turn.engine, turn.state, turn.history, attempt)
        async with aclosing(steps) as pieces:
            async for piece in pieces:
                if isinstance(piece, str):
                    yield piece
                    continue
                response = replace(piece.response, usage=usage)
                is_refusal = is_typed and turn.state.is_refusing
                if is_refusal or turn.engine.enforces("output"):
                    response = _with_only(piece.text, response, is_refusal)
                yield await self._with_checked_calls(response, request)

    async def _ask(
        self, request: ModelRequest, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        # By position and keyword as the SDK does, since a model may rename its parameters.
        *args, previous, conversation, prompt = vars(request).values()
        kwargs = {"previous_response_id": previous, "conversation_id": conversation}
        if not streamed:
            yield await self._model.get_response(*args, **kwargs, prompt=prompt)
            return
        events: Any = self._model.stream_response(*args, **kwargs, prompt=prompt)
        items, final = [], None
        try:
            async for event in events:
                if event.type == "response.output_text.delta":
                    yield event.delta
                elif event.type == "response.output_item.done":
                    items.append(event.item)
                elif event.type == "response.completed":
                    final = event.response
                elif event.type in _FAILURES:
                    raise ModelBehaviorError(_describe_failure(event))
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
        if final is None:
            raise ModelBehaviorError("The model's stream ended without a response.")
        yield ModelResponse(final.output or items, read_usage(final.usage), final.id)

    async def _with_checked_calls(
        self, response: ModelResponse, request: ModelRequest
    ) -> ModelResponse:
        """The history, and a person who is asked, see each call as it will run."""
        output = [item.model_copy() for item in response.output]
        calls = [item for item in output if item.type == "function_call"]
        # The SDK keeps its approvals by id, for the whole run.
        ids = distinct_ids((call.call_id for call in calls), self._turn.history)
        for call, call_id in zip(calls, ids, strict=True):
            call.call_id = call_id
        proposals = [Proposal(call.call_id, call.name, call.arguments) for call in calls]
        await check_step(self._turn, proposals, request.tools, None)
        for call in calls:
            if decision := self._turn.decisions.get(call.call_id):
                call.arguments = as_json(decision.call.arguments)
        return replace(response, output=output)


def _describe_failure(event: Any) -> str:
    """The cause, without the event itself, which holds the unchecked draft."""
    response = getattr(event, "response", None)
    cause = (response.error or response.incomplete_details) if response else event.message
    return f"The model's stream ended with {event.type}: {cause}"


def _messages(response: ModelResponse) -> list[ResponseOutputMessage]:
    return [item for item in response.output if item.type == "message"]


def _draft(response: ModelResponse) -> Draft[ModelResponse]:
    kinds = {item.type for item in response.output}
    if others := kinds - {"message", "function_call", "reasoning"}:
        raise refusals.hosted_tool(min(others))
    parts = [part for message in _messages(response) for part in message.content]
    text = "".join(part.text if part.type == "output_text" else part.refusal for part in parts)
    return Draft(response, text, has_calls="function_call" in kinds)


def _with_only(text: str, response: ModelResponse, is_refusal: bool) -> ModelResponse:
    """`response` with `text` for all its words.

    Reasoning, citations and token odds would give the draft away. So would ids, by which a server
    finds its own copy.
    """
    messages = _messages(response)
    is_refusal |= any(part.type == "refusal" for one in messages for part in one.content)
    is_cut = any(one.status == "incomplete" for one in messages)
    output: list[TResponseOutputItem] = [
        item.model_copy(update={"id": FAKE_RESPONSES_ID})
        for item in response.output
        if item.type == "function_call"
    ]
    if text:
        said = write_message(
            text, status="incomplete" if is_cut else "completed", refusal=is_refusal
        )
        output.insert(0, said)
    return replace(response, output=output, response_id=None)
