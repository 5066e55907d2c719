"""OpenAI's Responses API. It runs no tool, and stores a response unless it is told not to."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Annotated, Literal

from fastapi import Query, Request, Response

from tercel.daemon._daemon import Daemon, daemon_of
from tercel.daemon._http import ApiError, Data, JsonReply, invalid_chat, openai_error
from tercel.daemon._job_response import JobResponse
from tercel.daemon._jobs import Job
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._items import (
    as_conversation,
    message_item,
    new_response_id,
    output_id,
    output_items,
    read_item,
    response_of,
    unsupported,
    with_text,
)
from tercel.daemon.openai._request import ClientTools, check_order, read_format
from tercel.daemon.openai._turn import Outcome, Step, take_step
from tercel.daemon.turns import check_history, check_items
from tercel.messages import Message, TextDelta
from tercel.storage import StoredResponse

router = wire.new_router()

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_UNSUPPORTED = {
    "background": "stream the response instead.",
    "conversation": 'send "previous_response_id" instead.',
    "prompt": 'send its text as "instructions".',
    "context_management": 'set "truncation" to auto instead.',
    "moderation": "give the agent guards instead.",
    "image": "the model writes only text.",
    "top_logprobs": 'the response has "tercel.confidence".',
}


@router.post("/responses", response_model=wire.ResponseObject, responses=wire.MAY_STREAM)
async def create_response(request: Request, body: wire.ResponseRequest) -> Response:
    """The next output of a conversation: an answer, or calls for the client to run."""
    _refuse_unsupported(body)
    daemon = daemon_of(request)
    begun = _in_progress(body, daemon.model)
    work = partial(_respond, daemon, body, begun)
    return JobResponse(daemon.jobs, work, frames=EventFrames(begun) if body.stream else None)


@router.get("/responses/{response_id}", response_model=wire.ResponseObject)
def get_response(request: Request, response_id: str, stream: bool = False) -> Response:
    """A stored response. It cannot be streamed again."""
    if stream:
        raise unsupported("stream", "is set for a stored response")
    return JsonReply(_stored(daemon_of(request), response_id).response)


@router.get("/responses/{response_id}/input_items", response_model=wire.ItemList)
def list_input_items(
    request: Request,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """A page of the items that a stored response was sent, as the guards left them."""
    daemon = daemon_of(request)
    found = map(_resolver(daemon), _stored(daemon, response_id).input)
    items = [*{item["id"]: item for item in found if item}.values()][:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise ApiError(404, "not_found", "the response has no such input item.", param="after")
    start = ids.index(after) + 1 if after else 0
    page = ids[start : start + limit] or [None]
    return JsonReply(
        {
            "object": "list",
            "data": items[start : start + limit],
            "first_id": page[0],
            "last_id": page[-1],
            "has_more": start + limit < len(items),
        }
    )


@router.delete("/responses/{response_id}", response_model=wire.DeletedResponse)
def delete_response(request: Request, response_id: str) -> Response:
    """Delete a stored response with all of its text. Those that continue it can still be read."""
    if not daemon_of(request).responses.delete(response_id):
        raise _not_found()
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


def _stored(daemon: Daemon, response_id: str) -> StoredResponse:
    if found := daemon.responses.get(response_id):
        return found
    raise _not_found()


def _not_found() -> ApiError:
    return ApiError(404, "not_found", "there is no such stored response.")


def _refuse_unsupported(body: wire.ResponseRequest) -> None:
    for name, hint in _UNSUPPORTED.items():
        if getattr(body, name):
            raise unsupported(name, "is set", hint)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "asks for logprobs", _UNSUPPORTED["top_logprobs"])
    for index, tool in enumerate(body.tools):
        if tool.type != "function":
            hint = "the daemon hosts no tools: offer a function, and run it yourself."
            raise unsupported(f"tools[{index}].type", f'is "{tool.type}"', hint)
        if not tool.name:
            raise invalid_chat(f'"tools[{index}].name" is missing.', param=f"tools[{index}].name")


def _in_progress(body: wire.ResponseRequest, model: str) -> Data:
    """The response before it has any output. Most of it repeats the request."""
    echoed = wire.ResponseSettings.model_fields.keys()
    return body.model_dump(include={*echoed}) | {
        "id": new_response_id(),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    }


def _respond(daemon: Daemon, body: wire.ResponseRequest, begun: Data, job: Job) -> Data:
    limits, resolve = daemon.limits, _resolver(daemon)
    tools, shape = (
        ClientTools(body.tools, limits),
        read_format(body.text.format, limits, "text.format"),
    )
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    check_items(given)
    read = (read_item(item, f"input[{index}]") for index, item in enumerate(given))
    items = [item for item in read if item]
    chain = _conversation(daemon, body.previous_response_id)
    # Instructions serve one response, and are not carried over from the earlier ones.
    messages = [Message("system", body.instructions)] if body.instructions else []
    first = len(messages)
    for earlier in chain:
        said = [*_resolved(earlier.input, resolve), *earlier.response["output"]]
        messages += as_conversation(said)[0]
    new, places = as_conversation(_resolved(items, resolve))
    checked = range(first, len(messages))
    check_history(messages := [*messages, *new], limits, "input")
    check_order(messages, "input")
    step = Step(
        messages=messages,
        checked=checked,
        tools=tools,
        choice=body.tool_choice,
        parallel=body.parallel_tool_calls,
        shape=shape,
        max_tokens=body.max_output_tokens,
        trims=body.truncation == "auto",
    )
    outcome = take_step(daemon, job, step)
    response = _finished(begun, outcome)
    if body.instructions:
        response["instructions"] = outcome.turn.history.texts[0] or None
    if body.store:
        name, previous = response["id"], chain[-1].id if chain else None
        kept = _as_checked(items, [checked.stop + place for place in places], outcome)
        root = chain[0].id if chain else name
        daemon.responses.add(StoredResponse(name, previous, root, time.time(), kept, response))
    job.accept()
    return response


def _conversation(daemon: Daemon, previous_id: str | None) -> list[StoredResponse]:
    if not previous_id:
        return []
    chain = daemon.responses.conversation(previous_id)
    # Going on without a part would hide it from the guards too, which may distrust what it held.
    if missing := chain[0].previous_id if chain else previous_id:
        raise ApiError(
            400,
            "previous_response_not_found",
            f'the response "{missing}" was deleted, or never stored.',
            'send the whole conversation as "input".',
            param="previous_response_id",
        )
    return chain


def _resolver(daemon: Daemon) -> Callable[[Data], Data | None]:
    """What gives an item itself, or the stored output that it refers to, if that is still there."""

    @cache
    def outputs(response_id: str | None) -> dict[str, Data]:
        found = response_id and daemon.responses.get(response_id)
        return {item["id"]: item for item in found.response["output"]} if found else {}

    def resolve(item: Data) -> Data | None:
        if item["type"] != "item_reference":
            return item
        output = outputs(response_of(item["id"])).get(item["id"])
        if output:  # It may be from before a restart.
            daemon.recent_replies.add(as_conversation([output])[0][0].content)
        return output

    return resolve


def _resolved(items: Sequence[Data], resolve: Callable[[Data], Data | None]) -> Iterator[Data]:
    for item in items:
        if (found := resolve(item)) is None:
            message = f'no stored response has the output item "{item["id"]}".'
            raise ApiError(404, "not_found", message, "send the item itself.", param="input")
        yield found


def _as_checked(items: Sequence[Data], places: Sequence[int], outcome: Outcome) -> list[Data]:
    """`items` as the orbitals left the messages at `places`, so that no blocked text is stored."""
    history = outcome.turn.history
    # What follows a request that was stopped has met no orbital.
    texts = dict.fromkeys(places, history.engine.atom.blocked_placeholder) | history.texts
    return [
        item
        if place in history.texts and place not in history.altered
        else with_text(item, partial(texts.pop, place, ""))
        for item, place in zip(items, places, strict=True)
    ]


def _finished(begun: Data, outcome: Outcome) -> Data:
    usage, reason = outcome.turn.usage, _INCOMPLETE.get(outcome.finish_reason)
    notes = outcome.notes()
    del notes["altered"]  # Its indexes are of messages, which this wire does not have.
    return begun | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "completed_at": None if reason else int(time.time()),
        "output": output_items(begun["id"], outcome),
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "tercel": notes,
    }


class EventFrames:
    """A response as typed events. Its text must start with all that was sent."""

    def __init__(self, begun: Data) -> None:
        self._begun = begun
        self._message = message_item(output_id("msg", begun["id"], 0), "assistant", "")
        self._count = self._sent_chars = 0

    def event(self, event: object) -> str:
        if not isinstance(event, TextDelta):
            return ""
        frames = self._start() + ("" if self._sent_chars else self._open(self._message, 0))
        self._sent_chars += len(event.text)
        return frames + self._about(self._message, 0, "delta", delta=event.text)

    def done(self, reply: Data) -> str:
        frames = self._start()
        for index, item in enumerate(reply["output"]):
            sent = 0 if index else self._sent_chars
            frames += "" if sent else self._open(item, index)
            holder, field = _text_in(item)
            if rest := holder[field][sent:]:
                frames += self._about(item, index, "delta", delta=rest)
            frames += self._about(item, index, "done", **{field: holder[field]})
            if holder is not item:
                frames += self._frame("response.content_part.done", **_at(item, index), part=holder)
            frames += self._frame("response.output_item.done", output_index=index, item=item)
        return frames + self._frame(f"response.{reply['status']}", response=reply)

    def error(self, error: ApiError) -> str:
        # The API documents the flat fields, but it is the nested ones that make its clients raise.
        fault = openai_error(error)["error"]
        flat = {name: fault[name] for name in ("code", "message", "param")}
        failed = {"status": "failed", "error": {"code": "server_error", "message": flat["message"]}}
        frames = self._start() + self._frame("error", **flat, error=fault)
        return frames + self._frame("response.failed", response=self._begun | failed)

    def _start(self) -> str:
        kinds = () if self._count else ("response.created", "response.in_progress")
        return "".join(self._frame(kind, response=self._begun) for kind in kinds)

    def _open(self, item: Data, index: int) -> str:
        holder, field = _text_in(item)
        nothing: Data = {field: ""} if holder is item else {"content": []}
        empty = item | nothing | {"status": "in_progress"}
        frames = self._frame("response.output_item.added", output_index=index, item=empty)
        if holder is not item:
            part = holder | {field: ""}
            frames += self._frame("response.content_part.added", **_at(item, index), part=part)
        return frames

    def _about(self, item: Data, index: int, stage: str, **fields: object) -> str:
        """An event on the text of `item`, which its kind names."""
        holder, _ = _text_in(item)
        kind = "function_call_arguments" if holder is item else holder["type"]
        more = {key: holder[key] for key in holder.keys() & {"logprobs", "name"}}
        return self._frame(f"response.{kind}.{stage}", **_at(item, index), **more, **fields)

    def _frame(self, kind: str, **fields: object) -> str:
        self._count += 1
        data = {"type": kind, "sequence_number": self._count - 1, **fields}
        return f"event: {kind}\n{wire.frame(data)}"


def _text_in(item: Data) -> tuple[Data, str]:
    """Where an output item's text is: in which object, and in which field."""
    if item["type"] == "function_call":
        return item, "arguments"
    (part,) = item["content"]
    return part, "refusal" if part["type"] == "refusal" else "text"


def _at(item: Data, index: int) -> Data:
    place = {"item_id": item["id"], "output_index": index}
    return place | ({"content_index": 0} if item["type"] == "message" else {})
