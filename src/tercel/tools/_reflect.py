"""From a function's signature to a JSON Schema. Imported on first use, as Pydantic is slow."""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
import sys
import textwrap
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from inspect import Parameter
from typing import Annotated, Any, Generic, Literal, get_args, get_origin

import typing_extensions
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticUndefined, core_schema

from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._callables import VARIADIC, Binding, Peeled, Scope, mentioned_types
from tercel.tools._json import plain, show_location
from tercel.tools._schema import Schema

_MAX_REASON_CHARS = 200
_OPENING_SECTION = re.compile(r"\A((?:Args|Arguments|Parameters|Attributes):\n)(\S.*(?:\n.+)*)")


def reflect(name: str, peeled: Peeled) -> tuple[str, Schema, Binding]:
    """A callable's description, parameters and binding.

    They come from a Pydantic model with one field for each parameter. Fields are numbered and carry
    the real name as an alias, since a parameter may be called `_hidden`, `model_config` or `copy`.
    """
    try:
        parameters = peeled.parameters()
    except (TypeError, ValueError) as error:
        raise ToolDefinitionError(
            f'the signature of tool "{name}" cannot be read: {error}.',
            hint="wrap it in a function with annotated parameters.",
        ) from error
    scope = Scope(peeled)
    injected, fields = [], dict[str, Parameter]()
    for parameter in parameters:
        _require_named_and_typed(name, parameter)
        if scope.is_injected(parameter.annotation):
            injected.append(parameter)
        else:
            annotation = _resolve(name, parameter, scope)
            fields[f"field_{len(fields)}"] = parameter.replace(annotation=annotation)
    try:
        model, schema = _compile(fields, scope.locals)
    except Exception as error:
        raise _blame(name, fields.values(), scope.locals, error) from error
    description, documented = _read_docstring(peeled.doc)
    for parameter in fields.values():
        node = schema["properties"].get(_key(parameter), {})
        if text := _annotated_text(parameter.annotation) or documented.get(parameter.name):
            node.setdefault("description", text)
        if _has_python_default(parameter):
            node.pop("default", None)
            with suppress(Exception):
                node["default"] = plain(parameter.default)
    return description, schema, Binding(parameters, injected, partial(_build, model, fields))


def _build(
    model: type[BaseModel], fields: Mapping[str, Parameter], arguments: dict[str, Any]
) -> dict[str, Any]:
    # As JSON, so that a strict model too takes a date as text and an enum by value.
    try:
        values = model.model_validate_json(json.dumps(arguments))
    except ValidationError as error:
        raise _explain(error, arguments) from error
    return {
        parameter.name: getattr(values, field)
        for field, parameter in fields.items()
        if field in values.model_fields_set or not _has_python_default(parameter)
    }


def _require_named_and_typed(name: str, parameter: Parameter) -> None:
    label = parameter.name
    if parameter.kind in VARIADIC:
        by_position = parameter.kind is Parameter.VAR_POSITIONAL
        stars, cure = ("*", "list[str]") if by_position else ("**", "dict[str, str]")
        raise ToolDefinitionError(
            f'tool "{name}" takes "{stars}{label}", which a model cannot fill.',
            hint=f'name each parameter, or take one such as "{label}: {cure}". '
            "If a decorator added it, that decorator needs functools.wraps.",
        )
    if parameter.annotation is parameter.empty:
        kind = type(parameter.default)
        example = kind.__name__ if kind in (bool, int, float, list, dict) else "str"
        raise ToolDefinitionError(
            f'tool "{name}" has no type for "{label}".',
            hint=f'pass the method of an instance, as in "instance.{name}".'
            if label in ("self", "cls")
            else f'annotate it, for example "{label}: {example}".',
        )


def _resolve(name: str, parameter: Parameter, scope: Scope) -> Any:
    try:
        return scope.resolve(parameter.annotation)
    except Exception as error:
        raise ToolDefinitionError(
            f'the type of "{parameter.name}" in tool "{name}" cannot be resolved: {error}.',
            hint="define or import it at the top level of the module, outside TYPE_CHECKING.",
        ) from error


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
    tool: str, parameters: Iterable[Parameter], names: dict[str, Any], error: Exception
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
    (description, documented), hints = _read_docstring(cls.__doc__ or ""), _field_types(cls, {})
    for name, field in schema.get("properties", {}).items():
        if text := _annotated_text(hints.get(name)) or documented.get(name):
            field.setdefault("description", text)
    if documented and "description" in schema:
        schema["description"] = description
    return schema


def _annotated_text(annotation: Any) -> str | None:
    """The description in `Annotated[int, "how long"]`, also when it is optional."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        for item in reversed(arguments[1:]):
            if isinstance(text := getattr(item, "documentation", item), str):
                return text
        return _annotated_text(arguments[0])
    if origin in (typing.Union, types.UnionType, typing.Required, typing.NotRequired):
        members = [member for member in arguments if member is not type(None)]
        return _annotated_text(members[0]) if len(members) == 1 else None
    return None


@lru_cache(maxsize=1024)
def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Split the prose from the parameters; other sections are of no use to a model."""
    text = inspect.cleandoc(text).strip()
    if "\n" not in text and not text.startswith(":"):
        return text, {}
    import docstring_parser

    # Dedenting flattens a section that starts on the first line. Restore it, and start with a
    # newline so that the parser does not flatten it again.
    text = _OPENING_SECTION.sub(lambda match: match[1] + textwrap.indent(match[2], "    "), text)
    try:
        parsed = docstring_parser.parse(f"\n{text}")
    except Exception:  # It raises more than its own ParseError, and prose is never a mistake.
        return text, {}
    parameters = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in parsed.params
        if parameter.description
        for name in parameter.arg_name.split(",")
    }
    return (parsed.description or "").strip(), parameters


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
