"""The prompt: worked examples, then the tools, then the conversation.

What never changes comes first, so an engine reads the examples once, and the tools once for each
set of tools. Only the system, user and assistant roles are used, strictly in turn, because those
are all that every chat template has.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tercel.backends import Backend, Request
from tercel.backends._control import escape
from tercel.messages import Message, ToolCall
from tercel.routing._schema import Schema
from tercel.routing._signatures import describe
from tercel.routing._syntax import Form, write_calls, write_value
from tercel.routing._words import split_name
from tercel.tools import Tool

_SYSTEM = (
    "Reply with the list of function calls that the request needs. "
    "Use only values that the request gives. If no function fits, reply with []."
)
_EXTRACT = "Reply with one JSON value that fits this schema, filled in from the user's text."
_ANSWER = "You are a helpful assistant. Reply briefly, in plain words."
_ABILITIES = (
    " Your only functions are: {}. Never say that you did something unless a result shows it."
)
_MAX_NAMED_TOOLS = 16
_TOOLS = "Functions:\n"
_REQUEST = "\n\nRequest: "


@dataclass(frozen=True)
class Prompt:
    """Messages for a model, and the starts of them that other requests will share."""

    messages: tuple[Message, ...]
    stable: tuple[str, ...] = ()
    tools: tuple[Tool, ...] = ()

    def then(self, reply: str, remark: str) -> Prompt:
        """The same conversation, after the model's `reply` and our `remark` on it."""
        turns = (Message("assistant", escape(reply)), Message("user", escape(remark)))
        return replace(self, messages=(*self.messages, *turns))

    def request(self, backend: Backend, **fields: Any) -> Request:
        request = Request(
            max_tokens=backend.max_output_tokens,
            messages=self.messages,
            stop=backend.profile.stop,
            tools=tuple(_escaped(tool.to_dict()) for tool in self.tools),
            **fields,
        )
        if self.tools or not backend.capabilities.raw:
            return request
        prompt = backend.render(self.messages)
        ends = (start + len(text) for text in self.stable if (start := prompt.find(text)) >= 0)
        return replace(request, prompt=prompt, prefixes=tuple(prompt[:end] for end in ends))


def calling_prompt(conversation: Sequence[Message], tools: Sequence[Tool], form: Form) -> Prompt:
    """Ask for the calls that `conversation` needs next."""
    examples = _examples(form)
    head = escape("\n\n".join([*_instructions(conversation), _list_tools(tools, form)]))
    turns = _turns(conversation, form, _REQUEST.lstrip())
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user"))
    turns[0] = Message("user", f"{head}\n\n{turns[0].content}")
    messages = (Message("system", _SYSTEM), *examples, *turns)
    return Prompt(_alternate(messages), (examples[-2].content, head + _REQUEST.rstrip()))


def plain_prompt(conversation: Sequence[Message], form: Form, system: str = "") -> Prompt:
    """The conversation with no tools and no examples."""
    text = escape("\n\n".join(filter(None, [system, *_instructions(conversation)])))
    opening = [Message("system", text)] if text else []
    return Prompt(_alternate([*opening, *_turns(conversation, form)]))


def answering_prompt(conversation: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
    """Ask for prose. The model is told of the tools, so that it can speak of them."""
    system = _ANSWER
    if tools:
        listed = (split_name(tool.name) for tool in tools[:_MAX_NAMED_TOOLS])
        system += _ABILITIES.format(", ".join(listed))
    prompt = plain_prompt(conversation, "python", system)
    return replace(prompt, stable=(prompt.messages[0].content,))


def native_prompt(conversation: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
    """The conversation as it is, for a server that lays out the tools by itself."""
    messages = (
        replace(
            message,
            content=escape(message.content),
            calls=tuple(replace(c, arguments=_escaped(c.arguments)) for c in message.calls),
        )
        for message in conversation
    )
    return Prompt(tuple(messages), tools=tuple(tools))


def extracting_prompt(conversation: Sequence[Message], schema: Schema) -> Prompt:
    system = f"{_EXTRACT}\n{write_value(schema, 'json')}"
    prompt = plain_prompt(conversation, "json", system)
    return replace(prompt, stable=(prompt.messages[0].content,))


def _escaped(data: dict[str, Any]) -> dict[str, Any]:
    escaped: dict[str, Any] = json.loads(escape(write_value(data, "json")))
    return escaped


def _instructions(conversation: Sequence[Message]) -> list[str]:
    return [m.content for m in conversation if m.role == "system" and m.content]


def _list_tools(tools: Sequence[Tool], form: Form) -> str:
    return _TOOLS + "\n".join(describe(tool, form) for tool in tools)


def _turns(conversation: Sequence[Message], form: Form, label: str = "") -> list[Message]:
    names: dict[str, str] = {}
    turns = []
    for message in conversation:
        names |= {call.id: call.name for call in message.calls}  # Clients reuse ids across turns.
        if message.role == "tool":
            name = names.get(message.call_id or "", "the function")
            turns.append(Message("user", escape(f"Result of {name}: {message.content}")))
        elif message.role != "system":
            text = write_calls(message.calls, form) if message.calls else message.content
            turns.append(Message(message.role, escape(label * (message.role == "user") + text)))
    return turns


def _alternate(messages: Sequence[Message]) -> tuple[Message, ...]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role:
            merged[-1] = Message(message.role, f"{merged[-1].content}\n{message.content}")
        else:
            merged.append(message)
    return tuple(merged)


def _example_tool(name: str, description: str, required: int, /, **properties: Any) -> Tool:
    parameters = {"type": "object", "properties": properties, "required": [*properties][:required]}
    return Tool.from_schema({"name": name, "description": description, "parameters": parameters})


@cache
def _examples(form: Form) -> tuple[Message, ...]:
    text, whole, number = {"type": "string"}, {"type": "integer"}, {"type": "number"}
    mode = {"enum": ["drip", "spray"], "default": "drip"}
    seeds = _example_tool("order_seeds", "Order seeds.", 2, plant=text, packets=whole, note=text)
    water = _example_tool("water_bed", "Water a flower bed.", 2, bed=text, litres=number, mode=mode)
    prune = _example_tool("book_pruning", "Book a tree surgeon.", 1, tree=text)
    ferry = _example_tool(
        "next_ferry", "Find the next ferry.", 2, origin=text, to=text, cars=whole, bikes=whole
    )
    dialogue: list[tuple[list[Tool], str, list[ToolCall]]] = [
        (
            [seeds, water, prune],
            "Give the north and south beds 2.5 and 4 litres.",
            [
                ToolCall(water.name, {"bed": "north", "litres": 2.5}),
                ToolCall(water.name, {"bed": "south", "litres": 4}),
            ],
        ),
        ([], "Which soil do roses like?", []),
        (
            [],
            "Get the old oak pruned, and I need three packets of sweet basil.",
            [
                ToolCall(prune.name, {"tree": "old oak"}),
                ToolCall(seeds.name, {"plant": "sweet basil", "packets": 3}),
            ],
        ),
        (
            [ferry],
            "When can I sail to Mull from Oban with 2 bikes?",
            [ToolCall(ferry.name, {"origin": "Oban", "to": "Mull", "bikes": 2})],
        ),
    ]
    messages = []
    for tools, request, calls in dialogue:
        head = _list_tools(tools, form) + _REQUEST if tools else _REQUEST.lstrip()
        messages += [
            Message("user", head + request),
            Message("assistant", write_calls(calls, form)),
        ]
    return tuple(messages)
