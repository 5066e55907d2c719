"""Reading a list of calls that the grammar is still writing. Its spacing is known exactly."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from tercel.routing._syntax import Form

_STRING = r'"(?:[^"\\]|\\.)*"'
_OPENING = {
    "python": re.compile(r"(?P<name>[^(]*)(?P<named>\()?"),
    "json": re.compile(r'(?:\{"name": "(?P<name>[^"]*)(?P<named>")?(?:, "arguments": \{)?)?'),
}
_KEY = {"python": re.compile(rf'({_STRING}|[^="]+)='), "json": re.compile(f"({_STRING}): ")}
_CLOSER = {"python": ")", "json": "}"}
_VALUE_PART = re.compile(rf'{_STRING}|".*|[\[\]{{}}(),]', re.DOTALL)


@dataclass
class Written:
    """One call, as far as it has been written.

    Attributes:
        named: `name` is whole.
        start: where `name` begins.
        spans: where each argument's value stands in the text; the last may be unfinished.
        next_key: the start of a further key, once a comma or a letter commits to one.
        end: where the call ends, once it has.
    """

    name: str
    named: bool
    start: int
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    next_key: str | None = None
    end: int | None = None


def read_progress(text: str, form: Form) -> tuple[list[Written], bool]:
    """The calls begun in `text`, and whether their list is closed."""
    calls: list[Written] = []
    position = 1
    while position <= len(text) and (opening := _OPENING[form].match(text, position)):
        call = Written(opening["name"] or "", bool(opening["named"]), opening.start("name"))
        calls.append(call)
        if call.named and text[opening.end() - 1] in "({":
            _read_arguments(call, text, opening.end(), form)
        if call.end is None or not text.startswith(",", call.end):
            break
        position = min(call.end + len(", "), len(text))
    return calls, bool(calls and calls[-1].end and text.startswith("]", calls[-1].end))


def _read_arguments(call: Written, text: str, position: int, form: Form) -> None:
    while not text.startswith(_CLOSER[form], position):
        key = _KEY[form].match(text, position)
        if not key:
            if call.spans or position < len(text):
                call.next_key = text[position:].lstrip('"').rstrip('":')
            return
        position = _value_end(text, key.end())
        call.spans[json.loads(key[1]) if key[1].startswith('"') else key[1]] = (key.end(), position)
        if position == len(text):
            return
        if text[position] == ",":
            position = min(position + len(", "), len(text))
    call.end = position + (1 if form == "python" else 2)


def _value_end(text: str, start: int) -> int:
    depth = 0
    for part in _VALUE_PART.finditer(text, start):
        if part[0] in "[{":
            depth += 1
        elif part[0] in "]}" and depth:
            depth -= 1
        elif part[0] in ",)}" and not depth:
            return part.start()
    return len(text)
