"""From validated JSON arguments to the arguments of a Python call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._callables import peel
from tercel.tools._hints import Scope
from tercel.tools._json import plain, show, show_all
from tercel.tools._schema import Schema

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Binding:
    """How to call one function.

    `build` turns coerced arguments into new Python objects, by parameter name, or raises
    `CallError`. They share nothing with its input, so a tool may change them.
    """

    parameters: tuple[Parameter, ...]
    injected: tuple[Parameter, ...]
    build: Callable[[dict[str, Any]], dict[str, Any]]

    def arrange(
        self, values: Mapping[str, Any], context: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Add the injected values, and split the whole into positional and keyword arguments."""
        keywords = {
            **values,
            **{p.name: context[p.name] for p in self.injected if p.name in context},
        }
        by_position = (p for p in self.parameters if p.kind is Parameter.POSITIONAL_ONLY)
        return [keywords.pop(p.name, p.default) for p in by_position], keywords


def bind_schema(name: str, function: Callable[..., Any], schema: Schema) -> Binding:
    """Pair a schema with a function that takes its JSON arguments as they are."""
    peeled = peel(function)
    try:
        parameters = peeled.parameters()
    except (TypeError, ValueError):  # Some built-in functions do not tell.
        parameters = [Parameter("arguments", Parameter.VAR_KEYWORD)]
    scope = Scope(peeled)
    named = [p for p in parameters if p.kind not in VARIADIC]
    injected = [p for p in named if scope.is_injected(p.annotation)]
    offered = {p.name: p for p in named if p not in injected}
    needed = [key for key, p in offered.items() if p.default is p.empty]
    reserved = {p.name for p in injected} | peeled.bound_names
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)

    def refused(keys: Mapping[str, Any]) -> list[str]:
        return [key for key in keys if key in reserved or not (takes_any or key in offered)]

    if extra := refused(schema["properties"]):
        raise ToolDefinitionError(
            f'the function of tool "{name}" does not take {show_all(extra)} from the model.',
            hint="add the parameter to the function, or remove it from the schema.",
        )
    if absent := [key for key in needed if key not in schema["properties"]]:
        raise ToolDefinitionError(
            f'the function of tool "{name}" needs {show_all(absent)}, which its schema lacks.',
            hint="add it to the schema, give it a default, or annotate it as Injected[...].",
        )

    def build(arguments: dict[str, Any]) -> dict[str, Any]:
        if extra := refused(arguments):
            raise CallError("E_UNEXPECTED_ARG", f"{show(extra[0])} is not a known parameter.")
        if absent := [key for key in needed if key not in arguments]:
            raise CallError("E_MISSING_ARG", f"{show(absent[0])} is required.")
        copy: dict[str, Any] = plain(arguments, max_depth=1000)
        return copy

    return Binding(tuple(named), tuple(injected), build)
