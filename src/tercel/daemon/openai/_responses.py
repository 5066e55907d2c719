"""OpenAI's Responses API. It runs no tool, and stores a response unless it is told not to.

An output item's id holds that of its response, so an `item_reference` needs no index.
"""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Literal

from fastapi import Query, Response

from tercel.daemon._daemon import Daemon, TheDaemon
from tercel.daemon._http import ApiError, Data, JsonReply, check_count, invalid_chat
from tercel.daemon._jobs import Job, JobResponse
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._step import Outcome, Step
from tercel.daemon.turns import MAX_MESSAGES
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta
from tercel.storage import StoredResponse

router = wire.new_router()

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_NOT_FOUND = "there is no such stored response."
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_OUTPUT_ID = re.compile(r"(?:msg|fc)_([0-9a-f]{32})\d+")
_ONLY_TEXT = "the daemon reads text, function calls and their outputs."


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
    frames = EventFrames(begun) if body.stream else None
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
        "output": output_items(begun["id"], outcome),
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
    def outputs(response_id: str) -> dict[str, Data]:
        found = daemon.responses.get(response_id)
        return {item["id"]: item for item in found.response["output"]} if found else {}

    def resolve(item: Data) -> Data | None:
        if item["type"] != "item_reference":
            return item
        match = _OUTPUT_ID.fullmatch(item["id"])
        output = outputs(f"resp_{match[1]}").get(item["id"]) if match else None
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
            item = message_item(item["id"], item["role"], texts.pop(place, ""))
        elif is_altered and item["type"] == "function_call_output":
            item = item | {"output": texts.pop(place, "")}
        yield item


def output_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def output_items(response_id: str, outcome: Outcome) -> list[Data]:
    """The words, unless there are only calls, and then the calls."""
    items = []
    if outcome.text or not outcome.calls:
        item = message_item(output_id("msg", response_id, 0), "assistant", outcome.text)
        if outcome.is_refusal:
            item["content"] = [{"type": "refusal", "refusal": outcome.text}]
        items.append(item | ({"status": "incomplete"} if outcome.finish_reason == "length" else {}))
    for index, call in enumerate(outcome.calls, len(items)):
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        fields = {"call_id": call.id, "name": call.name, "arguments": arguments}
        items.append(_item(output_id("fc", response_id, index), "function_call", **fields))
    return items


def message_item(item_id: str, role: str, text: str) -> Data:
    part: Data = {"type": "input_text", "text": text}
    if role == "assistant":
        part |= {"type": "output_text", "annotations": [], "logprobs": []}
    return _item(item_id, "message", role=role, content=[part])


def read_item(given: Data, param: str) -> Data | None:
    """A client's item as it is stored and listed; `None` for another model's reasoning."""
    name = secrets.token_hex(12)  # A client's own ids may repeat, and a list is paged by them.
    match given.get("type") or ("message" if "role" in given else "item_reference"):
        case "message":
            if given.get("role") not in _ROLES:
                raise _invalid(f"{param}.role", f"must be one of {', '.join(_ROLES)}.")
            text = _read_text(given.get("content"), f"{param}.content")
            return message_item(f"msg_{name}", given["role"], text)
        case "function_call":
            fields = {key: _string(given, key, param) for key in ("call_id", "name")}
            item = _item(f"fc_{name}", "function_call", **fields, arguments="")
            if given.get("arguments") is not None:
                item["arguments"] = _string(given, "arguments", param, may_be_empty=True)
            try:
                _as_message(item)
            except TercelConfigError:
                raise _invalid(f"{param}.arguments", "must be a JSON object, as text.") from None
            return item
        case "function_call_output":
            call_id = _string(given, "call_id", param)
            output = _read_text(given.get("output"), f"{param}.output")
            return _item(f"fco_{name}", "function_call_output", call_id=call_id, output=output)
        case "item_reference":
            return {"type": "item_reference", "id": _string(given, "id", param)}
        case "reasoning":
            return None
        case kind:
            raise unsupported(f"{param}.type", f"is {json.dumps(kind)}", _ONLY_TEXT)


def unsupported(param: str, fault: str, hint: str | None = None) -> ApiError:
    message = f'"{param}" {fault}, which is not supported.'
    return ApiError(400, "unsupported_parameter", message, hint, param=param)


def as_conversation(items: Iterable[Data]) -> tuple[list[Message], list[int]]:
    """The messages, and each item's index among them. An assistant's items in a row are one."""
    messages: list[Message] = []
    places = []
    for message in map(_as_message, items):
        if messages and messages[-1].role == message.role == "assistant":
            last = messages.pop()
            text = "\n".join(filter(None, (last.content, message.content)))
            message = replace(last, content=text, calls=last.calls + message.calls)
        places.append(len(messages))
        messages.append(message)
    return messages, places


def _item(item_id: str, kind: str, **fields: object) -> Data:
    return {"id": item_id, "type": kind, "status": "completed", **fields}


def _as_message(item: Data) -> Message:
    if item["type"] == "function_call":
        call = item | {"id": item["call_id"]}
        return Message.from_dict({"role": "assistant", "tool_calls": [call]})
    if item["type"] == "function_call_output":
        return Message("tool", item["output"], call_id=item["call_id"])
    return Message.from_dict({"role": item["role"], "content": _read_text(item["content"], "")})


def _read_text(content: object, param: str) -> str:
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise _invalid(param, "must be text, or a list of parts.")
    texts = []
    for index, part in enumerate(content):
        place, kind = f"{param}[{index}]", part.get("type")
        if not isinstance(kind, str) or kind not in _TEXT_FIELDS:
            raise unsupported(f"{place}.type", f"is {json.dumps(kind)}", _ONLY_TEXT)
        texts.append(_string(part, _TEXT_FIELDS[kind], place, may_be_empty=True))
    return "\n".join(texts)


def _string(given: Data, key: str, param: str, *, may_be_empty: bool = False) -> str:
    if isinstance(value := given.get(key), str) and (value or may_be_empty):
        return value
    raise _invalid(f"{param}.{key}", "is missing, or is not text.")


def _invalid(param: str, fault: str) -> ApiError:
    return invalid_chat(f'"{param}" {fault}', param=param)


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
        return frames + self._text_event(self._message, 0, "delta", delta=event.text)

    def done(self, reply: Data) -> str:
        frames = self._start()
        for index, item in enumerate(reply["output"]):
            sent = 0 if index else self._sent_chars
            frames += "" if sent else self._open(item, index)
            holder, field = _text_in(item)
            if rest := holder[field][sent:]:
                frames += self._text_event(item, index, "delta", delta=rest)
            frames += self._text_event(item, index, "done", **{field: holder[field]})
            if holder is not item:
                frames += self._frame("response.content_part.done", **_at(item, index), part=holder)
            frames += self._frame("response.output_item.done", output_index=index, item=item)
        return frames + self._frame(f"response.{reply['status']}", response=reply)

    def error(self, error: ApiError) -> str:
        # The API documents the flat fields, but it is the nested ones that make its clients raise.
        fault = error.for_openai()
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

    def _text_event(self, item: Data, index: int, stage: str, **fields: object) -> str:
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
