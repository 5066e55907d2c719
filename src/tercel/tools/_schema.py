"""The one dialect of JSON Schema that every tool's parameters are in, and ways through it.

It is valid 2020-12, and more regular than the standard demands:

- the root is an object that starts with `type`, `properties` and `required`;
- every `$ref` is `#/$defs/NAME`, with a NAME that needs no escaping, and no cycle of references
  returns to its start without descending into the value;
- a subschema is a dict, except under the keywords in `MAY_BE_BOOLEAN`;
- titles, identifiers and unknown keywords are gone.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from tercel.tools._json import show

Schema = dict[str, Any]

REF_PREFIX = "#/$defs/"

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_CONDITIONS = ("not", "if", "then", "else")
MAY_BE_BOOLEAN = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems", "items")
ONE_SCHEMA = frozenset({*MAY_BE_BOOLEAN, *_CONDITIONS, "contains", "propertyNames"})
SCHEMA_LIST = frozenset({*_COMBINATORS, "prefixItems"})
SCHEMA_MAP = frozenset({"properties", "patternProperties", "dependentSchemas"})
_SAME_VALUE = frozenset({*_COMBINATORS, *_CONDITIONS, "dependentSchemas"})
_MAX_EXPANSION = 10_000


class SchemaError(ValueError):
    """A schema is invalid. The message says where."""

    code = "E_TOOL_DEFINITION"

    def __init__(self, where: str, problem: str, hint: str | None = None) -> None:
        super().__init__(f"{where} {problem}")
        self.hint = hint


class _RunawayError(SchemaError):
    code = "E_LIMIT"


def resolve(ref: str, definitions: Mapping[str, Schema]) -> Schema:
    return definitions[ref.removeprefix(REF_PREFIX)]


def conditional_branches(schema: Schema) -> list[Schema]:
    """The subschemas that apply to the same value, but only on some condition."""
    branches = [schema[keyword] for keyword in ("then", "else") if keyword in schema]
    return [*branches, *schema.get("dependentSchemas", {}).values()]


def schema_depth(root: Schema) -> int:
    """Count the levels of objects and arrays; a definition counts where it is first reached."""
    deepest, seen = 1, set[str]()
    queue = deque([(root, 1)])
    while queue:
        schema, level = queue.popleft()
        if "properties" in schema or schema.get("type") in ("object", "array"):
            deepest = max(deepest, level)
        if (ref := schema.get("$ref")) and ref not in seen:
            seen.add(ref)
            queue.appendleft((resolve(ref, root["$defs"]), level))
        for keyword, child in _children(schema):
            if keyword not in _SAME_VALUE:
                deepest = max(deepest, level)
                queue.append((child, level + 1))
            elif _SAME_VALUE.isdisjoint(child):
                queue.appendleft((child, level))
            else:  # Unions of unions nest too.
                deepest = max(deepest, level)
                queue.append((child, level + 1))
    return deepest


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAP:
            yield from ((keyword, child) for child in value.values())
        elif keyword in SCHEMA_LIST:
            yield from ((keyword, child) for child in value)
        elif keyword in ONE_SCHEMA and isinstance(value, dict):
            yield keyword, value


def refuse_runaway(root: Schema, definitions: Mapping[str, Schema]) -> None:
    """Refuse a schema under which checking one value would take for ever, or nearly so.

    References that apply to the same value multiply when they fan out, and so do unions that must
    all hold: thirty lines can ask for a billion checks. A schema may ask for as many as it has
    subschemas, or for `_MAX_EXPANSION`.
    """
    subschemas = [root, *definitions.values()]
    for schema in subschemas:
        subschemas.extend(child for _, child in _children(schema))
    most = max(len(subschemas), _MAX_EXPANSION)
    known: dict[int, tuple[int, int]] = {}
    entered: set[str] = set()

    def expand(schema: Schema) -> tuple[int, int]:
        """How many subschemas apply to the value, and how many ways there are to pick branches."""
        if id(schema) in known:
            return known[id(schema)]
        size = ways = 1
        if ref := schema.get("$ref"):
            target = resolve(ref, definitions)
            if ref in entered and id(target) not in known:
                raise SchemaError(show(ref), "is defined only by itself")
            entered.add(ref)
            size, ways = expand(target)
            size += 1
        unions = {"anyOf": 0, "oneOf": 0}
        for keyword, child in _children(schema):
            if keyword in _SAME_VALUE:
                child_size, child_ways = expand(child)
                size += child_size
                if keyword in unions:
                    unions[keyword] += child_ways
                elif keyword == "allOf":
                    ways *= child_ways
        ways *= (unions["anyOf"] or 1) * (unions["oneOf"] or 1)
        if max(size, ways) > most:
            raise _RunawayError(
                "parameters",
                f"needs more than {most:,} checks for one value",
                'use fewer "$ref", "allOf", "anyOf" and "oneOf" within one another.',
            )
        known[id(schema)] = size, ways
        return size, ways

    for schema in subschemas:
        if "$ref" in schema or not _SAME_VALUE.isdisjoint(schema):
            expand(schema)
