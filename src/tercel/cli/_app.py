"""The commands by name, and running one to its message and exit code.

Only the command that was asked for is imported.
"""

from __future__ import annotations

import errno
import logging
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from itertools import takewhile
from typing import Annotated

import typer

from tercel import __version__
from tercel._machine import is_out_of_memory
from tercel.cli._command import add_command
from tercel.cli._streams import abandon_stdout, prepare_streams
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.tools import describe_exception

# Each command's module, and its function there or its group of commands.
_COMMANDS = {
    "run": ("_run", "run"),
    "chat": ("_run", "chat"),
    "serve": ("_serve", "serve"),
    "tools": ("_tools", "show_tools"),
    "mcp": ("_mcp", "serve_mcp"),
    "doctor": ("_doctor", "doctor"),
    "models": ("_models", "app"),
    "eval": ("_eval", "app"),
    "learn": ("_learn", "learn"),
    "memory": ("_memory", "app"),
}

_FAILED = 1
_WRONG_USAGE = 2
INTERRUPTED = 130
_PIPE_CLOSED = 141

_log = logging.getLogger("tercel.cli")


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
                add_command(app, name, command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tercel {__version__}")
        raise typer.Exit


def _tercel(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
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
            group = typer.main.get_command(make_app(*words[:1]))
            with group.make_context("tercel", words or ["--help"], obj=terminal) as context:
                group.invoke(context)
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
            return error.info, _FAILED
        case typer.TyperException():
            command = getattr(getattr(error, "ctx", None), "command_path", "tercel")
            hint = f'see "{command} --help".'
            return ErrorInfo("E_USAGE", error.format_message(), hint), _WRONG_USAGE
        case _ if is_out_of_memory(error):
            hint = "free some memory, or raise this process's limit."
            return ErrorInfo("E_OUT_OF_MEMORY", "there is too little memory.", hint), _FAILED
        case OSError(errno=number) if number in errno.errorcode:
            return ErrorInfo("E_IO", str(error)), _FAILED
    hint = "this is a fault in tercel; set TERCEL_DEBUG=1 for a traceback to report."
    return ErrorInfo("E_INTERNAL", describe_exception(error), hint), _FAILED
