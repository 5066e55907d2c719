"""Tools as the model sees them: Python signatures, or JSON Schemas."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from tercel.routing._schema import Schema, as_schema, branches, choices, members, resolve, type_of
from tercel.routing._syntax import Form, write_keyword, write_value
from tercel.routing.english import stems
from tercel.tools import Tool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_FORMATS = {"date": "YYYY-MM-DD", "time": "HH:MM", "date-time": "YYYY-MM-DDTHH:MM"}
_ARTICLE = re.compile(r"^(?:the|an?) |\.$", re.IGNORECASE)
_FILLER = stems("name value number specific specified given optional parameter use")
_MAX_REFERENCES = 64

_signatures: WeakKeyDictionary[Tool, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Walk:
    """The references that are being written out, and a count of all that have been.

    Types that share their parts can double in length with each level, so the count is bounded.
    """

    inside: tuple[str, ...] = ()
    written: Iterator[int] = field(default_factory=count)

    def enters(self, reference: str) -> bool:
        return reference not in self.inside and next(self.written) < _MAX_REFERENCES

    def within(self, reference: str) -> _Walk:
        return _Walk((*self.inside, reference), self.written)


def describe(tool: Tool, form: Form) -> str:
    if form == "json":
        return write_value(tool.to_dict(), form)
    if tool not in _signatures:
        _signatures[tool] = _signature(tool)
    return _signatures[tool]


def _signature(tool: Tool) -> str:
    root = tool.parameters
    walk = _Walk()
    parameters = [_parameter(*member, root, walk) for member in members(root)]
    # Every token is paid for, so a note that only repeats the signature's words is left out.
    said = _FILLER | stems(f"{tool.name} {tool.description} {' '.join(parameters)}")
    notes = [note for note in _notes(root, root, "", _Walk()) if not stems(note) <= said]
    lines = [" ".join(tool.description.split()), *notes]
    docstring = "\n    ".join(filter(None, lines))
    signature = f"def {tool.name}({', '.join(parameters)}):"
    return f'{signature}\n    """{docstring}"""' if docstring else signature


def _parameter(name: str, schema: Schema, required: bool, root: Schema, walk: _Walk) -> str:
    text = f"{write_keyword(name)}: {_annotation(schema, root, walk)}"
    return text if required else f"{text} = {write_value(schema.get('default'), 'python')}"


def _annotation(schema: Schema, root: Schema, walk: _Walk) -> str:
    if isinstance(reference := schema.get("$ref"), str):
        if not walk.enters(reference):
            return "dict"
        return _annotation(resolve(reference, root), root, walk.within(reference))
    if options := branches(schema):
        return " | ".join(dict.fromkeys(_annotation(option, root, walk) for option in options))
    if values := choices(schema):
        return f"Literal{write_value(values, 'python')}"
    kind = type_of(schema)
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items")]
        inner = ", ".join(_annotation(as_schema(item), root, walk) for item in items)
        return "list" if inner == "Any" else f"list[{inner}]"
    if kind == "object":
        if fields := members(schema):
            pairs = (f'"{name}": {_annotation(node, root, walk)}' for name, node, _ in fields)
            return f"{{{', '.join(pairs)}}}"
        inner = _annotation(as_schema(schema.get("additionalProperties")), root, walk)
        return "dict" if inner == "Any" else f"dict[str, {inner}]"
    return _TYPES.get(kind or "", "Any")


def _notes(schema: Schema, root: Schema, path: str, walk: _Walk) -> list[str]:
    """One line for each parameter, nested ones too, that has more to say than its type."""
    if isinstance(reference := schema.get("$ref"), str):
        if not walk.enters(reference):
            return []
        return _notes(resolve(reference, root), root, path, walk.within(reference))
    notes = []
    for inner in branches(schema) or ([as_schema(schema["items"])] if "items" in schema else []):
        notes += _notes(inner, root, path, walk)
    for name, node, _ in members(schema):
        formats = (_FORMATS.get(option.get("format", "")) for option in branches(node) or [node])
        if words := " ".join(filter(None, [node.get("description"), *formats])).split():
            notes.append(f"{path}{name}: {_ARTICLE.sub('', ' '.join(words))}")
        notes += _notes(node, root, f"{path}{name}.", walk)
    return list(dict.fromkeys(notes))
