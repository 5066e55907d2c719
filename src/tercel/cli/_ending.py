"""Running one command, and turning however it ends into a message and an exit code."""

from __future__ import annotations

import errno
import logging
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import takewhile

import typer

from tercel.cli._app import make_app
from tercel.cli._streams import abandon_stdout, prepare_streams
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.models._machine import is_out_of_memory
from tercel.tools._render import describe_exception

_FAILED = 1
_WRONG_USAGE = 2
INTERRUPTED = 130
_PIPE_CLOSED = 141

_log = logging.getLogger("tercel.cli")


def run_command(
    words: list[str], cleanup: ExitStack, interruptible: AbstractContextManager[None]
) -> int:
    """Run a command inside `interruptible`, and return its exit code."""
    prepare_streams()
    # A guess, for errors in the arguments themselves. The parsed flag replaces it.
    terminal = Terminal(cleanup, json="--json" in takewhile(lambda word: word != "--", words))
    try:
        with interruptible:
            _invoke(words or ["--help"], terminal)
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


def _invoke(words: list[str], terminal: Terminal) -> None:
    # Not `app()`, which reports some errors in its own way and hides others.
    group = typer.main.get_command(make_app(words[0]))
    with group.make_context("tercel", words, obj=terminal) as context:
        group.invoke(context)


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
