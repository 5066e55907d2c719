"""The framework's messages and tools as tercel reads them, and the other way round."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import agent_framework as af

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import read_role
from tercel.connectors.maf._internals import schema_of
from tercel.messages import Message, Role, ToolCall, new_call_id
from tercel.tools import Tool, as_tool

# Where the guard leaves the function that carries out the call that it has checked.
PERFORM = "tercel_perform"
_Perform = Callable[[Mapping[str, Any]], Awaitable[str]]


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


class AtomTool(af.FunctionTool):
    """One of an atom's tools. It runs only behind that atom's guards."""

    def __init__(self, source: Tool) -> None:
        super().__init__(
            name=source.name,
            description=source.description,
            input_model=source.to_dict()["parameters"],
            func=_call,
        )
        self._source = source

    @property
    def source(self) -> Tool:
        return self._source


async def _call(_tercel_context: af.FunctionInvocationContext, **_: Any) -> str:
    """The context arrives by keyword, so its name must be no argument's."""
    perform: _Perform | None = _tercel_context.metadata.get(PERFORM)
    if perform is None:
        raise af.MiddlewareFailure(
            f'tool "{_tercel_context.function.name}" belongs to an atom, '
            "and runs only in the agent that the atom built."
        )
    return await perform(_tercel_context.kwargs)


def describe(tool: af.FunctionTool) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate."""
    if isinstance(tool, AtomTool):
        return tool.source
    schema = {"name": tool.name, "description": tool.description, "parameters": schema_of(tool)}
    return as_tool(schema)
