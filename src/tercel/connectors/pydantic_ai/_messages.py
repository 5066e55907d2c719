"""Pydantic AI's messages and tools as tercel reads them, and the other way round."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pydantic_ai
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

from tercel.connectors import _refusals as refusals
from tercel.messages import Message, ToolCall
from tercel.tools import Tool, as_tool

Prompt = str | Sequence[UserContent]

_KEY = "tercel"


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


def offer(tool: Tool, function: Callable[..., Awaitable[Any]]) -> pydantic_ai.Tool[Any]:
    """One of the atom's tools."""
    offered: pydantic_ai.Tool[Any] = pydantic_ai.Tool.from_schema(
        function,
        tool.name,
        tool.description,
        tool.to_dict()["parameters"],
        takes_ctx=True,
    )
    # The router uses these, and a schema has no room for them.
    offered.metadata = {_KEY: {"examples": list(tool.examples), "side_effects": tool.side_effects}}
    return offered


def describe(tool: pydantic_ai.ToolDefinition) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate but not run."""
    schema = tool.parameters_json_schema
    plain = as_tool({"name": tool.name, "description": tool.description, "parameters": schema})
    traits = (tool.metadata or {}).get(_KEY)
    return _with(plain, tuple(traits["examples"]), traits["side_effects"]) if traits else plain


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _with(tool: Tool, examples: tuple[str, ...], side_effects: bool) -> Tool:
    return replace(tool, examples=examples, side_effects=side_effects)
