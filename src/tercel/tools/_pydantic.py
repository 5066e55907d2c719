"""All that Pydantic does for a reflected function. Imported on first use, as Pydantic is slow."""

from __future__ import annotations

import dataclasses
import json
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from inspect import Parameter
from typing import Annotated, Any, Generic, Literal, get_args, get_origin

import typing_extensions
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticUndefined, core_schema

from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._hints import annotated_text, mentioned_types, read_docstring
from tercel.tools._json import plain, show_location
from tercel.tools._schema import Schema

_MAX_REASON_CHARS = 200


class ArgumentsModel:
    """A Pydantic model with one field for each parameter.

    Fields are numbered and carry the real name as an alias, because a parameter may be called
    `_hidden`, `model_config` or `copy`.
    """

    def __init__(self, tool: str, parameters: Sequence[Parameter], names: dict[str, Any]) -> None:
        self._parameters = {f"field_{index}": p for index, p in enumerate(parameters)}
        try:
            self._model, self._schema = _compile(self._parameters, names)
        except Exception as error:
            raise _blame(tool, parameters, names, error) from error

    def schema(self, descriptions: Mapping[str, str]) -> Schema:
        """The schema. A description in an annotation wins over one in `descriptions`."""
        for parameter in self._parameters.values():
            schema = self._schema["properties"].get(_key(parameter), {})
            if text := annotated_text(parameter.annotation) or descriptions.get(parameter.name):
                schema.setdefault("description", text)
            if _has_python_default(parameter):
                schema.pop("default", None)
                with suppress(Exception):
                    schema["default"] = plain(parameter.default)
        return self._schema

    def build(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # As JSON, so that a strict model too takes a date as text and an enum by value.
        try:
            values = self._model.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            raise _explain(error, arguments) from error
        return {
            parameter.name: getattr(values, field)
            for field, parameter in self._parameters.items()
            if field in values.model_fields_set or not _has_python_default(parameter)
        }


def _has_python_default(parameter: Parameter) -> bool:
    return parameter.default is not parameter.empty and not isinstance(parameter.default, FieldInfo)


def _annotation(parameter: Parameter) -> Any:
    """The parameter's type, with a `Field(...)` that stands as its default moved inside."""
    if isinstance(parameter.default, FieldInfo):
        return _annotate(parameter.annotation, parameter.default)
    return parameter.annotation


def _key(parameter: Parameter) -> str:
    """The name that the model uses: `Field(alias="from")` gives one that Python forbids."""
    annotation = _annotation(parameter)
    for item in reversed(get_args(annotation) if get_origin(annotation) is Annotated else ()):
        if isinstance(item, FieldInfo) and isinstance(item.validation_alias, str):
            return item.validation_alias
    return parameter.name


def _annotate(annotation: Any, *metadata: Any) -> Any:
    annotated: Any = Annotated
    return annotated[annotation, *metadata]


def _members_by_value(annotation: Any) -> Any:
    """Pydantic cannot read `Literal[Colour.RED]` from JSON, nor a member whose value is a tuple."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    members = []
    if origin is Literal:
        members = [choice for choice in arguments if isinstance(choice, Enum)]
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        members = [m for m in annotation if not isinstance(m.value, str | int | float | None)]
    elif origin is Annotated:
        return _annotate(_members_by_value(arguments[0]), *arguments[1:])
    elif (inner := tuple(map(_members_by_value, arguments))) != arguments:
        generic: Any = typing.Union if origin is types.UnionType else origin
        return generic[inner]
    if not members:
        return annotation
    pairs = [(plain(member), member) for member in members]

    def find(value: Any) -> Any:
        return next((member for written, member in pairs if written == value), value)

    return _annotate(annotation, BeforeValidator(find))


def _compile(
    parameters: Mapping[str, Parameter], names: dict[str, Any]
) -> tuple[type[BaseModel], Schema]:
    fields: dict[str, Any] = {}
    for field, parameter in parameters.items():
        _admit_typed_dicts(parameter.annotation, names, set())
        aliased = _annotate(
            _members_by_value(_annotation(parameter)), Field(validation_alias=_key(parameter))
        )
        # Python supplies its own defaults, so that a sentinel keeps its identity.
        unused = Field(default=None, default_factory=None, validate_default=False)  # type: ignore[call-overload]
        fields[field] = (aliased, unused if _has_python_default(parameter) else PydanticUndefined)
    model = create_model("Arguments", __config__=ConfigDict(defer_build=True), **fields)
    model.model_rebuild(_types_namespace=names)
    return model, model.model_json_schema(schema_generator=_SchemaWriter)


def _blame(
    tool: str, parameters: Sequence[Parameter], names: dict[str, Any], error: Exception
) -> ToolDefinitionError:
    """Find the parameter that Pydantic stumbled on."""
    for parameter in parameters:
        try:
            _compile({"field": parameter}, names)
        except Exception as cause:
            reason = str(cause).partition("\n")[0].partition(". ")[0].rstrip(".")
            return ToolDefinitionError(
                f'tool "{tool}" has a type for "{parameter.name}" that a model cannot write: '
                f"{reason}.",
                hint="define or import that name at the top level of its module."
                if isinstance(cause, NameError)
                else "use a JSON-like type, a dataclass or a Pydantic model; or annotate it as "
                "Injected[...] and pass the value in context.",
            )
    return ToolDefinitionError(f'the parameters of tool "{tool}" have no schema: {error}')


def _explain(error: ValidationError, arguments: dict[str, Any]) -> CallError:
    detail = error.errors(include_url=False)[0]
    location: list[str | int] = []
    value: Any = arguments
    for step in detail["loc"]:  # It also holds the names of union branches.
        with suppress(LookupError, TypeError):
            value = value[step]
            location.append(step)
    reason = detail["msg"].removeprefix("Value error, ").rstrip(".")[:_MAX_REASON_CHARS]
    return CallError("E_TYPE_COERCION", f"{show_location(tuple(location))} is not valid: {reason}.")


class _SchemaWriter(GenerateJsonSchema):
    """Describes the fields of a class as parameters are: from annotations and the docstring."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _describe(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _describe(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _describe(super().typed_dict_schema(schema), schema.get("cls"))

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        written = super().dict_schema(schema)
        # Pydantic describes the keys of an `IntEnum` as integers, which no JSON key is.
        if keys := self.resolve_ref_schema(written.get("propertyNames", {})).get("enum"):
            texts = [key if isinstance(key, str) else json.dumps(key) for key in keys]
            written["propertyNames"] = {"enum": texts}
        return written

    def is_subclass_schema(self, schema: core_schema.IsSubclassSchema) -> JsonSchemaValue:
        return self.handle_invalid_for_json_schema(schema, "a class")


def _describe(schema: JsonSchemaValue, cls: type | None) -> JsonSchemaValue:
    if cls is None:
        return schema
    docstring, hints = read_docstring(cls.__doc__ or ""), _field_types(cls, {})
    for name, field in schema.get("properties", {}).items():
        if text := annotated_text(hints.get(name)) or docstring.parameters.get(name):
            field.setdefault("description", text)
    if docstring.parameters and "description" in schema:
        schema["description"] = docstring.description
    return schema


def _field_types(cls: type, names: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls, None, {**vars(cls), **names, cls.__name__: cls}, True)
    except Exception:  # Pydantic reports what cannot be resolved.
        return dict(getattr(cls, "__annotations__", {}))


def _admit_typed_dicts(annotation: Any, names: Mapping[str, Any], seen: set[type]) -> None:
    """Before Python 3.12 Pydantic refuses `typing.TypedDict`; point it at a twin that it takes."""
    if sys.version_info >= (3, 12):
        return
    for cls in mentioned_types(annotation):
        if not isinstance(cls, type) or cls in seen:
            continue
        seen.add(cls)
        if typing.is_typeddict(cls) or dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
            hints = _field_types(cls, names)
            if typing.is_typeddict(cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
                _attach_twin(cls, hints)
            for hint in hints.values():
                _admit_typed_dicts(hint, names, seen)


def _attach_twin(cls: Any, hints: Mapping[str, Any]) -> None:
    # Postponed annotations hide `Required` and `NotRequired` from `__required_keys__`.
    marks = (typing.Required, typing.NotRequired)
    fields = {
        name: hint
        if name in cls.__required_keys__ or get_origin(hint) in marks
        else typing.NotRequired[hint]
        for name, hint in hints.items()
    }
    body = {"__annotations__": fields, "__module__": cls.__module__, "__doc__": cls.__doc__}
    variables = getattr(cls, "__parameters__", ())
    generic: Any = Generic
    bases = (typing_extensions.TypedDict, *([generic[variables]] if variables else []))
    twin: Any = types.new_class(cls.__name__, bases, exec_body=lambda space: space.update(body))
    if hasattr(cls, "__pydantic_config__"):
        twin.__pydantic_config__ = cls.__pydantic_config__

    def schema(source: Any, handler: Any) -> Any:
        return handler.generate_schema(twin[get_args(source)] if get_args(source) else twin)

    cls.__get_pydantic_core_schema__ = staticmethod(schema)
