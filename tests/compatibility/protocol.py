"""The part of the surface that a client of the daemon sees: routes, fields, codes and events."""

import ast
import tempfile
from pathlib import Path

from starlette.exceptions import HTTPException

from tercel import Agent, daemon
from tercel.client._stream import _USUAL_NAMES
from tercel.daemon._http import _CODES, as_api_error
from tercel.testing import ScriptedBackend


def lines():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        agent = Agent(model=ScriptedBackend([]))
        yield from routes(daemon.create_app(agent, database=Path(folder, "surface.db")).openapi())
    source = [path.read_text("utf-8") for path in Path(daemon.__file__).parent.rglob("*.py")]
    unrouted = [as_api_error(HTTPException(status)).info.code for status in (404, 405)]
    codes = [*second_arguments("ApiError", source), *unrouted, *_CODES.values()]
    yield from (f"code {code}" for code in codes)
    events = [*second_arguments("_frame", source), *_USUAL_NAMES.values()]
    yield from (f"event {event}" for event in events)


def routes(spec):
    """A field goes by its place in a route's JSON. No client sees the name of its class."""
    schemas = spec.get("components", {}).get("schemas", {})
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            route = f"{path} {method.upper()}"
            yield f"route {route}"
            yield from (f"{p['in']} {route} {p['name']}" for p in operation.get("parameters", ()))
            bodies = {"request": operation.get("requestBody", {}), **operation["responses"]}
            for role, body in bodies.items():
                for content in body.get("content", {}).values():
                    places = _fields(content.get("schema", {}), schemas)
                    yield from (f"field {route} {role} {place}" for place in places)


def _fields(schema, schemas, place=""):
    if "$ref" in schema:
        rest = dict(schemas)  # Without this one, so that a schema that holds itself ends.
        yield from _fields(rest.pop(schema["$ref"].rpartition("/")[2], {}), rest, place)
    for name, inner in schema.get("properties", {}).items():
        yield f"{place}.{name}"
        yield from _fields(inner, schemas, f"{place}.{name}")
    for key in ("anyOf", "oneOf", "allOf"):
        for inner in schema.get(key, ()):
            yield from _fields(inner, schemas, place)
    for key, step in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(inner := schema.get(key), dict):
            yield from _fields(inner, schemas, place + step)


def second_arguments(function, sources):
    """The literals that `function` is called with in its second place."""
    for source in sources:
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(ast.Name(name), [_, ast.Constant(text), *_]) if name == function:
                    yield text
