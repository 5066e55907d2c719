"""Reading a JSON Schema the same way for the prompt and for the grammar."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}


def as_schema(node: object) -> Schema:
    """`true`, or a missing schema, allows anything, as the empty schema does."""
    return node if isinstance(node, Mapping) else {}


def resolve(reference: str, root: Schema) -> Schema:
    """Follow a local `$ref`. One that leads nowhere allows anything; validation has the say."""
    node: Any = root
    if reference != "#" and not reference.startswith("#/"):
        return {}
    try:
        for part in reference.split("/")[1:]:
            key = unquote(part).replace("~1", "/").replace("~0", "~")
            node = node[int(key)] if isinstance(node, list) else node[key]
    except (LookupError, ValueError, TypeError):
        return {}
    return as_schema(node)


def branches(schema: Schema) -> list[Schema]:
    """The alternatives of a union, however it is spelled; nothing if `schema` is no union."""
    if "properties" in schema or choices(schema) is not None:
        return []
    if options := schema.get("anyOf") or schema.get("oneOf"):
        shared = {key: schema[key] for key in ("type", "items") if key in schema}
        return [{**shared, **as_schema(option)} for option in options]
    if isinstance(types := schema.get("type"), list):
        return [{**schema, "type": name} for name in types]
    if len(parts := schema.get("allOf", ())) == 1:
        return [as_schema(parts[0])]
    return []


def choices(schema: Schema) -> list[Any] | None:
    """The only values that `schema` allows, if it lists them."""
    return [schema["const"]] if "const" in schema else schema.get("enum") or None


def type_of(schema: Schema) -> str | None:
    if isinstance(name := schema.get("type"), str):
        return name
    return next((name for key, name in _IMPLIED_TYPES.items() if key in schema), None)


def members(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """An object's properties as (name, schema, required), the required ones first."""
    required = schema.get("required", ())
    properties = dict(schema.get("properties", {}))
    for name in required:
        properties.setdefault(name, {})
    found = [(name, as_schema(node), name in required) for name, node in properties.items()]
    return sorted(found, key=lambda member: not member[2])


def shape_only(schema: Schema, root: Schema, definitions: dict[str, Any], scope: str) -> Schema:
    """`schema` without the keywords that servers reject, or fail to compile into a grammar.

    What it refers to goes into `definitions`, under names that start with `scope`.
    """

    def inner(node: object) -> Schema:
        return shape_only(as_schema(node), root, definitions, scope)

    if isinstance(reference := schema.get("$ref"), str):
        name = scope + re.sub(r"\W", lambda match: f"_{ord(match[0])}_", reference, flags=re.ASCII)
        if name not in definitions:
            definitions[name] = {}
            definitions[name] = inner(resolve(reference, root))
        return {"$ref": f"#/$defs/{name}"}
    if options := branches(schema):
        return {"anyOf": [inner(option) for option in options]}
    if values := choices(schema):
        return {"enum": values}
    kind = type_of(schema)
    if kind == "array":
        items = {} if "prefixItems" in schema else inner(schema.get("items"))
        return {"type": kind, "items": items} if items else {"type": kind}
    if kind == "object":
        fields = members(schema)
        extra = schema.get("additionalProperties", schema is not root)
        return {
            "type": kind,
            "properties": {name: inner(node) for name, node, _ in fields},
            "required": [name for name, _, required in fields if required],
            "additionalProperties": not fields and extra is not False and (inner(extra) or True),
        }
    return {"type": kind} if kind else {"type": [*_ALL_TYPES]}
