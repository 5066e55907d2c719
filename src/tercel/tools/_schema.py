"""JSON Schema as people write it, read into the one dialect that every tool's parameters are in.

The dialect is valid 2020-12, and more regular than the standard demands:

- the root is an object that starts with `type`, `properties` and `required`;
- every `$ref` is `#/$defs/NAME`, with a NAME that needs no escaping, and no cycle of references
  returns to its start without descending into the value;
- a subschema is a dict, except under the keywords in `_MAY_BE_BOOLEAN`;
- titles, identifiers and unknown keywords are gone.

Keywords are checked on the way, because the metaschema costs milliseconds for each tool and a
catalogue has thousands.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any
from urllib.parse import unquote

from tercel._settings import is_number
from tercel.errors import ToolDefinitionError
from tercel.tools._json import NotPlainError, plain, show

Schema = dict[str, Any]

_REF_PREFIX = "#/$defs/"

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_CONDITIONS = ("not", "if", "then", "else")
_MAY_BE_BOOLEAN = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems", "items")
_ONE_SCHEMA = frozenset({*_MAY_BE_BOOLEAN, *_CONDITIONS, "contains", "propertyNames"})
_SCHEMA_LIST = frozenset({*_COMBINATORS, "prefixItems"})
_SCHEMA_MAP = frozenset({"properties", "patternProperties", "dependentSchemas"})
_SAME_VALUE = frozenset({*_COMBINATORS, *_CONDITIONS, "dependentSchemas"})
_MAX_EXPANSION = 10_000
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


class _SchemaError(ToolDefinitionError):
    def __init__(self, where: str, problem: str, hint: str | None = None) -> None:
        super().__init__(f"{where} {problem}", hint=hint)


def resolve(ref: str, definitions: Mapping[str, Schema]) -> Schema:
    return definitions[ref.removeprefix(_REF_PREFIX)]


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
            if keyword in _SAME_VALUE and _SAME_VALUE.isdisjoint(child):
                queue.appendleft((child, level))
            else:  # Unions of unions nest too.
                deepest = max(deepest, level)
                queue.append((child, level + 1))
    return deepest


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP or keyword in _SCHEMA_LIST:
            children = value.values() if keyword in _SCHEMA_MAP else value
            yield from ((keyword, child) for child in children)
        elif keyword in _ONE_SCHEMA and isinstance(value, dict):
            yield keyword, value


def _refuse_runaway(root: Schema, definitions: Mapping[str, Schema]) -> None:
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
                raise _SchemaError(show(ref), "is defined only by itself")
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
            hint = 'use fewer "$ref", "allOf", "anyOf" and "oneOf" within one another.'
            message = f"parameters needs more than {most:,} checks for one value"
            raise ToolDefinitionError(message, code="E_LIMIT", hint=hint)
        known[id(schema)] = size, ways
        return size, ways

    for schema in subschemas:
        if "$ref" in schema or not _SAME_VALUE.isdisjoint(schema):
            expand(schema)


@lru_cache(maxsize=1024)
def matcher(pattern: str, *, python_only: bool = False) -> Callable[[str], object] | None:
    r"""Pydantic's engine never backtracks and knows `\p{L}`; Python's has look-around."""
    import pydantic_core as core

    if not python_only:
        with suppress(core.SchemaError):
            return core.SchemaValidator({"type": "str", "pattern": pattern}).isinstance_python
    with suppress(re.error, OverflowError):
        return re.compile(pattern).search
    return None


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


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
_SHAPES: dict[str, tuple[Callable[[Any], object], str]] = {
    **dict.fromkeys(_BOUNDS, (is_number, "a number")),
    **dict.fromkeys(_SIZES, (_is_count, "a whole number from 0")),
    **dict.fromkeys(_TEXTS, (lambda value: isinstance(value, str), "text")),
    **dict.fromkeys(_FLAGS, (lambda value: isinstance(value, bool), "true or false")),
    "const": (lambda value: True, "a JSON value"),
    "enum": (lambda value: isinstance(value, list) and bool(value), "a list of values"),
    "multipleOf": (lambda value: is_number(value) and value > 0, "a positive number"),
    "pattern": (lambda value: isinstance(value, str) and matcher(value), "a regular expression"),
    "required": (_is_names, "a list of names"),
    "dependentRequired": (_is_names_by_name, "an object of lists of names"),
}


def normalise(parameters: Any) -> Schema:
    """Return a tool's parameters in our dialect, sharing nothing with the input."""
    parameters = {} if parameters is None else parameters
    if not isinstance(parameters, Mapping):
        raise _SchemaError("parameters", f"must be an object, not {type(parameters).__name__}")
    keywords = _ONE_SCHEMA | _SCHEMA_MAP | {*_DEFINITIONS}
    has_names = "properties" not in parameters and not keywords.issuperset(parameters)
    if has_names and all(isinstance(value, Mapping) for value in parameters.values()):
        parameters = {"properties": parameters}  # The author left out the object around them.
    reader = _Reader(parameters)
    root = reader.read(parameters, "parameters", ())
    definitions = reader.read_definitions()
    _refuse_runaway(root, definitions)
    root = _as_root(root, definitions)
    return {**root, "$defs": definitions} if definitions else root


class _Reader:
    """Rewrites one document, and moves whatever is referred to into one table of definitions."""

    def __init__(self, root: _Raw) -> None:
        self._root = root
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        self._anchors: dict[str, Any] | None = None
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
            hint = 'write it as {"type": "string"}.'
            raise _SchemaError(where, f"must be a schema, not {show(raw)}", hint)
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
            elif keyword in _SCHEMA_MAP:
                schema[keyword] = {
                    name: self.read(child, f"{at}.{name}", scopes)
                    for name, child in _members(value, at)
                }
            elif keyword in _MAY_BE_BOOLEAN and isinstance(value, bool):
                schema[keyword] = value
            elif keyword in _ONE_SCHEMA:
                schema[keyword] = self.read(value, at, scopes)
            elif keyword in _SCHEMA_LIST:
                if not isinstance(value, list | tuple) or not value:
                    raise _SchemaError(at, f"must be a list of schemas, not {show(value)}")
                schema[keyword] = [self.read(v, f"{at}[{i}]", scopes) for i, v in enumerate(value)]
            elif keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
                schema["$ref"] = _REF_PREFIX + self._follow(value, at, scopes)
            elif keyword == "default" or (keyword == "examples" and isinstance(value, list)):
                with suppress(NotPlainError):
                    schema[keyword] = plain(value)
        for pattern in schema.get("patternProperties", ()):
            if not matcher(pattern, python_only=True):
                raise _SchemaError(where, f"has the unreadable pattern {show(pattern)}")
        _gather_required(schema, raw)
        _move_enum_to_items(schema)
        if raw.get("nullable") is not True:
            return schema
        notes: Schema = {k: schema.pop(k) for k in ("description", "default") if k in schema}
        return {"anyOf": [schema, {"type": "null"}], **notes} if schema else notes

    def _follow(self, ref: Any, where: str, scopes: tuple[_Raw, ...]) -> str:
        if not isinstance(ref, str):
            raise _SchemaError(where, f"must be text, not {show(ref)}")
        address, _, fragment = ref.partition("#")
        if address and address != str(self._root.get("$id")).rstrip("#"):
            hint = 'nothing is fetched: copy the definition into "$defs".'
            raise _SchemaError(where, f"points outside the schema, to {show(ref)}", hint)
        if (fragment := unquote(fragment)) and not fragment.startswith("/"):
            if self._anchors is None:  # Of two with one name, the first counts.
                self._anchors = dict(reversed(list(_anchors(self._root))))
            if fragment in self._anchors:
                return self._define(fragment, self._anchors[fragment], scopes)
        else:  # A schema pasted into a property still points at its own definitions.
            steps = [s.replace("~1", "/").replace("~0", "~") for s in fragment.split("/")[1:]]
            for scope in (self._root, *scopes):
                with suppress(LookupError, TypeError, ValueError):
                    return self._define("".join(steps[-1:]), reduce(_step, steps, scope), scopes)
        raise _SchemaError(where, f"points to {show(ref)}, which is not in the schema")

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


def _step(node: Any, step: str) -> Any:
    return node[int(step) if isinstance(node, list | tuple) and step.isdigit() else step]


def _members(value: Any, where: str) -> list[tuple[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise _SchemaError(where, "must be an object that maps names to schemas")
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
        if not (known := _TYPES.get(str(name).lower())):
            hint = "use string, integer, number, boolean, array, object or null."
            raise _SchemaError(where, f"has the unknown type {show(name)}", hint)
        if known not in names:
            names.append(known)
    return None if "any" in names else names[0] if len(names) == 1 else names


def _read_value(keyword: str, value: Any, where: str) -> Any:
    fits, expected = _SHAPES[keyword]
    with suppress(NotPlainError):
        if fits(value := plain(value)):
            return int(value) if keyword in _SIZES else value
    raise _SchemaError(where, f"must be {expected}, not {show(value)}")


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
    items, choices = schema.get("items", {}), schema.get("enum", ())
    is_of_scalars = choices and not any(isinstance(value, list) for value in choices)
    if schema.get("type") == "array" and is_of_scalars and isinstance(items, dict):
        schema["items"] = {"enum": schema.pop("enum"), **items}


def _as_root(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """List every parameter under `properties`, wherever the author declared it."""
    while "$ref" in schema and schema.keys() <= {"$ref", "type", "description"}:
        schema = {**resolve(schema.pop("$ref"), definitions), **schema}
    if "$ref" in schema:
        schema["allOf"] = [{"$ref": schema.pop("$ref")}, *schema.get("allOf", ())]
    if "object" not in schema.get("type", "object"):
        problem = f"must describe an object, not {show(schema['type'])}"
        hint = 'name each value: {"type": "object", "properties": {...}}.'
        raise _SchemaError("parameters", problem, hint)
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
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    for branch in options + conditional_branches(schema):
        for name, child in _declared(branch, definitions)[0].items():
            if name not in properties and child not in choices.setdefault(name, []):
                choices[name].append(child)
    for name, children in choices.items():
        properties[name] = children[0] if len(children) == 1 else {"anyOf": children}
    return properties, list(dict.fromkeys(required))
