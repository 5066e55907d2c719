"""OpenAI's Responses API. It runs no tool, and stores a response unless it is told not to."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Annotated, Literal

from fastapi import Query, Response

from tercel.daemon._daemon import Daemon, TheDaemon
from tercel.daemon._http import ApiError, Data, JsonReply, invalid_chat
from tercel.daemon._jobs import Job, JobResponse
from tercel.daemon.openai import _items
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._items import as_conversation, unsupported
from tercel.daemon.openai._step import Step
from tercel.daemon.turns import MAX_MESSAGES, check_count
from tercel.messages import Message
from tercel.storage import StoredResponse

router = wire.new_router()

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_NOT_FOUND = "there is no such stored response."


@router.post("/responses", response_model=wire.ResponseObject, responses=wire.MAY_STREAM)
async def create_response(daemon: TheDaemon, body: wire.ResponseRequest) -> Response:
    """The next output of a conversation: an answer, or calls for the client to run."""
    _refuse_unsupported(body)
    # The response before it has any output. Most of it repeats the request.
    begun: Data = body.model_dump(include={*wire.ResponseSettings.model_fields}) | {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": daemon.model,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    }
    frames = _items.EventFrames(begun) if body.stream else None
    return JobResponse(daemon.jobs, partial(_respond, daemon, body, begun), frames=frames)


@router.get("/responses/{response_id}", response_model=wire.ResponseObject)
def get_response(daemon: TheDaemon, response_id: str, stream: bool = False) -> Response:
    """A stored response. It cannot be streamed again."""
    if stream:
        raise unsupported("stream", "is set for a stored response")
    return JsonReply(_stored(daemon, response_id).response)


@router.get("/responses/{response_id}/input_items", response_model=wire.ItemList)
def list_input_items(
    daemon: TheDaemon,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """A page of the items that a stored response was sent, as the guards left them."""
    found = map(_resolver(daemon), _stored(daemon, response_id).input)
    items = [*{item["id"]: item for item in found if item}.values()][:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise ApiError(404, "not_found", "the response has no such input item.", param="after")
    start = ids.index(after) + 1 if after else 0
    page = ids[start : start + limit] or [None]
    place = {"first_id": page[0], "last_id": page[-1], "has_more": start + limit < len(items)}
    return JsonReply({"object": "list", "data": items[start : start + limit], **place})


@router.delete("/responses/{response_id}", response_model=wire.DeletedResponse)
def delete_response(daemon: TheDaemon, response_id: str) -> Response:
    """Delete a stored response with all of its text. Those that continue it can still be read."""
    if not daemon.responses.delete(response_id):
        raise ApiError(404, "not_found", _NOT_FOUND)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


def _stored(daemon: Daemon, response_id: str) -> StoredResponse:
    if found := daemon.responses.get(response_id):
        return found
    raise ApiError(404, "not_found", _NOT_FOUND)


def _refuse_unsupported(body: wire.ResponseRequest) -> None:
    for name, hint in body.refusals():
        raise unsupported(name, "is set", hint)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "asks for logprobs", 'the response has "tercel.confidence".')
    for index, tool in enumerate(body.tools):
        if tool.type != "function":
            hint = "the daemon hosts no tools: offer a function, and run it yourself."
            raise unsupported(f"tools[{index}].type", f'is "{tool.type}"', hint)
        if not tool.name:
            raise invalid_chat(f'"tools[{index}].name" is missing.', param=f"tools[{index}].name")


def _respond(daemon: Daemon, body: wire.ResponseRequest, begun: Data, job: Job) -> Data:
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    check_count("input", given, "items", MAX_MESSAGES)
    resolve = _resolver(daemon)
    read = (_items.read_item(item, f"input[{index}]") for index, item in enumerate(given))
    items = [item for item in read if item]
    chain = _conversation(daemon, body.previous_response_id)
    # Instructions serve one response, and are not carried over from the earlier ones.
    messages = [Message("system", body.instructions)] if body.instructions else []
    first = len(messages)
    for earlier in chain:
        said = [*_resolved(earlier.input, resolve), *earlier.response["output"]]
        messages += as_conversation(said)[0]
    new, places = as_conversation(_resolved(items, resolve))
    step = Step(
        daemon,
        job,
        params=("input", "text.format"),
        messages=[*messages, *new],
        checked=range(first, len(messages)),
        functions=body.tools,
        choice=body.tool_choice,
        parallel=body.parallel_tool_calls,
        format=body.text.format,
        max_tokens=body.max_output_tokens,
        trims=body.truncation == "auto",
    )
    outcome = step.take()
    usage, reason = step.usage, _INCOMPLETE.get(outcome.finish_reason)
    response: Data = begun | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "completed_at": None if reason else int(time.time()),
        "output": _items.output_items(begun["id"], outcome),
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "tercel": step.notes(outcome),
    }
    if body.instructions:
        response["instructions"] = step.turn.history.texts[0] or None
    if body.store:
        name, previous = response["id"], chain[-1].id if chain else None
        kept = list(_as_checked(items, [len(messages) + place for place in places], step))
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
        message = f'the response "{missing}" was deleted, or never stored.'
        hint, param = 'send the whole conversation as "input".', "previous_response_id"
        raise ApiError(400, "previous_response_not_found", message, hint, param=param)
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
        output = outputs(_items.response_of(item["id"])).get(item["id"])
        if output:  # It may be from before a restart.
            daemon.note_reply(as_conversation([output])[0][0].content)
        return output

    return resolve


def _resolved(items: Sequence[Data], resolve: Callable[[Data], Data | None]) -> Iterator[Data]:
    for item in items:
        if (found := resolve(item)) is None:
            message = f'no stored response has the output item "{item["id"]}".'
            raise ApiError(404, "not_found", message, "send the item itself.", param="input")
        yield found


def _as_checked(items: Sequence[Data], places: Sequence[int], step: Step) -> Iterator[Data]:
    """`items` as the orbitals left the messages at `places`, so that no blocked text is stored."""
    history = step.turn.history
    # What follows a request that was stopped has met no orbital.
    texts = dict.fromkeys(places, history.engine.atom.blocked_placeholder) | history.texts
    for item, place in zip(items, places, strict=True):
        is_altered = place not in history.texts or place in history.altered
        if is_altered and item["type"] == "message":
            item = _items.message_item(item["id"], item["role"], texts.pop(place, ""))
        elif is_altered and item["type"] == "function_call_output":
            item = item | {"output": texts.pop(place, "")}
        yield item
