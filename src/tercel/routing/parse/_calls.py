"""Each model family's control markers, and its syntax for calls.

| Syntax  | Example                                                          |
|---------|------------------------------------------------------------------|
| JSON    | `{"name": "f", "arguments": {"x": "a"}}`, in any list or wrapper |
| Python  | `f(x="a")`, or a list                                            |
| Gemma   | `call:f{x:<escape>a<escape>}`                                    |
| Mistral | `f[ARGS]{"x": "a"}`                                              |
| XML     | `<function=f><parameter=x>a</parameter></function>`              |
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tercel.errors import CallError
from tercel.routing.parse._values import (
    Reader,
    bad_syntax,
    excerpt,
    join_surrogates,
    put,
    truncated,
)

XML_FUNCTION = "<function="
GEMMA_PREFIX = "call:"
THINK_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
}
_CALL_TAGS = {
    "<tool_call>": "</tool_call>",
    "<tool_calls>": "</tool_calls>",
    "<function_call>": "</function_call>",
    "<|tool_call>": "<tool_call|>",
    "<|tool_call|>": "<|/tool_call|>",
    "<|tool_calls|>": "<|/tool_calls|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<start_function_call>": "<end_function_call>",
    "[TOOL_CALLS]": "[/TOOL_CALLS]",
}
CALL_STARTS = (*_CALL_TAGS, "<|python_tag|>", XML_FUNCTION)
# The start of another turn, a tool's result included, ends this one too.
TURN_ENDS = (
    *("<|im_end|>", "<|im_start|>", "<|endoftext|>", "<tool_response>"),  # ChatML
    *("<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_of_text|>"),  # Llama
    *("<|end|>", "<|assistant|>", "<|user|>", "<|system|>", "<|tool_response|>"),  # Phi
    *("<end_of_turn>", "<start_of_turn>", "<eos>", "<start_function_response>"),  # Gemma 3
    *("<turn|>", "<|turn>", "<|tool_response>"),  # Gemma 4
    *("</s>", "[INST]", "[TOOL_RESULTS]"),  # Mistral
    *("<|start_of_role|>", "<|tool_response_start|>"),  # Granite and LFM2
)
MARKERS = (*CALL_STARTS, *_CALL_TAGS.values(), *THINK_TAGS, *THINK_TAGS.values(), *TURN_ENDS)
MARKER = re.compile("|".join(map(re.escape, MARKERS)))
LONGEST_MARKER = max(map(len, MARKERS))
_BEGINNINGS = frozenset(tag[:length] for tag in MARKERS for length in range(1, len(tag)))

NAME = re.compile(r"""[^\s()\[\]{}<>"'`,;=\ud800-\udfff]++""")
FENCE = re.compile(r"```(?:[ \t]++(?=[\w-]++\r?\n))?[\w-]*+")
_NEXT_CALL = re.compile(rf"[\[{{]|{NAME.pattern}(?:[({{]|\[ARGS\])")
_MORE_MEMBERS = re.compile(r"""["']|\w++\s*+=""")
_CALL_ID = re.compile(r"\w*+")

_XML_NAME = re.compile(r"[^<>\n\ud800-\udfff]++")
_PARAMETER = "<parameter="
_FUNCTION_ENDS = ("</function>", "</tool_call>")
# Only a closing tag that another tag follows ends the value; any other is part of it.
_PARAMETER_END = re.compile(r"</parameter>(?=\s*+(?:<parameter=|</function>|</tool_call>))")

NAME_KEYS = ("name", "tool", "tool_name", "function")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
WRAPPER_KEYS = ("tool_calls", "calls", "tool_call", "function_call", "function")
# Any other key beside the name may be a misplaced argument, which must not be lost in silence.
CALL_KEYS = {*NAME_KEYS, *ARGUMENT_KEYS, "id", "call_id", "type", "index", "thought", "reasoning"}
_SHAPE = 'write it as {"name": "...", "arguments": {...}}'


@dataclass(frozen=True)
class RawCall:
    """A call as the model wrote it. The name may be unknown, and nothing is coerced.

    `arguments` is a dict unless the model wrote something else in its place. `positional` holds
    the values of a Python-form call that have no keyword.
    """

    name: str
    arguments: Any
    positional: tuple[Any, ...] = ()


def ends_in_marker(text: str, start: int) -> bool:
    """Whether the text from `start` to its end is the beginning of a marker."""
    return text[start : start + LONGEST_MARKER] in _BEGINNINGS


@dataclass
class CallReader(Reader):
    """Reads calls where calls are known to be. `names` are the registered tools."""

    names: Collection[str]

    def tagged_calls(self) -> list[RawCall]:
        """Read the calls after an opening marker. The closing marker is not required."""
        self.skip_space()
        is_fenced = self.match(FENCE)
        calls = self.calls()
        while True:
            self.skip_separator()
            if not self.peek(MARKER) and self.ends_within(*_CALL_TAGS.values()):
                self.position = len(self.text)
            if not calls or not self._sees_another_call():
                break
            calls += self.calls()
        if is_fenced:
            self.take("```")
        return calls

    def calls(self) -> list[RawCall]:
        """Read one call or one list of calls."""
        if self.take(XML_FUNCTION):
            return [self._xml_call()]
        if self.take("["):
            return [call for _ in self.items("]") for call in self._single()]
        return self._single()

    def skip_separator(self) -> None:
        """Step over what lies between two calls that no list holds."""
        separator = next(filter(self.take, ",;"), None)
        self.skip_space()
        if separator == "," and self.at_end:
            raise truncated()
        if separator == "," and self.peek(_MORE_MEMBERS):
            raise bad_syntax(f"it is closed too early, before {excerpt(self.text, self.position)}")

    def begins_name(self, beginning: str) -> bool:
        return any(name.startswith(beginning) for name in self.names)

    def _sees_another_call(self) -> bool:
        if (word := self.peek(NAME)) and word.end() == len(self.text):
            return self.begins_name(word[0])
        return bool(self.peek(_NEXT_CALL) and not self.peek(MARKER))

    def _single(self) -> list[RawCall]:
        if self.sees("{"):
            return [json_call(item) for item in unwrap(self.value())]
        if not (name := self.match(NAME)):
            raise self.unexpected("the name of a tool", XML_FUNCTION, "```")
        if self.take("("):
            return [self._python_call(name)]
        if self.take("[CALL_ID]"):
            self.match(_CALL_ID)
        if not self.take("[ARGS]"):
            if not self.sees("{"):
                raise self.unexpected(f"the arguments of {excerpt(name)}", "[ARGS]", "[CALL_ID]")
            name = _named(name.removeprefix(GEMMA_PREFIX))
        return [RawCall(name, _arguments(self.value()))]

    def _python_call(self, name: str) -> RawCall:
        arguments: dict[str, Any] = {}
        positional = []
        for _ in self.items(")"):
            start = self.position
            if (keyword := self.key()) is not None and (self.take("=") or self.take(":")):
                put(arguments, keyword, self.value())
                continue
            if self.at_end:
                raise truncated()
            self.position = start
            positional.append(self.value())
            if arguments:
                raise bad_syntax("an argument has no name; write each one as name=value")
        return RawCall(name, arguments, tuple(positional))

    def _xml_call(self) -> RawCall:
        """Read on from `<function=`. The values stay text: only the tool knows their types."""
        name = _named(self._xml_name())
        arguments: dict[str, Any] = self.value() if self.sees("{") else {}
        whole = self.text[self.position - 1] == "}"
        while self.take(_PARAMETER):
            put(arguments, self._xml_name(), self._xml_value())
        if not any(map(self.take, _FUNCTION_ENDS)) and not (whole and self.at_end):
            raise self.unexpected("'</function>'", _PARAMETER, *_FUNCTION_ENDS)
        return RawCall(name, arguments)

    def _xml_name(self) -> str:
        if not (name := self.match(_XML_NAME)):
            raise self.unexpected("a name")
        self.expect(">")
        return name.strip().strip("\"'")

    def _xml_value(self) -> str:
        end = _PARAMETER_END.search(self.text, self.position)
        if end is None and not self.text.rstrip().endswith(_FUNCTION_ENDS):
            raise truncated()
        if end is None or f"\n{_PARAMETER}" in (value := self.text[self.position : end.start()]):
            raise bad_syntax("a <parameter> has no </parameter>")
        self.position = end.end()
        return join_surrogates(value.removeprefix("\n").removesuffix("\n"))


def unwrap(value: Any) -> list[Any]:
    """The items of a JSON value, without the lists and wrappers that models put calls in."""
    if isinstance(value, list):
        return [call for item in value for call in unwrap(item)]
    if isinstance(value, dict) and value.keys().isdisjoint(ARGUMENT_KEYS):
        for key in WRAPPER_KEYS:
            if isinstance(value.get(key), list | dict) and name_in(value) is None:
                return unwrap(value[key])
    return [value]


def name_in(item: Any) -> str | None:
    names = map(item.get, NAME_KEYS) if isinstance(item, dict) else ()
    return next((name for name in names if isinstance(name, str)), None)


def json_call(item: Any) -> RawCall:
    name = _named(name_in(item), f"; {_SHAPE}")
    parts: dict[str, Any] = {}
    for key, value in item.items():
        if key in ARGUMENT_KEYS:
            put(parts, "arguments", _arguments(value))
        elif key in NAME_KEYS:
            put(parts, "name", value)
        elif key not in CALL_KEYS:
            raise bad_syntax(f"{excerpt(key)} is outside the arguments; {_SHAPE}")
    return RawCall(name, parts.get("arguments", {}))


def _named(name: str | None, advice: str = "") -> str:
    if not name:
        raise bad_syntax(f"it names no tool{advice}")
    return name


def _arguments(value: Any) -> Any:
    """Undo the ways of writing no arguments, and of writing them as a string of JSON."""
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return {}
    if not isinstance(value, str) or not (reader := Reader(value.rstrip(), 0)).sees("{"):
        return value
    try:
        arguments = reader.value()
    except CallError as error:
        if error.code == "E_TRUNCATED":  # The string ended, not the reply.
            raise bad_syntax("the arguments are not a complete JSON object") from None
        raise
    if not reader.at_end:
        raise reader.unexpected("the end of the arguments")
    return arguments
