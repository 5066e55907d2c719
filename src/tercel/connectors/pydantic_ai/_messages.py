"""Pydantic AI's messages as tercel reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pydantic_ai.messages import (
    CachePoint,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextContent,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from tercel.connectors._shared import refusals
from tercel.messages import Message, ToolCall

Prompt = str | Sequence[UserContent]


def read_messages(history: Sequence[ModelMessage]) -> list[Message]:
    """The text and the calls of a conversation. Files and reasoning are left out."""
    return [message for one in history for message in _read_message(one)]


def to_call(part: ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_name, part.args_as_dict(), part.tool_call_id)


def text_of(prompt: Prompt) -> str:
    items = [item.content if isinstance(item, TextContent) else item for item in _items(prompt)]
    return "\n".join(item for item in items if isinstance(item, str))


def require_text(reader: refusals.Reader, prompts: Iterable[Prompt]) -> None:
    for item in (item for prompt in prompts for item in _items(prompt)):
        if not isinstance(item, str | TextContent | CachePoint):
            raise refusals.unreadable(reader, item.kind)


def user_prompts(history: Sequence[ModelMessage]) -> list[Prompt]:
    parts = (part for message in history for part in message.parts)
    return [part.content for part in parts if isinstance(part, UserPromptPart)]


def tail_start(history: Sequence[ModelMessage]) -> int:
    """Where the requests begin that no response has followed yet."""
    start = len(history)
    while start and isinstance(history[start - 1], ModelRequest):
        start -= 1
    return start


def _items(prompt: Prompt) -> Sequence[UserContent]:
    return [prompt] if isinstance(prompt, str) else prompt


def _read_message(message: ModelMessage) -> Iterator[Message]:
    if isinstance(message, ModelResponse):
        if message.text or message.tool_calls:
            calls = tuple(map(to_call, message.tool_calls))
            yield Message("assistant", message.text or "", calls=calls)
        return
    for part in message.parts:
        if isinstance(part, SystemPromptPart):
            yield Message("system", part.content)
        elif isinstance(part, UserPromptPart):
            yield Message("user", text_of(part.content))
        elif isinstance(part, ToolReturnPart):
            text = part.model_response_str(wrap_if_error=False)
            failed = part.outcome != "success"
            yield Message("tool", f"error: {text}" if failed else text, call_id=part.tool_call_id)
