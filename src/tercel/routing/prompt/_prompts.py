"""The prompts. The one for calls is worked examples, then the tools, then the conversation.

What never changes comes first, so an engine reads the examples once, and the tools once for each
set of tools. The conversation is a transcript inside one user turn: given earlier turns as its own,
a model answers in prose as they did. A check is a question after that same transcript, so the
engine has all but the question in its cache.
"""

from __future__ import annotations

import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from importlib.resources import files
from itertools import chain, pairwise
from typing import Any

from tercel.backends import escape
from tercel.messages import Message, ToolCall
from tercel.routing._schema import Schema
from tercel.routing._syntax import Form, format_call, write_calls, write_value
from tercel.routing.english import split_name
from tercel.routing.ground import Passage, parameters_of
from tercel.routing.parse import parse_reply
from tercel.routing.prompt._signatures import describe
from tercel.tools import Tool

_EXTRACT = "Reply with one JSON value that fits this schema, filled in from the user's text."
_ANSWER = "You are a helpful assistant. Reply briefly, in plain words."
_ABILITIES = (
    " Your only functions are: {}. Never say that you did something unless a result shows it."
)
_STOPPED = Message("assistant", "(The user stopped this reply.)")
_FROM_RESULTS = "Reply to me in a sentence or two, going by that."
# Shown a schema that names no key, a small model replies with that schema, whatever it is told.
_ANY_OBJECT_EXAMPLE = (
    Message("user", "Which colour is grass, and how many legs has a crab?"),
    Message("assistant", '{"grass_colour": "green", "crab_legs": 10}'),
)
_UNKNOWN_CALL = ToolCall("the function")
_WINDOW_FOR_AN_EXAMPLE = 145
_MAX_NAMED_TOOLS = 16
_MAX_ECHO_CHARS = 300


@dataclass(frozen=True)
class Prompt:
    """Messages for a model, and the starts of them that other requests will share.

    The first `public` of those starts may be saved to the disk.
    """

    messages: tuple[Message, ...]
    stable: tuple[str, ...] = ()
    public: int = 0
    tools: tuple[Mapping[str, Any], ...] = ()
    max_tokens: int | None = None
    hidden_layer: float | None = None

    def then(self, reply: str, remark: str) -> Prompt:
        """The same conversation, after the model's `reply` and our `remark` on it."""
        turns = (Message("assistant", escape(reply)), Message("user", escape(remark)))
        return replace(self, messages=(*self.messages, *turns))


@dataclass(frozen=True)
class CallingPrompt:
    """`calls` asks for the calls that a conversation needs next."""

    calls: Prompt

    def asking(self, question: str, about: str = "") -> Prompt:
        """The same, with one of the questions of `examples.toml` in place of that."""
        return self._ending(self.calls.messages[-1].content + escape(_question(question, about)))

    @property
    def of_the_tools(self) -> CallingPrompt:
        """The same, with nothing after the list of tools."""
        return CallingPrompt(self._ending(self.calls.messages[-1].content.partition("\n\n")[0]))

    def saying(self, text: str, *, instead: bool = False) -> CallingPrompt:
        """The same, with `text` as the user's message after the last line, or `instead` of it."""
        content = self.calls.messages[-1].content
        content = content[: content.rfind("\n") + 1] if instead else f"{content}\n"
        return CallingPrompt(self._ending(content + escape(_transcript([Message("user", text)]))))

    def _ending(self, content: str) -> Prompt:
        return replace(self.calls, messages=(*self.calls.messages[:-1], Message("user", content)))


def calling_prompt(
    conversation: Sequence[Message],
    tools: Sequence[Tool],
    form: Form,
    private: bool = True,
    window: int | None = None,
    cases: Sequence[tuple[str, Sequence[ToolCall]]] = (),
) -> CallingPrompt:
    """The worked examples take under half of the context `window`, so a small one gets fewer.

    `cases` are the user's own requests with their calls, which come after the tools.
    """
    examples, instructions = _examples(form), _instructions(conversation)
    if window:
        examples = examples[: 1 + 2 * max(window // _WINDOW_FOR_AN_EXAMPLE - 1, 1)]
    listed = escape(_list_tools(tools, form))
    told = listed + escape("".join(f"{text}\n\n" for text in instructions))
    dated = told + _today(instructions, tools)
    turns = []
    for query, calls in cases:
        turns += [_transcript([Message("user", query)]), write_calls(calls, form)]
    first, *rest = map(escape, [*turns, _transcript(conversation)])
    texts = enumerate([dated + first, *rest])
    asked = (Message("assistant" if index % 2 else "user", text) for index, text in texts)
    stable = tuple(dict.fromkeys([examples[-2].content, told, dated]))
    return CallingPrompt(Prompt((*examples, *asked), stable, public=1 if private else 2))


def aside_prompt(name: str, text: str) -> Prompt:
    """One of the asides of `examples.toml`, for `text`."""
    aside = _worked()["asides"][name]
    turns = enumerate([*chain.from_iterable(aside["examples"]), escape(text)])
    messages = [Message("assistant" if index % 2 else "user", turn) for index, turn in turns]
    return Prompt((Message("system", aside["system"]), *messages), (messages[-3].content,), 1)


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
            untrusted=False,  # These two are ours, and a strict server refuses an unknown key.
            pending=(),
            calls=tuple(replace(c, arguments=_escaped(c.arguments)) for c in message.calls),
        )
        for message in conversation
    )
    return Prompt(tuple(messages), tools=tuple(_escaped(tool.to_dict()) for tool in tools))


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
    return "Functions:\n" + "\n".join(describe(tool, form) for tool in tools) + "\n\n"


def _today(instructions: Sequence[str], tools: Sequence[Tool]) -> str:
    """Today's date, if a tool takes a date and the instructions do not give it."""
    today = date.today()
    is_given = any(
        Passage("instructions", text, today).statements_of_today for text in instructions
    )
    is_needed = any(p.kind == "date" for tool in tools for p in parameters_of(tool))
    return f"Today is {today:%A}, {today}.\n\n" if is_needed and not is_given else ""


def _transcript(conversation: Sequence[Message]) -> str:
    """One line a message, so that no text can pass for another's turn."""
    lines = []
    for message, call in _with_calls(conversation):
        text = message.content.strip()
        text = write_value(text, "json") if len(text.splitlines()) > 1 else text
        if message.role == "tool":
            lines += [f"Called: {format_call(call)}", f"Result: {text}"]
        elif message.role != "system" and text:
            lines.append(f"{message.role.title()}: {text}")
    return "\n".join(lines)


def _question(name: str, about: str) -> str:
    return "\n\n" + str(_worked()["questions"][name]).format(about)


def _with_calls(conversation: Sequence[Message]) -> Iterator[tuple[Message, ToolCall]]:
    """Each message with the call that it answers. Clients reuse ids from turn to turn."""
    calls: dict[str, ToolCall] = {}
    for before, message in pairwise([_STOPPED, *conversation]):
        if before.role == message.role == "user":
            yield _STOPPED, _UNKNOWN_CALL  # Or the model would answer the earlier one.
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


@cache
def _worked() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("examples.toml").read_text("utf-8"))


@cache
def _examples(form: Form) -> tuple[Message, ...]:
    worked = _worked()
    tools = {
        name: Tool(name, own["description"], parameters=own["parameters"])
        for name, own in worked["tools"].items()
    }
    messages = [Message("system", worked["system"])]
    for example in worked["examples"]:
        asked, reply = example["said"], example["reply"]
        if "tools" in example:
            asked = _list_tools([tools[name] for name in example["tools"]], form) + asked
        if "question" in example:
            asked += _question(example["question"], example.get("about", ""))
        else:
            calls = parse_reply(reply, tools).calls
            reply = write_calls([ToolCall(call.name, call.arguments) for call in calls], form)
        messages += [Message("user", asked), Message("assistant", reply)]
    return tuple(messages)
