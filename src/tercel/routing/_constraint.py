"""What a reply may be, in each of the terms that a backend might understand."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tercel.routing._grammar import Grammar, calls_grammar, value_grammar
from tercel.routing._schema import Schema, shape_only
from tercel.routing._syntax import Form
from tercel.tools import Tool


@dataclass(frozen=True)
class Constraint:
    grammar: Grammar
    schema: Schema


@lru_cache(maxsize=64)
def calls_constraint(
    tools: tuple[Tool, ...], form: Form, max_calls: int, allow_none: bool
) -> Constraint:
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


def _with(schema: Schema, definitions: dict[str, Any]) -> Schema:
    return {**schema, "$defs": definitions} if definitions else schema
