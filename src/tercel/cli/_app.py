"""From plain functions to commands, and running one to its message and exit code.

Only the command that was asked for is imported. Each of its parameters is one of these:

- an `option`, a `flag` or an `argument`;
- `terminal`, through which it writes (`print` goes to stderr);
- `resources`, an `ExitStack` that is closed when the command ends;
- a dataclass whose fields are more of the same, such as `RouterOptions`. An option that is added
  there reaches every command.

To fail, it raises `TercelConfigError` (exit 2) or another `TercelError` (exit 1); or, once it has
reported the failure itself, `typer.Exit`.
"""

from __future__ import annotations

import errno
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import is_dataclass
from importlib import import_module
from inspect import Parameter
from itertools import takewhile
from typing import Any

import typer

from tercel import __version__
from tercel._machine import is_out_of_memory
from tercel.cli._terminal import Terminal, abandon_stdout, prepare_streams
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.tools import describe_exception

# Each command's module, and its function there or its group of commands.
_COMMANDS = {
    "run": ("_run", "run"),
    "chat": ("_run", "chat"),
    "serve": ("_serve", "serve"),
    "tools": ("_tools", "show_tools"),
    "mcp": ("_serve", "serve_mcp"),
    "doctor": ("_models", "doctor"),
    "models": ("_models", "app"),
    "eval": ("_eval", "app"),
    "learn": ("_eval", "learn"),
    "memory": ("_memory", "app"),
}
_SERVERS = ("serve", "mcp")  # All others take --json.

FAILED = 1
_WRONG_USAGE = 2
BLOCKED = 3
INTERRUPTED = 130
_PIPE_CLOSED = 141

_log = logging.getLogger("tercel.cli")


def option(metavar: str, help: str, *names: str, default: Any = None, **settings: Any) -> Any:
    """Without `names` it has its parameter's. A `default` of `...` makes it required."""
    return typer.Option(default, *names, metavar=metavar, help=help, **settings)


def flag(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(False, name, help=help, **settings)


def argument(metavar: str, help: str, default: Any = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=help)


def from_variable(variable: str, metavar: str, help: str, *names: str) -> Any:
    """An option that an environment variable may give. A blank one counts as unset."""

    def trim(context: typer.Context, param: typer.CallbackParam, value: str | None) -> str | None:
        source = context.get_parameter_source(param.name or "")
        return value.strip() or None if value and source and source.name == "ENVIRONMENT" else value

    return option(metavar, help, *names, envvar=variable, callback=trim)


def group(help: str, commands: dict[str, Callable[..., None]], **settings: Any) -> typer.Typer:
    app = typer.Typer(help=help, rich_markup_mode=None, **settings)
    for name, function in commands.items():
        _add_command(app, name, function)
    return app


def _add_command(app: typer.Typer, name: str, function: Callable[..., None]) -> None:
    def command(
        context: typer.Context,
        as_json: bool = flag("--json", "Print JSON, for errors too."),
        **values: Any,
    ) -> None:
        context.obj.begin(json=name not in _SERVERS and as_json)
        with ExitStack() as resources:
            _call(function, values | {"terminal": context.obj, "resources": resources})

    context, as_json, _ = _parameters(command)
    shown = [context, *_options(function), *[as_json] * (name not in _SERVERS)]
    command.__dict__["__signature__"] = inspect.Signature(shown)
    command.__annotations__ = {one.name: one.annotation for one in shown}
    app.command(name, help=inspect.getdoc(function))(command)


def _parameters(function: Any) -> list[Parameter]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [one.replace(kind=Parameter.KEYWORD_ONLY) for one in parameters]


def _options(function: Any) -> Iterator[Parameter]:
    for one in _parameters(function):
        if is_dataclass(one.annotation):
            yield from _options(one.annotation)
        elif one.default is not one.empty:
            yield one


def _call(function: Any, values: dict[str, Any]) -> Any:
    given = {
        one.name: _call(one.annotation, values)
        if is_dataclass(one.annotation)
        else values[one.name]
        for one in _parameters(function)
    }
    return function(**given)


def make_app(first_word: str = "--help") -> typer.Typer:
    """The app, with as many of its commands as a line that starts with `first_word` can need."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    app.callback()(_tercel)
    needs_all = first_word not in (*_COMMANDS, "--version")
    for name, (module, attribute) in _COMMANDS.items():
        if needs_all or name == first_word:
            command = getattr(import_module(f"tercel.cli.{module}"), attribute)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                _add_command(app, name, command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tercel {__version__}")
        raise typer.Exit


def _tercel(
    version: bool = flag("--version", "Show the version.", callback=_print_version, is_eager=True),
) -> None:
    """Make a small local model call your Python functions."""


def run_command(
    words: list[str], cleanup: ExitStack, interruptible: AbstractContextManager[None]
) -> int:
    """Run a command inside `interruptible`, and return its exit code."""
    prepare_streams()
    # A guess, for errors in the arguments themselves. The parsed flag replaces it.
    terminal = Terminal(cleanup, json="--json" in takewhile(lambda word: word != "--", words))
    try:
        with interruptible:
            # Not `app()`, which reports some errors in its own way and hides others.
            root = typer.main.get_command(make_app(*words[:1]))
            with root.make_context("tercel", words or ["--help"], obj=terminal) as context:
                root.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except BrokenPipeError:
        abandon_stdout()
        return _PIPE_CLOSED
    except (Exception, KeyboardInterrupt) as error:
        _log.debug("the command failed", exc_info=error)
        info, code = _explain(error)
        with suppress(KeyboardInterrupt):
            try:
                terminal.fail(info)
            except OSError:  # Stdout itself is what failed.
                terminal.note(str(info), "red")
        return code
    finally:
        terminal.clear_status()
    return 0


def _explain(error: BaseException) -> tuple[ErrorInfo, int]:
    # While a module is being imported, Ctrl-C may come wrapped in another error.
    if isinstance(error.__cause__, KeyboardInterrupt):
        error = error.__cause__
    match error:
        case KeyboardInterrupt() | typer.Abort():
            return ErrorInfo("E_INTERRUPTED", "interrupted."), INTERRUPTED
        case TercelConfigError():
            return error.info, _WRONG_USAGE
        case TercelError():
            return error.info, FAILED
        case typer.TyperException():
            command = getattr(getattr(error, "ctx", None), "command_path", "tercel")
            hint = f'see "{command} --help".'
            return ErrorInfo("E_USAGE", error.format_message(), hint), _WRONG_USAGE
        case _ if is_out_of_memory(error):
            hint = "free some memory, or raise this process's limit."
            return ErrorInfo("E_OUT_OF_MEMORY", "there is too little memory.", hint), FAILED
        case OSError(errno=number) if number in errno.errorcode:
            return ErrorInfo("E_IO", str(error)), FAILED
    hint = "this is a fault in tercel; set TERCEL_DEBUG=1 for a traceback to report."
    return ErrorInfo("E_INTERNAL", describe_exception(error), hint), FAILED
