"""Grammars under which a malformed call cannot be written.

A grammar fixes shape only: names, key order, types, choices and every space. Bounds and patterns
are checked after decoding. Engines fail on large ones, and a bound enforced token by token turns
a value that is out of range into a different value that is not.

Rule bodies are written in the syntax that Lark (for llguidance) and GBNF (for llama.cpp) share.
Punctuation always stands in literals of its own, because llguidance's lexer does not backtrack.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tercel.routing._schema import (
    Schema,
    as_schema,
    branches,
    choices,
    extras,
    is_scattered,
    members,
    resolve,
    shape_only,
    type_of,
)
from tercel.routing._syntax import Form, write_keyword, write_value
from tercel.tools import Tool

_COMMA = '", "'
_HEX = "[0-9a-fA-F]"
# Numbers are bounded to keep them finite, but far out: at its bound a number is silently cut.
_WHOLE = '"-"? ("0" | [1-9] [0-9]{0,99})'
_FRACTION = '("." [0-9]{1,40})?'
_ORDINARY = f'{_WHOLE} {_FRACTION} ([eE] ("+"? [0-9]{{1,2}} | "-" [0-9]{{1,3}}))?'
_HUGE = f'"-"? [0-9] {_FRACTION} [eE] "+"? ([12] [0-9] [0-9] | "30" [0-7])'
# llama.cpp refuses a grammar with long counted repeats.
_MAX_COUNTED_REPEATS = 64
_DAY = '[0-9]{4} "-" [01] [0-9] "-" [0-3] [0-9]'
_CLOCK = (
    '[0-2] [0-9] ":" [0-5] [0-9] (":" [0-5] [0-9] ("." [0-9]{1,6})?)? '
    '("Z" | [+-] [0-2] [0-9] ":" [0-5] [0-9])?'
)
_ESCAPE = (
    rf'"\\" (["\\/bfnrt] | "u" ([0-9a-cA-Ce-fE-F] {_HEX}{{3}} | [dD] [0-7] {_HEX}{{2}} '
    rf'| [dD] [89abAB] {_HEX}{{2}} "\\u" [dD] [c-fC-F] {_HEX}{{2}}))'
)
_TERMINALS = {
    "STRING": rf'"\"" ([^"\\\x00-\x1F] | {_ESCAPE})* "\""',
    "INTEGER": _WHOLE,
    "NUMBER": f"{_ORDINARY} | {_HUGE}",
    "KEYWORD": "[A-Za-z_] [A-Za-z0-9_]*",
    "DATE": rf'"\"" {_DAY} "\""',
    "TIME": rf'"\"" {_CLOCK} "\""',
    "DATETIME": rf'"\"" {_DAY} [T ] {_CLOCK} "\""',
}
_FORMATS = {"date": "DATE", "time": "TIME", "date-time": "DATETIME"}
_LITERAL_OR_CLASS = re.compile(r'"(?:[^"\\]|\\.)*"|(\[(?:[^\]\\]|\\.)*\])')


def _class_to_regex(match: re.Match[str]) -> str:
    return "/" + match[1].replace("/", r"\/") + "/" if match[1] else match[0]


_LARK_TERMINALS = "".join(
    f"{name}: {_LITERAL_OR_CLASS.sub(_class_to_regex, body)}\n" for name, body in _TERMINALS.items()
)


@dataclass(frozen=True)
class Grammar:
    """Named rules, of which `root` is the whole reply."""

    rules: tuple[tuple[str, str], ...]

    @property
    def lark(self) -> str:
        rules = "".join(f"{name}: {body}\n" for name, body in self.rules)
        return f"start: root\n{rules}{_LARK_TERMINALS}"

    @property
    def gbnf(self) -> str:
        return "".join(f"{name} ::= {body}\n" for name, body in (*self.rules, *_TERMINALS.items()))


@dataclass(frozen=True)
class Constraint:
    """What a reply may be, in each of the terms that a backend might understand."""

    grammar: Grammar
    schema: Schema


@lru_cache(maxsize=64)
def calls_constraint(
    tools: tuple[Tool, ...], form: Form, max_calls: int, allow_none: bool, may_lack: bool
) -> Constraint:
    """With `may_lack`, any argument may be null. A model that cannot say so makes a value up."""
    if may_lack:
        tools = tuple(map(_with_unknowns, tools))
    definitions: dict[str, Any] = {}
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"enum": [tool.name]},
                "arguments": shape_only(tool.parameters, tool.parameters, definitions, f"t{index}"),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, tool in enumerate(tools)
    ]
    schema = {
        "type": "array",
        "items": {"anyOf": calls},
        "minItems": 0 if allow_none else 1,
        "maxItems": max_calls,
    }
    grammar = calls_grammar(tools, form, max_calls, allow_none=allow_none)
    return Constraint(grammar, _with(schema, definitions))


def value_constraint(schema: Schema) -> Constraint:
    definitions: dict[str, Any] = {}
    shape = shape_only(schema, schema, definitions, "v")
    return Constraint(value_grammar(schema), _with(shape, definitions))


def _with_unknowns(tool: Tool) -> Tool:
    own = tool.parameters["properties"].items()
    nullable = {name: {"anyOf": [schema, {"type": "null"}]} for name, schema in own}
    return Tool(tool.name, parameters={**tool.parameters, "properties": nullable})


def _with(schema: Schema, definitions: dict[str, Any]) -> Schema:
    return {**schema, "$defs": definitions} if definitions else schema


def calls_grammar(
    tools: Sequence[Tool], form: Form, max_calls: int, *, allow_none: bool = False
) -> Grammar:
    """A list of calls to `tools`; with `allow_none`, the empty list too."""
    builder = _Builder(form)
    call = builder.rule(_either(builder.call(tool) for tool in tools))
    more = "*" if max_calls > _MAX_COUNTED_REPEATS else f"{{0,{max_calls - 1}}}"
    calls = call if max_calls == 1 else f"{call} ({_COMMA} {call}){more}"
    return builder.finish(f'"[" ({calls}){"?" if allow_none else ""} "]"')


def value_grammar(schema: Schema) -> Grammar:
    """One JSON value of the shape that `schema` describes."""
    builder = _Builder("json")
    return builder.finish(builder.value(schema, schema))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def _json_key(name: str | None) -> str:
    """The key `name`, or with `None` any key, up to where its value starts."""
    key = "STRING" if name is None else _literal(write_value(name, "json"))
    return f'{key} ": "'


def _python_key(name: str | None) -> str:
    key = "(KEYWORD | STRING)" if name is None else _literal(write_keyword(name))
    return f'{key} "="'


def _repeated(item: str) -> str:
    return f"({item} ({_COMMA} {item})*)"


class _Builder:
    def __init__(self, form: Form) -> None:
        self._form = form
        self._rules: dict[str, str] = {}
        self._references: dict[tuple[int, str], str] = {}

    def finish(self, root: str) -> Grammar:
        return Grammar((("root", root), *self._rules.items()))

    def rule(self, body: str) -> str:
        name = f"r{len(self._rules)}"
        self._rules[name] = body
        return name

    def call(self, tool: Tool) -> str:
        schema = tool.parameters
        if self._form == "python":
            pairs = self._pairs(schema, schema, _python_key, is_open=False)
            return self.rule(f'{_literal(tool.name + "(")} {pairs} ")"')
        pairs = self._pairs(schema, schema, _json_key, is_open=False)
        opening = f'{{"name": {write_value(tool.name, "json")}, "arguments": {{'
        return self.rule(f'{_literal(opening)} {pairs} "}}" "}}"')

    def value(self, schema: Schema, root: Schema) -> str:
        if is_scattered(schema):
            schema = {"type": "object"}
        if isinstance(reference := schema.get("$ref"), str):
            return self._reference(reference, root)
        if options := branches(schema):
            return _either(self.value(option, root) for option in options)
        if values := choices(schema):
            return self._constants(values)
        match type_of(schema):
            case "string":
                return _FORMATS.get(schema.get("format", ""), "STRING")
            case "integer":
                return "INTEGER"
            case "number":
                return "NUMBER"
            case "boolean":
                return self._constants([True, False])
            case "null":
                return self._constants([None])
            case "array":
                return self._array(schema, root)
            case "object":
                pairs = self._pairs(schema, root, _json_key, is_open=True)
                return self.rule(f'"{{" {pairs} "}}"')
        return self._anything()

    def _constants(self, values: Iterable[object]) -> str:
        return _either(map(self._constant, values))

    def _constant(self, value: object) -> str:
        comma = f" {_COMMA} "
        if isinstance(value, list):
            return f'"[" {comma.join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            pairs = (f"{_json_key(key)} {self._constant(item)}" for key, item in value.items())
            return f'"{{" {comma.join(pairs)} "}}"'
        return _literal(write_value(value, self._form))

    def _reference(self, reference: str, root: Schema) -> str:
        key = (id(root), reference)
        if key not in self._references:
            # Named before it is built, so that a recursive type finds itself.
            name = self._references[key] = self.rule("")
            self._rules[name] = self.value(resolve(reference, root), root)
        return self._references[key]

    def _anything(self) -> str:
        if "anything" not in self._rules:
            member = 'STRING ": " anything'
            self._rules["anything"] = (
                f"STRING | NUMBER | {self._constants([True, False, None])} "
                f'| "[" {_repeated("anything")}? "]" | "{{" {_repeated(member)}? "}}"'
            )
        return "anything"

    def _array(self, schema: Schema, root: Schema) -> str:
        if fixed := schema.get("prefixItems"):
            rest = schema.get("items")
            items = f"({_COMMA} {self.value(rest, root)})*" if isinstance(rest, dict) else ""
            for index, node in reversed(list(enumerate(fixed))):
                items = f"{_COMMA if index else ''} {self.value(as_schema(node), root)} {items}"
                if index >= schema.get("minItems", len(fixed)):
                    items = f"{self.rule(items)}?"
        elif schema.get("items") is False:
            items = ""
        else:
            item = self.rule(self.value(as_schema(schema.get("items")), root))
            items = _repeated(item) + ("" if schema.get("minItems") else "?")
        return self.rule(f'"[" {items} "]"')

    def _pairs(
        self, schema: Schema, root: Schema, key: Callable[[str | None], str], *, is_open: bool
    ) -> str:
        """An object's members: the required ones, the optional ones, then any unlisted."""
        required: list[str] = []
        optional: list[str] = []
        for name, node, is_required in members(schema):
            pair = self.rule(f"{key(name)} {self.value(node, root)}")
            (required if is_required else optional).append(pair)
        if (extra := extras(schema, is_open=is_open)) is not None:
            optional.append(_repeated(self.rule(f"{key(None)} {self.value(extra, root)}")))
        # `tail` is what may follow a member; `starts` is for when any member may come first.
        tail, starts = "", []
        for pair in reversed(optional):
            starts.append(f"{pair} {tail}")
            tail = self.rule(f"({_COMMA} {pair})? {tail}")
        if required:
            return f" {_COMMA} ".join(required) + f" {tail}"
        return f"{_either(reversed(starts))}?" if starts else ""
