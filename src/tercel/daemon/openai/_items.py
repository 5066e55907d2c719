"""The items of the Responses API, and the conversation that they stand for.

An output item's id holds that of its response, so an `item_reference` needs no index.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tercel.daemon._http import ApiError, Data, invalid_chat
from tercel.daemon.openai._turn import Outcome
from tercel.errors import TercelConfigError
from tercel.messages import Message

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_OUTPUT_ID = re.compile(r"(?:msg|fc)_([0-9a-f]{32})\d+")
_ONLY_TEXT = "the daemon reads text, function calls and their outputs."


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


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
    runs: list[list[Message]] = []
    places = []
    for message in map(_as_message, items):
        if not (runs and runs[-1][0].role == message.role == "assistant"):
            runs.append([])
        runs[-1].append(message)
        places.append(len(runs) - 1)
    return [_joined(run) for run in runs], places


def with_text(item: Data, text_of: Callable[[], str]) -> Data:
    """`item` with another text, if it is one that has any."""
    if item["type"] == "message":
        return message_item(item["id"], item["role"], text_of())
    return item | {"output": text_of()} if item["type"] == "function_call_output" else item


def _item(item_id: str, kind: str, **fields: object) -> Data:
    return {"id": item_id, "type": kind, "status": "completed", **fields}


def _as_message(item: Data) -> Message:
    if item["type"] == "function_call":
        call = item | {"id": item["call_id"]}
        return Message.from_dict({"role": "assistant", "tool_calls": [call]})
    if item["type"] == "function_call_output":
        return Message("tool", item["output"], call_id=item["call_id"])
    return Message.from_dict({"role": item["role"], "content": _read_text(item["content"], "")})


def _joined(run: Sequence[Message]) -> Message:
    text = "\n".join(one.content for one in run if one.content)
    return replace(run[0], content=text, calls=tuple(call for one in run for call in one.calls))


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
