"""From a function's signature to a JSON Schema and a binding."""

from __future__ import annotations

from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from tercel.errors import ToolDefinitionError
from tercel.tools._binding import VARIADIC, Binding
from tercel.tools._callables import Peeled, memo
from tercel.tools._hints import Scope, read_docstring
from tercel.tools._schema import Schema


@dataclass(frozen=True)
class Reflection:
    description: str
    parameters: Schema
    binding: Binding


def reflect(name: str, peeled: Peeled) -> Reflection:
    """Describe a callable. All methods and partials of one function share the work."""
    cache, doc = memo(peeled.core), peeled.doc
    key = (peeled.bound_count, peeled.bound_names, doc)
    if key not in cache:
        cache[key] = _reflect(name, peeled, doc)
    reflection: Reflection = cache[key]
    return reflection


def _reflect(name: str, peeled: Peeled, doc: str) -> Reflection:
    from tercel.tools._pydantic import ArgumentsModel

    try:
        parameters = peeled.parameters()
    except (TypeError, ValueError) as error:
        raise ToolDefinitionError(
            f'the signature of tool "{name}" cannot be read: {error}.',
            hint="wrap it in a function with annotated parameters.",
        ) from error
    scope = Scope(peeled)
    injected, offered = [], []
    for parameter in parameters:
        _require_named_and_typed(name, parameter)
        if scope.is_injected(parameter.annotation):
            injected.append(parameter)
        else:
            offered.append(parameter.replace(annotation=_resolve(name, parameter, scope)))
    docstring = read_docstring(doc)
    model = ArgumentsModel(name, offered, scope.locals)
    binding = Binding(tuple(parameters), tuple(injected), model.build)
    return Reflection(docstring.description, model.schema(docstring.parameters), binding)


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
