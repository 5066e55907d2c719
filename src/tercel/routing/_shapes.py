"""What can be extracted: a Pydantic model, or a bare JSON Schema."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tercel.errors import CallError, TercelConfigError
from tercel.routing._schema import Schema
from tercel.tools import as_tool

if TYPE_CHECKING:
    from pydantic import BaseModel

T = TypeVar("T")
ModelT = TypeVar("ModelT", bound="BaseModel")


@dataclass(frozen=True)
class Shape(Generic[T]):
    """`read` turns JSON text into a valid value, or raises `CallError`."""

    name: str
    schema: Schema
    read: Callable[[str], T]


def model_shape(model: type[ModelT]) -> Shape[ModelT]:
    schema = _schema_of(model)
    return Shape(model.__name__, schema, partial(_validate, model=model))


def schema_shape(schema: Mapping[str, Any]) -> Shape[Any]:
    """A schema from a client. It is checked and enforced as a tool's parameters are."""
    is_object = schema.get("type") == "object" or "properties" in schema or "$ref" in schema
    parameters = dict(schema if is_object else wrap(schema))
    if "properties" not in parameters and "$ref" not in parameters:
        parameters.setdefault("additionalProperties", True)  # Any object, and not the empty one.
    tool = as_tool({"name": "response_format", "parameters": parameters})

    def read(text: str) -> Any:
        value = json.loads(text)
        return tool.coerce(value) if is_object else tool.coerce({"value": value})["value"]

    if not is_object:
        return Shape("JSON", dict(schema), read)
    stated = {key: node for key, node in tool.parameters.items() if node not in ({}, [])}
    return Shape("JSON", stated, read)


def wrap(schema: Schema) -> Schema:
    value = {key: node for key, node in schema.items() if key != "$defs"}
    definitions = {key: node for key, node in schema.items() if key == "$defs"}
    return {"type": "object", "properties": {"value": value}, "required": ["value"], **definitions}


def _schema_of(model: type[BaseModel]) -> Schema:
    from pydantic import BaseModel, PydanticUserError

    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise TercelConfigError(f"schema must be a Pydantic model class, not {model!r}.")
    try:
        return model.model_json_schema()
    except PydanticUserError as error:
        raise TercelConfigError(f"{model.__name__} has no JSON Schema: {error.message}") from error


def _validate(text: str, model: type[ModelT]) -> ModelT:
    from pydantic import ValidationError

    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        code = {"missing": "E_MISSING_ARG", "extra_forbidden": "E_UNEXPECTED_ARG"}.get(
            fault["type"], "E_TYPE_COERCION"
        )
        where = ".".join(map(str, fault["loc"])) or "the value"
        raise CallError(code, f"{where}: {fault['msg']}.") from error
