"""The prompt: worked examples, then the tools, then the conversation.

What never changes comes first, so an engine reads the examples once, and the tools once for each
set of tools. Only the system, user and assistant roles are used, strictly in turn, because those
are all that every chat template has.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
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
_FROM_RESULTS = "Reply to me in a sentence or two, going by that."
_GO_ON = "With that result, do what is left of the request: "
# Shown a schema that names no key, a small model replies with that schema, whatever it is told.
_ANY_OBJECT_EXAMPLE = (
    Message("user", "Which colour is grass, and how many legs has a crab?"),
    Message("assistant", '{"grass_colour": "green", "crab_legs": 10}'),
)
_UNKNOWN_CALL = ToolCall("the function")
_MAX_NAMED_TOOLS = 16
_MAX_ECHO_CHARS = 300
_TOOLS = "Functions:\n"
_REQUEST = "\n\nRequest: "


@dataclass(frozen=True)
class Prompt:
    """Messages for a model, and the starts of them that other requests will share.

    The first `public` of those starts may be saved to the disk.
    """

    messages: tuple[Message, ...]
    stable: tuple[str, ...] = ()
    public: int = 0
    tools: tuple[Tool, ...] = ()
    max_tokens: int | None = None

    def then(self, reply: str, remark: str) -> Prompt:
        """The same conversation, after the model's `reply` and our `remark` on it."""
        turns = (Message("assistant", escape(reply)), Message("user", escape(remark)))
        return replace(self, messages=(*self.messages, *turns))

    def request(self, backend: Backend, **fields: Any) -> Request:
        request = Request(
            max_tokens=min(self.max_tokens or backend.max_output_tokens, backend.max_output_tokens),
            messages=self.messages,
            stop=backend.profile.stop,
            tools=tuple(_escaped(tool.to_dict()) for tool in self.tools),
            **fields,
        )
        if self.tools or not backend.capabilities.raw:
            return request
        prompt = backend.render(self.messages)
        starts = {
            prompt[: start + len(text)]: index >= self.public
            for index, text in enumerate(self.stable)
            if (start := prompt.find(text)) >= 0
        }
        private = tuple(start for start, is_private in starts.items() if is_private)
        return replace(request, prompt=prompt, prefixes=tuple(starts), private=private)


def calling_prompt(
    conversation: Sequence[Message], tools: Sequence[Tool], form: Form, private: bool = True
) -> Prompt:
    """Ask for the calls that `conversation` needs next."""
    examples = _examples(form)
    head = escape("\n\n".join([*_instructions(conversation), _list_tools(tools, form)]))
    turns = _turns(conversation, form)
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user"))
    turns[0] = Message("user", f"{head}\n\n{turns[0].content}")
    messages = (Message("system", _SYSTEM), *examples, *turns)
    stable = (examples[-2].content, head + _REQUEST.rstrip())
    return Prompt(_alternate(messages), stable, public=1 if private else 2)


def answering_prompt(
    conversation: Sequence[Message], tools: Sequence[Tool], private: bool
) -> Prompt:
    """Ask for prose. With no results to go on, the model is told what the tools could do."""
    system = _ANSWER
    if conversation[-1].role == "tool":
        conversation = [*conversation, Message("user", _FROM_RESULTS)]
    elif tools:
        listed = (split_name(tool.name) for tool in tools[:_MAX_NAMED_TOOLS])
        system += _ABILITIES.format(", ".join(listed))
    return replace(_plain_prompt(conversation, system), public=0 if private else 1)


def native_prompt(conversation: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
    """The conversation as it is, for a server that lays out the tools by itself."""
    messages = (
        replace(
            message,
            content=escape(message.content),
            untrusted=False,  # The mark is ours; a strict server refuses a key it does not know.
            calls=tuple(replace(c, arguments=_escaped(c.arguments)) for c in message.calls),
        )
        for message in conversation
    )
    return Prompt(tuple(messages), tools=tuple(tools))


def extracting_prompt(conversation: Sequence[Message], schema: Schema) -> Prompt:
    system = f"{_EXTRACT}\n{write_value(schema, 'json')}"
    if schema.get("additionalProperties") is True and not schema.get("properties"):
        conversation = [*_ANY_OBJECT_EXAMPLE, *conversation]
    return _plain_prompt(conversation, system)


def _plain_prompt(conversation: Sequence[Message], system: str) -> Prompt:
    """The conversation with no call in it: a small model that sees one writes another."""
    system = escape("\n\n".join([system, *_instructions(conversation)]))
    turns = [Message("system", system)]
    for message, call in _with_calls(conversation):
        if message.role == "tool":
            values = ", ".join(map(str, call.arguments.values()))[:_MAX_ECHO_CHARS]
            about = f" ({values})" if values else ""
            turns.append(
                Message("user", escape(f"Result of {call.name}{about}: {message.content}"))
            )
        elif message.role != "system" and message.content:
            turns.append(Message(message.role, escape(message.content)))
    return Prompt(_alternate(turns), (system,))


def _escaped(data: dict[str, Any]) -> dict[str, Any]:
    escaped: dict[str, Any] = json.loads(escape(write_value(data, "json")))
    return escaped


def _instructions(conversation: Sequence[Message]) -> list[str]:
    return [m.content for m in conversation if m.role == "system" and m.content]


def _list_tools(tools: Sequence[Tool], form: Form) -> str:
    return _TOOLS + "\n".join(describe(tool, form) for tool in tools)


def _turns(conversation: Sequence[Message], form: Form) -> list[Message]:
    turns, request = [], ""
    for message, call in _with_calls(conversation):
        if message.role == "tool":
            turns.append(Message("user", f"Result of {call.name}: {message.content}"))
        elif message.role == "user":
            request = message.content
            turns.append(Message("user", _REQUEST.lstrip() + request))
        elif message.role == "assistant":
            text = write_calls(message.calls, form) if message.calls else message.content
            turns.append(Message("assistant", text))
    if conversation[-1].role == "tool":
        turns.append(Message("user", _GO_ON + request[-_MAX_ECHO_CHARS:]))
    return [Message(turn.role, escape(turn.content)) for turn in turns]


def _with_calls(conversation: Sequence[Message]) -> Iterator[tuple[Message, ToolCall]]:
    """Each message with the call that it answers. Clients reuse ids from turn to turn."""
    calls: dict[str, ToolCall] = {}
    for message in conversation:
        calls |= {call.id: call for call in message.calls}
        yield message, calls.get(message.call_id or "", _UNKNOWN_CALL)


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
