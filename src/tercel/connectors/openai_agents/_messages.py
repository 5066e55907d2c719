"""The SDK's input items, read as tercel's messages."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from agents import ItemHelpers

from tercel.connectors._shared import read_role, refusals
from tercel.messages import Message, ToolCall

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
