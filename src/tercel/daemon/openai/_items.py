"""The items of the Responses API: the conversation that they stand for, and their stream.

An output item's id holds that of its response, so an `item_reference` needs no index.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import replace

from tercel.daemon._http import ApiError, Data, invalid_chat
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._step import Outcome
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_OUTPUT_ID = re.compile(r"(?:msg|fc)_([0-9a-f]{32})\d+")
_ONLY_TEXT = "the daemon reads text, function calls and their outputs."


def output_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def response_of(item_id: str) -> str | None:
    """The id of the response that would have this output item."""
    return f"resp_{match[1]}" if (match := _OUTPUT_ID.fullmatch(item_id)) else None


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
