"""A model call under the output orbitals.

Every stream, event and trace hears of a model through callbacks. So the real model runs muted, and
a stand-in plays the passed text to them.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, ToolMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langgraph.config import get_config
from langgraph.constants import TAG_NOSTREAM
from pydantic import Field

from tercel._runtime import wait
from tercel.connectors._shared import Draft, as_json, distinct_ids, guarded_response, refusals
from tercel.connectors.langchain._messages import last_chunk, last_step, read_messages
from tercel.connectors.langchain._run import Run, muted

Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
Drafted = Draft[ModelResponse[Any]]

# Anything else may give a draft away: its tokens' odds, or the id of the provider's copy of it.
_KEPT_METADATA = ("model_name", "model_provider", "finish_reason", "stop_reason", "confidence")
_UNFINISHED = "error: the call was left unfinished."


@dataclass(eq=False, repr=False)
class ModelCall:
    """`streams` says whether the model's tokens are the reply's: middleware may change that."""

    run: Run
    request: ModelRequest[Any]
    handler: Handler
    streams: bool
    _usage: UsageMetadata | None = None

    async def respond(self) -> ModelResponse[Any]:
        messages = _in_order([self._as_made(message) for message in self.request.messages])
        request = self.request.override(messages=messages)
        if self.run.engine.enforces("output"):
            return await self._relay(request)
        # Nothing can be held back, so the model streams by itself, reasoning and all.
        *_, draft = [item async for item in self._passed(request)]
        assert isinstance(draft, Draft)
        return draft.response

    async def _relay(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        message_id, config = str(uuid.uuid4()), get_config()
        responses: list[ModelResponse[Any]] = []

        async def play(is_heard: bool) -> AsyncGenerator[ChatGenerationChunk, None]:
            async with aclosing(
                self._passed(request, is_tapped=is_heard and self.streams)
            ) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield ChatGenerationChunk(
                            message=AIMessageChunk(content=item, id=message_id)
                        )
                        continue
                    message = self._stored(item, message_id)
                    responses.append(ModelResponse([message, *last_step(item.response.result)[1]]))
                    yield last_chunk(message)

        system = [request.system_message] if request.system_message else []
        relay = _Relay(play=play, name=request.model.get_name(), cache=False)
        with muted():  # An orbital's own model would be heard quoting the draft.
            await relay.ainvoke([*system, *self.request.messages], config)
        return responses[0]

    def _passed(
        self, request: ModelRequest[Any], *, is_tapped: bool = False
    ) -> AsyncGenerator[str | Drafted, None]:
        async def attempt(guidance: str) -> AsyncGenerator[str | Drafted, None]:
            self.run.guidance = guidance
            if not is_tapped:
                yield self._draft(await self.handler(request))
                return
            with muted(tap := _Tap()):
                task = asyncio.ensure_future(self.handler(request))
            task.add_done_callback(lambda _: tap.pieces.put_nowait(None))
            try:
                while (piece := await tap.pieces.get()) is not None:
                    yield piece
                yield self._draft(task.result())
            finally:
                task.cancel()

        history = read_messages(request.state["messages"])
        return guarded_response(self.run.engine, self.run.turn.state, history, attempt)

    def _draft(self, response: ModelResponse[Any]) -> Drafted:
        made, results = last_step(response.result)
        for block in made.content_blocks:
            if block["type"] == "server_tool_call":
                raise refusals.hosted_tool(block.get("name"))
        if made.usage_metadata:
            self._usage = add_usage(self._usage, made.usage_metadata)
        answered = {result.tool_call_id for result in results}
        waiting = [call for call in made.tool_calls if call["id"] not in answered]
        if response.structured_response is not None and not waiting:
            return Draft(response, as_json(response.structured_response))
        # Results are matched to calls by id, across the whole history.
        history = read_messages(self.request.state["messages"])
        ids = distinct_ids((call["id"] for call in waiting), history)
        for call, call_id in zip(waiting, ids, strict=True):
            call["id"] = call_id
        return Draft(response, str(made.text), has_calls=bool(made.tool_calls))

    def _stored(self, draft: Drafted, message_id: str) -> AIMessage:
        """A message with nothing unchecked in it: no reasoning, and no other copy of the text."""
        made, _ = last_step(draft.response.result)
        if draft.has_calls:
            self.run.unchecked[message_id] = made
        metadata = made.response_metadata
        return AIMessage(
            draft.text,
            id=message_id,
            name=made.name,
            tool_calls=made.tool_calls,
            usage_metadata=self._usage,
            response_metadata={key: metadata[key] for key in _KEPT_METADATA if key in metadata},
        )

    def _as_made(self, message: AnyMessage) -> AnyMessage:
        """Some providers want their signed reasoning back beside the calls that it led to."""
        if isinstance(message, AIMessage) and (made := self.run.unchecked.get(message.id)):
            return made.model_copy(update={"tool_calls": message.tool_calls})
        return message


def _in_order(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Follow each call with its result. Providers reject one that a dropped pause left open."""
    ordered: list[AnyMessage] = []
    places: dict[str | None, int] = {}
    for message in messages:
        if isinstance(message, ToolMessage) and message.tool_call_id in places:
            ordered[places.pop(message.tool_call_id)] = message
            continue
        ordered.append(message)
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            if call["id"]:
                places[call["id"]] = len(ordered)
                ordered.append(ToolMessage(_UNFINISHED, tool_call_id=call["id"], status="error"))
    return ordered


class _Tap(BaseCallbackHandler):
    """Collects a model's text as it is written, from any thread."""

    run_inline = True

    def __init__(self) -> None:
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def on_llm_new_token(self, token: Any, **details: Any) -> None:
        chunk, tags = details.get("chunk"), details.get("tags") or ()
        if isinstance(chunk, ChatGenerationChunk) and TAG_NOSTREAM not in tags:
            self._loop.call_soon_threadsafe(self.pieces.put_nowait, str(chunk.message.text))

    # A model streams only for a handler that has these two.
    def tap_output_iter(self, run_id: uuid.UUID, output: Iterator[Any]) -> Iterator[Any]:
        return output

    def tap_output_aiter(self, run_id: uuid.UUID, output: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return output


class _Relay(BaseChatModel):
    """Says what `play` yields. `play` is told whether anyone listens to the pieces."""

    play: Callable[[bool], AsyncIterator[ChatGenerationChunk]] = Field(exclude=True, repr=False)

    @property
    def _llm_type(self) -> str:
        return "tercel-guarded"

    def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        return self.play(True)

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return await agenerate_from_stream(self.play(False))

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return wait(self._agenerate())
