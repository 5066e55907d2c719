"""Read JSON Schema as people write it, and give back the dialect that `_schema` describes.

Keywords are checked on the way, because the metaschema costs milliseconds for each tool and a
catalogue has thousands.
"""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from tercel.tools._constraints import is_pattern, is_python_pattern
from tercel.tools._json import NotPlainError, plain, show
from tercel.tools._schema import (
    MAY_BE_BOOLEAN,
    ONE_SCHEMA,
    REF_PREFIX,
    SCHEMA_LIST,
    SCHEMA_MAP,
    Schema,
    SchemaError,
    conditional_branches,
    refuse_runaway,
    resolve,
)

_Raw = Mapping[str, Any]

_TYPE_NAMES = {
    "string": ("str", "text", "char"),
    "integer": ("int", "long"),
    "number": ("float", "double", "decimal"),
    "boolean": ("bool",),
    "array": ("list", "tuple", "set"),
    "object": ("dict", "map"),
    "null": ("none", "nonetype"),
    "any": (),
}
_TYPES = {alias: name for name, aliases in _TYPE_NAMES.items() for alias in (name, *aliases)}

_DEFINITIONS = ("$defs", "definitions")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_names_by_name(value: Any) -> bool:
    return isinstance(value, dict) and all(
        _is_names(names) and len(set(names)) == len(names) for names in value.values()
    )


_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = [
    end + of for end in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")
]
_TEXTS = ("description", "format", "contentEncoding", "contentMediaType")
_FLAGS = ("uniqueItems", "deprecated", "readOnly", "writeOnly")
_SHAPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(_BOUNDS, (_is_number, "a number")),
    **dict.fromkeys(_SIZES, (_is_count, "a whole number from 0")),
    **dict.fromkeys(_TEXTS, (lambda value: isinstance(value, str), "text")),
    **dict.fromkeys(_FLAGS, (lambda value: isinstance(value, bool), "true or false")),
    "const": (lambda value: True, "a JSON value"),
    "enum": (lambda value: isinstance(value, list) and bool(value), "a list of values"),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a positive number"),
    "pattern": (is_pattern, "a regular expression"),
    "required": (_is_names, "a list of names"),
    "dependentRequired": (_is_names_by_name, "an object of lists of names"),
}


def normalise(parameters: Any) -> Schema:
    """Return a tool's parameters in our dialect, sharing nothing with the input."""
    if parameters is None:
        parameters = {}
    if not isinstance(parameters, Mapping):
        raise SchemaError("parameters", f"must be an object, not {type(parameters).__name__}")
    if _is_bare_properties(parameters):
        parameters = {"properties": parameters}
    reader = _Reader(parameters)
    root = reader.read(parameters, "parameters", ())
    definitions = reader.read_definitions()
    refuse_runaway(root, definitions)
    root = _as_root(root, definitions)
    return {**root, "$defs": definitions} if definitions else root


def _is_bare_properties(parameters: _Raw) -> bool:
    """Whether the author wrote `{"city": {...}}` and left out the object around it."""
    return "properties" not in parameters and (
        all(isinstance(value, Mapping) for value in parameters.values())
        and any(key not in ONE_SCHEMA | SCHEMA_MAP | {*_DEFINITIONS} for key in parameters)
    )


class _Reader:
    """Rewrites one document, and moves whatever is referred to into one table of definitions."""

    def __init__(self, root: _Raw) -> None:
        self._root = root
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        self._anchors: dict[int, dict[str, Any]] = {}
        self._pending: deque[tuple[str, Any, tuple[_Raw, ...]]] = deque()
        for keyword in _DEFINITIONS:
            for name, target in _members(root.get(keyword) or {}, f"parameters.{keyword}"):
                self._define(name, target, ())

    def read_definitions(self) -> dict[str, Schema]:
        definitions = {}
        while self._pending:
            name, target, scopes = self._pending.popleft()
            definitions[name] = self.read(target, f"parameters.$defs.{name}", scopes)
        return definitions

    def read(self, raw: Any, where: str, scopes: tuple[_Raw, ...]) -> Schema:
        """Rewrite one subschema. `scopes` are its ancestors that have definitions of their own."""
        if isinstance(raw, bool):
            return {} if raw else {"not": {}}
        if not isinstance(raw, Mapping):
            raise SchemaError(
                where, f"must be a schema, not {show(raw)}", 'write it as {"type": "string"}.'
            )
        if "$defs" in raw or "definitions" in raw:
            scopes = (raw, *scopes)
        raw = _upgrade(raw)
        schema: Schema = {}
        if kind := _read_type(raw, where):
            schema["type"] = kind
        for keyword, value in raw.items():
            at = f"{where}.{keyword}"
            if keyword in _SHAPES:
                schema[keyword] = _read_value(keyword, value, at)
            elif keyword in SCHEMA_MAP:
                schema[keyword] = {
                    name: self.read(child, f"{at}.{name}", scopes)
                    for name, child in _members(value, at)
                }
            elif keyword in MAY_BE_BOOLEAN and isinstance(value, bool):
                schema[keyword] = value
            elif keyword in ONE_SCHEMA:
                schema[keyword] = self.read(value, at, scopes)
            elif keyword in SCHEMA_LIST:
                if not isinstance(value, list | tuple) or not value:
                    raise SchemaError(at, f"must be a list of schemas, not {show(value)}")
                schema[keyword] = [self.read(v, f"{at}[{i}]", scopes) for i, v in enumerate(value)]
            elif keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
                schema["$ref"] = REF_PREFIX + self._follow(value, at, scopes)
            elif keyword == "default" or (keyword == "examples" and isinstance(value, list)):
                with suppress(NotPlainError):
                    schema[keyword] = plain(value)
        for pattern in schema.get("patternProperties", ()):
            if not is_python_pattern(pattern):
                raise SchemaError(where, f"has the unreadable pattern {show(pattern)}")
        _gather_required(schema, raw)
        _move_enum_to_items(schema)
        return _or_null(schema) if raw.get("nullable") is True else schema

    def _follow(self, ref: Any, where: str, scopes: tuple[_Raw, ...]) -> str:
        if not isinstance(ref, str):
            raise SchemaError(where, f"must be text, not {show(ref)}")
        address, _, fragment = ref.partition("#")
        if address and address != str(self._root.get("$id")).rstrip("#"):
            raise SchemaError(
                where,
                f"points outside the schema, to {show(ref)}",
                'nothing is fetched: copy the definition into "$defs".',
            )
        # A schema pasted into a property still points at its own definitions.
        for scope in (self._root, *scopes):
            for name, target in self._targets(scope, unquote(fragment)):
                return self._define(name, target, scopes)
        raise SchemaError(where, f"points to {show(ref)}, which is not in the schema")

    def _targets(self, scope: _Raw, fragment: str) -> Iterator[tuple[str, Any]]:
        """Yield what a JSON pointer or an anchor names, if anything, with a name for it."""
        if not fragment or fragment.startswith("/"):
            yield from _pointed_at(scope, fragment)
            return
        if id(scope) not in self._anchors:  # Of two with one name, the first counts.
            self._anchors[id(scope)] = dict(reversed(list(_anchors(scope))))
        if fragment in self._anchors[id(scope)]:
            yield fragment, self._anchors[id(scope)][fragment]

    def _define(self, name: str, target: Any, scopes: tuple[_Raw, ...]) -> str:
        if id(target) not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", name) or "Root"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[id(target)] = name
            self._pending.append((name, target, scopes))
        return self._names[id(target)]


def _anchors(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        names = [node.get("$anchor"), node.get("$dynamicAnchor")]
        if isinstance(own := node.get("$id"), str) and own.startswith("#"):
            names.append(own[1:])
        yield from ((name, node) for name in names if isinstance(name, str))
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _anchors(child)


def _pointed_at(node: Any, fragment: str) -> Iterator[tuple[str, Any]]:
    step = ""
    for escaped in fragment.split("/")[1:]:
        step = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list | tuple):
            node = {str(index): child for index, child in enumerate(node)}
        if not isinstance(node, Mapping) or step not in node:
            return
        node = node[step]
    yield step, node


def _members(value: Any, where: str) -> list[tuple[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise SchemaError(where, "must be an object that maps names to schemas")
    return list(value.items())


def _upgrade(raw: _Raw) -> Schema:
    """Respell the keywords of earlier drafts, and drop those that a serialiser left null."""
    new = {k: v for k, v in raw.items() if v is not None or k in ("const", "default")}
    if isinstance(new.get("required"), bool):
        del new["required"]
    if isinstance(new.get("items"), list | tuple):
        if prefix := new.pop("items"):
            new["prefixItems"] = prefix
        if "additionalItems" in new:
            new["items"] = new["additionalItems"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    if isinstance(dependencies := new.get("dependencies"), Mapping):
        for name, needs in dependencies.items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            if isinstance(others := new.get(keyword, {}), Mapping):
                new[keyword] = {**others, name: needs}
    return new


def _read_type(raw: _Raw, where: str) -> str | list[str] | None:
    written = raw.get("type", "any")
    names: list[str] = []
    for name in written if isinstance(written, list | tuple) and written else [written]:
        known = "null" if name is None else isinstance(name, str) and _TYPES.get(name.lower())
        if not known:
            hint = "use string, integer, number, boolean, array, object or null."
            raise SchemaError(where, f"has the unknown type {show(name)}", hint)
        if known not in names:
            names.append(known)
    if "any" in names:
        return None
    return names[0] if len(names) == 1 else names


def _read_value(keyword: str, value: Any, where: str) -> Any:
    fits, expected = _SHAPES[keyword]
    with suppress(NotPlainError):
        if fits(value := plain(value)):
            return int(value) if keyword in _SIZES else value
    raise SchemaError(where, f"must be {expected}, not {show(value)}")


def _gather_required(schema: Schema, raw: _Raw) -> None:
    """Put `required` after `properties`, with those that say `"required": true` themselves."""
    names = schema.pop("required", [])
    for name, child in raw.get("properties", {}).items():
        if isinstance(child, Mapping) and child.get("required") is True:
            names.append(name)
    if names:
        schema["required"] = list(dict.fromkeys(names))


def _move_enum_to_items(schema: Schema) -> None:
    """An array whose `enum` lists scalars could never be valid: its items were meant."""
    items = schema.get("items", {})
    if (
        schema.get("type") == "array"
        and "enum" in schema
        and isinstance(items, dict)
        and not any(isinstance(value, list) for value in schema["enum"])
    ):
        schema["items"] = {"enum": schema.pop("enum"), **items}


def _or_null(schema: Schema) -> Schema:
    notes: Schema = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    return {"anyOf": [schema, {"type": "null"}], **notes} if schema else notes


def _as_root(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """List every parameter under `properties`, wherever the author declared it."""
    while "$ref" in schema and schema.keys() <= {"$ref", "type", "description"}:
        schema = {**resolve(schema.pop("$ref"), definitions), **schema}
    if "$ref" in schema:
        schema["allOf"] = [{"$ref": schema.pop("$ref")}, *schema.get("allOf", ())]
    if "object" not in schema.get("type", "object"):
        raise SchemaError(
            "parameters",
            f"must describe an object, not {show(schema['type'])}",
            'name each value: {"type": "object", "properties": {...}}.',
        )
    properties, required = _declared(schema, definitions)
    for name in required:
        properties.setdefault(name, {})
    root = {"type": "object", "properties": properties, "required": required}
    return root | {keyword: value for keyword, value in schema.items() if keyword not in root}


def _declared(schema: Schema, definitions: Mapping[str, Schema]) -> tuple[Schema, list[str]]:
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    referred = [resolve(schema["$ref"], definitions)] if "$ref" in schema else []
    for part in (*referred, *schema.get("allOf", ())):
        more, needed = _declared(part, definitions)
        properties |= {name: child for name, child in more.items() if name not in properties}
        required += needed
    choices: dict[str, list[Schema]] = {}
    for branch in (
        *schema.get("anyOf", ()),
        *schema.get("oneOf", ()),
        *conditional_branches(schema),
    ):
        for name, child in _declared(branch, definitions)[0].items():
            if name not in properties and child not in choices.setdefault(name, []):
                choices[name].append(child)
    for name, children in choices.items():
        properties[name] = children[0] if len(children) == 1 else {"anyOf": children}
    return properties, list(dict.fromkeys(required))
