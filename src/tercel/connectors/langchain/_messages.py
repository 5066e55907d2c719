"""LangChain's messages, calls and tools in tercel's terms, and the other way round."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.messages import ToolCall as NativeCall
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import BaseTool
from pydantic import SkipValidation

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import read_role
from tercel.errors import TercelConfigError
from tercel.guards import as_json
from tercel.messages import Message, Role, ToolCall, new_call_id
from tercel.tools import Tool


class AtomTool(BaseTool):
    """Shows one of the atom's tools to the model. Only the guards' middleware can run it."""

    source: SkipValidation[Any]

    @classmethod
    def of(cls, tool: Tool) -> AtomTool:
        schema = tool.to_dict()["parameters"]
        return cls(name=tool.name, description=tool.description, args_schema=schema, source=tool)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise TercelConfigError(f'"{self.name}" was called round its guards.')


def role_of(message: BaseMessage) -> Role:
    if isinstance(message, AIMessage):
        return "assistant"
    if isinstance(message, ToolMessage):
        return "tool"
    if isinstance(message, SystemMessage):
        return "system"
    return read_role(message.role) if isinstance(message, ChatMessage) else "user"


def text_of(message: BaseMessage) -> str:
    """The words of a message. The model's come in pieces; anyone else's parts are paragraphs."""
    if isinstance(message, AIMessage) or isinstance(message.content, str):
        return str(message.text)
    parts = [part for part in message.content if _kind_of(part) == "text"]
    return "\n".join(part if isinstance(part, str) else part["text"] for part in parts)


def require_text(reader: refusals.Reader, messages: Iterable[BaseMessage]) -> None:
    for message in messages:
        for kind in () if isinstance(message.content, str) else map(_kind_of, message.content):
            if kind != "text":
                raise refusals.unreadable(reader, kind)


def _kind_of(part: str | Mapping[str, Any]) -> str:
    if isinstance(part, str):
        return "text"
    kind = str(part.get("type", "unknown"))
    return "unknown" if kind == "text" and not isinstance(part.get("text"), str) else kind


def read_messages(messages: Iterable[BaseMessage]) -> list[Message]:
    return [
        Message(
            role_of(one),
            text_of(one),
            calls=tuple(map(to_call, one.tool_calls)) if isinstance(one, AIMessage) else (),
            call_id=one.tool_call_id if isinstance(one, ToolMessage) else None,
        )
        for one in messages
    ]


def to_call(call: NativeCall) -> ToolCall:
    return ToolCall(call["name"], call["args"], call["id"] or new_call_id())


def from_call(call: ToolCall) -> NativeCall:
    return tool_call(name=call.name, args=call.arguments, id=call.id)


def last_step(messages: Iterable[BaseMessage]) -> tuple[AIMessage, list[ToolMessage]]:
    """The model's last message, empty if there is none, and the results that follow it."""
    made, results = AIMessage(""), list[ToolMessage]()
    for message in messages:
        if isinstance(message, AIMessage):
            made, results = message, []
        elif isinstance(message, ToolMessage):
            results.append(message)
    return made, results


def last_chunk(message: AIMessage, text: str = "") -> ChatGenerationChunk:
    """The end of a stream: the rest of its `text`, and all else that `message` holds."""
    calls = [
        tool_call_chunk(name=call["name"], args=as_json(call["args"]), id=call["id"], index=index)
        for index, call in enumerate(message.tool_calls)
    ]
    chunk = AIMessageChunk(
        content=text,
        id=message.id,
        tool_call_chunks=calls,
        usage_metadata=message.usage_metadata,
        response_metadata=message.response_metadata,
        chunk_position="last",
    )
    return ChatGenerationChunk(message=chunk)
