"""Read calls where calls are known to be, in the syntax of any model family.

| Syntax  | Example                                                 |
|---------|---------------------------------------------------------|
| JSON    | `{"name": "f", "arguments": {"x": "a"}}`, or a list     |
| Python  | `f(x="a")`, or a list                                   |
| Gemma   | `call:f{x:<escape>a<escape>}`                           |
| Mistral | `f[ARGS]{"x": "a"}`                                     |
| XML     | `<function=f><parameter=x>a</parameter></function>`     |
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from tercel.routing.parse._envelopes import read_arguments, read_calls
from tercel.routing.parse._faults import bad_syntax, excerpt, truncated
from tercel.routing.parse._markers import MARKER, XML_FUNCTION, Marker, unfinished_marker
from tercel.routing.parse._reader import Reader, put
from tercel.routing.parse._strings import join_surrogates
from tercel.routing.parse._types import RawCall

NAME = re.compile(r"""[^\s()\[\]{}<>"'`,;=\ud800-\udfff]++""")
FENCE = re.compile(r"```(\w*+)")
GEMMA_PREFIX = "call:"

_NEXT_CALL = re.compile(rf"[\[{{]|{NAME.pattern}(?:[({{]|\[ARGS\])")
_MORE_MEMBERS = re.compile(r"""["']|\w++\s*+=""")
_CALL_ID = re.compile(r"\w*+")

_XML_NAME = re.compile(r"[^<>\n\ud800-\udfff]++")
_PARAMETER = "<parameter="
_FUNCTION_ENDS = ("</function>", "</tool_call>")
# Only a closing tag that another tag follows ends the value; any other is part of it.
_PARAMETER_END = re.compile(r"</parameter>(?=\s*+(?:<parameter=|</function>|</tool_call>))")


def read_tagged(reader: Reader, names: Collection[str]) -> list[RawCall]:
    """Read the calls after an opening marker. The closing marker is not required."""
    reader.skip_space()
    fenced = reader.match(FENCE)
    calls = read_item(reader)
    while True:
        skip_separator(reader)
        if Marker.CALL_END in unfinished_marker(reader.text, reader.position):
            reader.position = len(reader.text)
        if not calls or not _sees_another_call(reader, names):
            break
        calls += read_item(reader)
    if fenced:
        reader.take("```")
    return calls


def read_item(reader: Reader) -> list[RawCall]:
    """Read one call or one list of calls."""
    if reader.take(XML_FUNCTION):
        return [read_xml_call(reader)]
    if reader.take("["):
        return [call for _ in reader.items("]") for call in _read_single(reader)]
    return _read_single(reader)


def skip_separator(reader: Reader) -> None:
    """Step over what lies between two calls that no list holds."""
    if not reader.take(","):
        reader.take(";")
        reader.skip_space()
        return
    reader.skip_space()
    if reader.at_end:
        raise truncated()
    if reader.peek(_MORE_MEMBERS):
        raise bad_syntax(f"it is closed too early, before {excerpt(reader.text, reader.position)}")


def read_xml_call(reader: Reader) -> RawCall:
    """Read on from `<function=`. The values stay text: only the tool knows their types."""
    name = _tool_name(_read_xml_name(reader))
    arguments: dict[str, Any] = reader.value() if reader.sees("{") else {}
    whole = reader.text[reader.position - 1] == "}"
    while reader.take(_PARAMETER):
        put(arguments, _read_xml_name(reader), _read_xml_value(reader))
    if not any(map(reader.take, _FUNCTION_ENDS)) and not (whole and reader.at_end):
        raise reader.unexpected("'</function>'", _PARAMETER, *_FUNCTION_ENDS)
    return RawCall(name, arguments)


def _sees_another_call(reader: Reader, names: Collection[str]) -> bool:
    if reader.peek(MARKER):
        return False
    word = reader.peek(NAME)
    if word and word.end() == len(reader.text):
        return any(name.startswith(word[0]) for name in names)
    return reader.peek(_NEXT_CALL) is not None


def _read_single(reader: Reader) -> list[RawCall]:
    if reader.sees("{"):
        return read_calls(reader.value())
    found = reader.match(NAME)
    if found is None:
        raise reader.unexpected("the name of a tool", XML_FUNCTION, "```")
    name = found[0]
    if reader.take("("):
        return [_read_python_call(reader, name)]
    if reader.take("[CALL_ID]"):
        reader.match(_CALL_ID)
    if not reader.take("[ARGS]"):
        if not reader.sees("{"):
            raise reader.unexpected(f"the arguments of {excerpt(name)}", "[ARGS]", "[CALL_ID]")
        name = _tool_name(name.removeprefix(GEMMA_PREFIX))
    return [RawCall(name, read_arguments(reader.value()))]


def _tool_name(name: str) -> str:
    if not name:
        raise bad_syntax("it names no tool")
    return name


def _read_python_call(reader: Reader, name: str) -> RawCall:
    arguments: dict[str, Any] = {}
    positional: list[Any] = []
    for _ in reader.items(")"):
        keyword = _read_keyword(reader)
        value = reader.value()
        if keyword is not None:
            put(arguments, keyword, value)
        elif arguments:
            raise bad_syntax("an argument has no name; write each one as name=value")
        else:
            positional.append(value)
    return RawCall(name, arguments, tuple(positional))


def _read_keyword(reader: Reader) -> str | None:
    start = reader.position
    key = reader.key()
    if key is not None and (reader.take("=") or reader.take(":")):
        return key
    if reader.at_end:
        raise truncated()
    reader.position = start
    return None


def _read_xml_name(reader: Reader) -> str:
    name = reader.match(_XML_NAME)
    if name is None:
        raise reader.unexpected("a name")
    reader.expect(">")
    return name[0].strip().strip("\"'")


def _read_xml_value(reader: Reader) -> str:
    text, start = reader.text, reader.position
    end = _PARAMETER_END.search(text, start)
    if end is None and not text.rstrip().endswith(_FUNCTION_ENDS):
        raise truncated()
    if end is None or f"\n{_PARAMETER}" in text[start : end.start()]:
        raise bad_syntax("a <parameter> has no </parameter>")
    reader.position = end.end()
    return join_surrogates(text[start : end.start()].removeprefix("\n").removesuffix("\n"))
