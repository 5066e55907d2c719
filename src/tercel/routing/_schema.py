"""Reading a JSON Schema the same way for the prompt and for the grammar."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOTHING: Schema = {"not": {}}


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
    if choices(schema) is not None:
        return []
    if isinstance(types := schema.get("type"), list):
        return [{**schema, "type": name} for name in types]
    if "properties" in schema:
        return []
    if options := schema.get("anyOf") or schema.get("oneOf"):
        shared = {key: schema[key] for key in ("type", "items") if key in schema}
        return [{**shared, **as_schema(option)} for option in options]
    if len(parts := schema.get("allOf", ())) == 1 and type_of(schema) in (None, "object"):
        return [as_schema(parts[0])]
    return []


def is_scattered(schema: Schema) -> bool:
    """Whether an object lists some of its properties itself, and may get others from elsewhere.

    Held to its own list, such an object might have no valid value, so its shape is left free.
    """
    if "properties" not in schema or type_of(schema) != "object":
        return False
    own = schema["properties"].keys()

    def adds(part: Schema) -> bool:
        named = {*part.get("properties", ()), *part.get("required", ())}
        return "$ref" in part or not named <= own or any(map(adds, _parts(part)))

    return "$ref" in schema or any(map(adds, _parts(schema)))


def _parts(schema: Schema) -> list[Schema]:
    """The subschemas that apply, or may apply, to the same value as `schema`."""
    parts = [part for keyword in _COMBINATORS for part in schema.get(keyword, ())]
    parts += [schema[keyword] for keyword in ("then", "else") if keyword in schema]
    return [as_schema(part) for part in (*parts, *schema.get("dependentSchemas", {}).values())]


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
    found = [
        (name, as_schema(node), name in required)
        for name, node in properties.items()
        if name in required or node not in (False, _NOTHING)
    ]
    return sorted(found, key=lambda member: not member[2])


def extras(schema: Schema, *, is_open: bool) -> Schema | None:
    """The schema of an object's unlisted members, or `None` if the model is to write none.

    `is_open`: an object that says nothing of its members takes any. One that lists some takes
    others only if it gives their type, since merely tolerating them invites invented ones.
    """
    options = [as_schema(node) for node in schema.get("patternProperties", {}).values()]
    extra = schema.get("additionalProperties", is_open and not options)
    if as_schema(extra) or (extra is not False and not members(schema)):
        options.append(as_schema(extra))
    return {"anyOf": options} if len(options) > 1 else next(iter(options), None)


def shape_only(schema: Schema, root: Schema, definitions: dict[str, Any], scope: str) -> Schema:
    """`schema` without the keywords that servers reject, or fail to compile into a grammar.

    What it refers to goes into `definitions`, under names that start with `scope`.
    """

    def inner(node: object) -> Schema:
        return shape_only(as_schema(node), root, definitions, scope)

    if schema is not root and is_scattered(schema):
        return {"type": "object", "additionalProperties": True}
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
        extra = extras(schema, is_open=schema is not root)
        return {
            "type": kind,
            "properties": {name: inner(node) for name, node, _ in fields},
            "required": [name for name, _, required in fields if required],
            "additionalProperties": extra is not None and inner(extra),
        }
    return {"type": kind} if kind else {"type": [*_ALL_TYPES]}
