"""From a plain function to a command.

A command declares typer's arguments and options as usual, and may also take:

- a parameter of type `Terminal`, through which it writes (`print` goes to stderr);
- `as_json: JsonFlag = False`, which makes its errors JSON too;
- parameters whose type is a dataclass of options, such as `RouterOptions`. Each field becomes an
  option, so a flag that is added there reaches every command.

To fail, it raises `TercelConfigError` (exit 2) or another `TercelError` (exit 1); or, once it has
reported the failure itself, `typer.Exit(1)`. What a guard or the user stopped ends with
`typer.Exit(BLOCKED)`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter
from typing import Annotated, Any

import typer

from tercel.cli._terminal import Terminal

BLOCKED = 3

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for errors too.")]

_CONTEXT = Parameter("typer_context", Parameter.KEYWORD_ONLY, annotation=typer.Context)


def from_variable(flag: str, metavar: str, variable: str, help_text: str) -> Any:
    """An option that an environment variable may give. A blank one counts as unset."""

    def trim(context: typer.Context, param: typer.CallbackParam, value: str | None) -> str | None:
        source = context.get_parameter_source(param.name or "")
        return value.strip() or None if value and source and source.name == "ENVIRONMENT" else value

    return typer.Option(flag, metavar=metavar, envvar=variable, callback=trim, help=help_text)


def add_command(app: typer.Typer, name: str, function: Callable[..., None]) -> None:
    parameters = _parameters(function)
    terminals = [p.name for p in parameters if p.annotation is Terminal]
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }
    members = {key: _parameters(group) for key, group in groups.items()}

    def command(typer_context: typer.Context, **values: Any) -> None:
        terminal: Terminal = typer_context.obj
        terminal.begin(json=values.get("as_json", False))
        for key, group in groups.items():
            values[key] = group(**{p.name: values.pop(p.name) for p in members[key]})
        function(**values, **dict.fromkeys(terminals, terminal))

    shown = [
        member.replace(kind=Parameter.KEYWORD_ONLY)
        for parameter in parameters
        if parameter.name not in terminals
        for member in members.get(parameter.name, [parameter])
    ]
    command.__dict__["__signature__"] = inspect.Signature([_CONTEXT, *shown])
    command.__annotations__ = {p.name: p.annotation for p in (_CONTEXT, *shown)}
    app.command(name, help=inspect.getdoc(function))(command)


def _parameters(function: Any) -> list[Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())
