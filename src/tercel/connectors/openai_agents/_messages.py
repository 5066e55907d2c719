"""The SDK's items and tools as tercel reads them, and a response as the SDK's events."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from agents import (
    FunctionTool,
    Handoff,
    ItemHelpers,
    ModelResponse,
    Usage,
)
from agents.items import TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import read_role
from tercel.messages import Message, ToolCall
from tercel.tools import Signature, read_signature

Item = Mapping[str, Any]

_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def as_items(input: Any) -> list[Any]:
    """A text or a list of items, as a new list of plain dicts."""
    return ItemHelpers.input_to_new_input_list(input)


def read_text(content: str | Iterable[Item] | None, reader: refusals.Reader | None = None) -> str:
    """The text of a message or a result. Other parts are left out, or refused for a `reader`."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if key := _TEXT_KEYS.get(part.get("type", "")):
            texts.append(part[key])
        elif reader:
            raise refusals.unreadable(reader, part.get("type"))
    return "\n".join(texts)


def read_messages(items: Iterable[Item], reader: refusals.Reader | None = None) -> list[Message]:
    """The conversation, without reasoning. `reader` is as for `read_text`."""
    messages: list[Message] = []
    for item in items:
        kind, role = item.get("type"), item.get("role")
        if kind == "function_call":
            # The SDK has an item for each call; a step's calls and words are one message here.
            is_begun = bool(messages) and messages[-1].role == "assistant"
            step = messages.pop() if is_begun else Message("assistant")
            call = ToolCall(item["name"], _read_arguments(item["arguments"]), item["call_id"])
            messages.append(replace(step, calls=(*step.calls, call)))
        elif kind == "function_call_output":
            text = read_text(item["output"], reader)
            messages.append(Message("tool", text, call_id=item["call_id"]))
        elif role:
            text = read_text(item.get("content"), reader)
            if role == "assistant" and messages and messages[-1].calls:
                messages[-1] = replace(messages[-1], content=messages[-1].content + text)
            else:
                messages.append(Message(read_role(role), text))
        elif reader and kind != "reasoning":
            raise refusals.unreadable(reader, kind)
    return messages


def _read_arguments(text: str) -> dict[str, Any]:
    """A broken call stays in the history, and must not end every later turn."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def signature_of(source: FunctionTool | Handoff[Any, Any]) -> Signature:
    if isinstance(source, FunctionTool):
        name, description, schema = source.name, source.description, source.params_json_schema
    else:
        name, description = source.tool_name, source.tool_description
        schema = source.input_json_schema
    described = {"name": name, "description": description, "parameters": schema}
    return read_signature(described, strict=source.strict_json_schema)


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


class Events:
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
