"""The framework's messages, read as tercel's."""

from __future__ import annotations

from collections.abc import Iterable

import agent_framework as af

from tercel.connectors._shared import read_role, refusals
from tercel.messages import Message, Role, ToolCall, new_call_id


def role_of(message: af.Message) -> Role:
    return "tool" if message.role == "tool" else read_role(message.role)


def text_of(contents: Iterable[af.Content], separator: str = "") -> str:
    return separator.join(one.text or "" for one in contents if one.type == "text")


def require_text(reader: refusals.Reader, contents: Iterable[af.Content]) -> None:
    if other := next((one.type for one in contents if one.type != "text"), None):
        raise refusals.unreadable(reader, other)


def contents_of(messages: Iterable[af.Message]) -> list[af.Content]:
    return [content for message in messages for content in message.contents]


def calls_in(contents: Iterable[af.Content]) -> list[af.Content]:
    return [content for content in contents if content.type == "function_call"]


def to_call(content: af.Content, call_id: str | None) -> ToolCall:
    arguments = dict(content.parse_arguments() or {})
    return ToolCall(content.name or "", arguments, call_id or new_call_id())


def read_messages(messages: Iterable[af.Message]) -> list[Message]:
    """The text, the calls and the results. Other parts are left out."""
    read: list[Message] = []
    for message in messages:
        role, contents = role_of(message), message.contents
        read += [
            Message("tool", str(one.result or ""), call_id=one.call_id)
            for one in contents
            if one.type == "function_result"
        ]
        text = text_of(contents, "\n")
        if calls := tuple(to_call(one, one.call_id) for one in calls_in(contents)):
            read.append(Message("assistant", text, calls=calls))
        elif text:
            read.append(Message(role, text))
    return read
