"""The SDK's items, tools and events in tercel's terms, and tercel's router as its model."""

from __future__ import annotations

import itertools
import json
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import agents as sdk
from agents.items import TResponseOutputItem, TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, read_role
from tercel.connectors._turn import Draft, converted, last_of
from tercel.connectors.openai_agents._internals import UntracedModel, install_runner
from tercel.errors import TercelConfigError
from tercel.guards import as_json
from tercel.messages import Message, ToolCall
from tercel.routing import ChatRequest, Choice, Decision, achat, as_router, total_tokens
from tercel.tools import Signature, read_signature

Item = Mapping[str, Any]
Writing = AsyncGenerator[str | sdk.ModelResponse, None]

_EVENTS: dict[str, Any] = {  # By their `type`.
    get_args(one.model_fields["type"].annotation)[0]: one
    for one in get_args(get_args(responses.ResponseStreamEvent)[0])
}
_FAILURES = ("response.incomplete", "response.failed", "response.error", "error")
_CHOICES: dict[object, Choice] = {"auto": "auto", "required": "required", "none": "none"}
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def as_items(input: Any) -> list[Any]:
    """A text or a list of items, as a new list of plain dicts."""
    return sdk.ItemHelpers.input_to_new_input_list(input)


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


def signature_of(source: sdk.FunctionTool | sdk.Handoff[Any, Any]) -> Signature:
    if isinstance(source, sdk.FunctionTool):
        name, description, schema = source.name, source.description, source.params_json_schema
    else:
        name, description = source.tool_name, source.tool_description
        schema = source.input_json_schema
    described = {"name": name, "description": description, "parameters": schema}
    return read_signature(described, strict=source.strict_json_schema)


def write_message(
    text: str, *, is_cut: bool = False, refusal: bool = False
) -> responses.ResponseOutputMessage:
    """It has the SDK's placeholder for an id, so no server takes it for an item of its own."""
    part = responses.ResponseOutputRefusal(type="refusal", refusal=text) if refusal else _part(text)
    status: Any = "incomplete" if is_cut else "completed"
    return responses.ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status=status, content=[part]
    )


def _part(text: str) -> responses.ResponseOutputText:
    return responses.ResponseOutputText(type="output_text", text=text, annotations=[])


async def _events(pieces: Writing) -> AsyncGenerator[TResponseStreamEvent, None]:
    """The Responses API's events for one response."""
    numbers, has_spoken = itertools.count(), False
    async with aclosing(pieces):
        async for piece in pieces:
            for name, fields in _events_for(piece, has_spoken):
                kind = f"response.{name}"
                yield _EVENTS[kind](type=kind, sequence_number=next(numbers), **fields)
            has_spoken = True


def _events_for(piece: str | sdk.ModelResponse, has_spoken: bool) -> Iterator[tuple[str, Item]]:
    """The response's message, if its text is streamed, has the first index."""
    place = {"item_id": FAKE_RESPONSES_ID, "output_index": 0, "content_index": 0}
    if not has_spoken:  # Not sooner: the SDK retries only a stream that has given nothing yet.
        yield "created", _as_sent("in_progress", sdk.ModelResponse([], sdk.Usage(), None))
    if isinstance(piece, str):
        if not has_spoken:
            empty = write_message("").model_copy(update={"content": [], "status": "in_progress"})
            yield "output_item.added", {"output_index": 0, "item": empty}
            yield "content_part.added", place | {"part": _part("")}
        yield "output_text.delta", place | {"delta": piece, "logprobs": []}
        return
    rest = list(piece.output)
    if has_spoken and (said := next((item for item in rest if item.type == "message"), None)):
        rest.remove(said)
        text = "".join(part.text for part in said.content if part.type == "output_text")
        yield "output_text.done", place | {"text": text, "logprobs": []}
        yield "content_part.done", place | {"part": _part(text)}
        yield "output_item.done", {"output_index": 0, "item": said}
    for index, item in enumerate(rest, has_spoken):
        at = {"output_index": index}
        if item.type == "function_call":
            yield "output_item.added", at | {"item": item.model_copy(update={"arguments": ""})}
            delta = {"item_id": item.id or FAKE_RESPONSES_ID, "delta": item.arguments}
            yield "function_call_arguments.delta", at | delta
        else:
            yield "output_item.added", at | {"item": item}
        yield "output_item.done", at | {"item": item}
    yield "completed", _as_sent("completed", piece)


def _as_sent(status: responses.ResponseStatus, response: sdk.ModelResponse) -> Item:
    usage = responses.ResponseUsage(**_counts(response.usage)) if response.usage.requests else None
    sent = responses.Response(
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
    return {"response": sent}


def _counts(usage: sdk.Usage | responses.ResponseUsage) -> dict[str, Any]:
    names = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details")
    return {name: getattr(usage, name) for name in (*names, "total_tokens")}


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `Model.get_response`, under their names."""

    system_instructions: str | None
    input: str | list[sdk.TResponseInputItem]
    model_settings: sdk.ModelSettings
    tools: list[sdk.Tool]
    output_schema: sdk.AgentOutputSchemaBase | None
    handoffs: list[sdk.Handoff]
    tracing: sdk.ModelTracing
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: responses.ResponsePromptParam | None = None


class StreamingModel(sdk.Model):
    """A model that is written once, as a stream, and serves both of the SDK's calls."""

    @abstractmethod
    def _respond(self, request: ModelRequest, *, streamed: bool) -> Writing:
        """Yield the text as it is written, and last the response."""

    async def get_response(self, *args: Any, **kwargs: Any) -> sdk.ModelResponse:
        pieces = self._respond(ModelRequest(*args, **kwargs), streamed=False)
        return await last_of(pieces, sdk.ModelResponse)

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        return _events(self._respond(ModelRequest(*args, **kwargs), streamed=True))


class TercelModel(StreamingModel, UntracedModel):
    """A local model for any agent: `Agent(..., model=TercelModel())`.

    A run that starts on it has the SDK's tracing off, since that uploads by default.

    Args:
        model: a backend, a spec or a `Router`; `None` means tercel's default model.
        settings: any keywords of `Router`.
    """

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        self.router = as_router(model, settings)
        install_runner()

    def _respond(self, request: ModelRequest, *, streamed: bool) -> Writing:
        for name in ("previous_response_id", "conversation_id", "prompt"):
            if getattr(request, name):
                raise TercelConfigError(
                    f"{name} refers to something on OpenAI's servers, which TercelModel lacks.",
                    hint="keep the history in a session, and the prompt in the instructions.",
                )
        settings, system = request.model_settings, request.system_instructions
        choice, output = settings.tool_choice or "auto", request.output_schema
        if not isinstance(choice, str):
            raise refusals.uncallable_tool(choice.name)
        offered = [*map(_signature, request.tools), *map(signature_of, request.handoffs)]
        messages = read_messages(as_items(request.input), "TercelModel")
        asked = ChatRequest(
            [Message("system", system), *messages] if system else messages,
            [one.tool for one in offered],
            choice=_CHOICES.get(choice, "required"),
            only=None if choice in _CHOICES else choice,
            schema=None if output is None or output.is_plain_text() else output.json_schema(),
            max_tokens=settings.max_tokens,
            parallel=settings.parallel_tool_calls is not False,
        )
        return converted(achat(self.router, asked), partial(_response, offered))


def _signature(tool: sdk.Tool) -> Signature:
    if not isinstance(tool, sdk.FunctionTool):
        raise refusals.uncallable_tool(tool.name)
    if tool.qualified_name != tool.name:
        raise TercelConfigError(f'TercelModel cannot call "{tool.name}", which has a namespace.')
    known = getattr(tool.on_invoke_tool, "signature", None)  # That of a guarded tool.
    return known if isinstance(known, Signature) else signature_of(tool)


def _response(offered: list[Signature], decision: Decision) -> sdk.ModelResponse:
    signatures = {one.tool.name: one for one in offered}
    output: list[TResponseOutputItem] = [
        responses.ResponseFunctionToolCall(
            type="function_call",
            id=FAKE_RESPONSES_ID,
            call_id=call.id,
            name=call.name,
            arguments=as_json(signatures[call.name].complete(call.arguments)),
        )
        for call in decision.calls
    ]
    said = write_message(decision.text, is_cut=decision.truncated)
    cost = decision.usage
    usage = sdk.Usage(
        requests=1,
        input_tokens=cost.prompt_tokens,
        output_tokens=cost.completion_tokens,
        total_tokens=total_tokens(cost),
    )
    usage.input_tokens_details.cached_tokens = cost.cached_tokens
    return sdk.ModelResponse(output or [said], usage, None)


async def ask_model(model: sdk.Model, request: ModelRequest, streamed: bool) -> Writing:
    # By position and keyword as the SDK does, since a model may rename its parameters.
    *args, previous, conversation, prompt = vars(request).values()
    kwargs = {"previous_response_id": previous, "conversation_id": conversation}
    if not streamed:
        yield await model.get_response(*args, **kwargs, prompt=prompt)
        return
    events: Any = model.stream_response(*args, **kwargs, prompt=prompt)
    items, final = [], None
    try:
        async for event in events:
            if event.type == "response.output_text.delta":
                yield event.delta
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "response.completed":
                final = event.response
            elif event.type in _FAILURES:  # Only its cause is told: it holds the unchecked draft.
                cut = getattr(event, "response", None)
                cause = (cut.error or cut.incomplete_details) if cut else event.message
                raise sdk.ModelBehaviorError(f"The model's stream ended with {event.type}: {cause}")
    finally:
        if isinstance(events, AsyncGenerator):
            await events.aclose()
    if final is None:
        raise sdk.ModelBehaviorError("The model's stream ended without a response.")
    usage = sdk.Usage(requests=1, **(_counts(final.usage) if final.usage else {}))
    yield sdk.ModelResponse(final.output or items, usage, final.id)


def read_draft(response: sdk.ModelResponse) -> Draft[sdk.ModelResponse]:
    kinds = {item.type for item in response.output}
    if others := kinds - {"message", "function_call", "reasoning"}:
        raise refusals.hosted_tool(min(others))
    parts = [part for item in response.output if item.type == "message" for part in item.content]
    text = "".join(part.text if part.type == "output_text" else part.refusal for part in parts)
    return Draft(response, text, has_calls="function_call" in kinds)


def only_passed(text: str, response: sdk.ModelResponse, is_refusal: bool) -> sdk.ModelResponse:
    """`response` with `text` for all its words.

    Reasoning, citations and token odds would give the draft away. So would ids, by which a server
    finds its own copy.
    """
    messages = [item for item in response.output if item.type == "message"]
    is_refusal |= any(part.type == "refusal" for one in messages for part in one.content)
    is_cut = any(one.status == "incomplete" for one in messages)
    output: list[TResponseOutputItem] = [
        item.model_copy(update={"id": FAKE_RESPONSES_ID})
        for item in response.output
        if item.type == "function_call"
    ]
    if text:
        output.insert(0, write_message(text, is_cut=is_cut, refusal=is_refusal))
    return replace(response, output=output, response_id=None)
