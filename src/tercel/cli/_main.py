"""The way in: run one command, and turn however it ends into a message and an exit code."""

from __future__ import annotations

import errno
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile

import typer

from tercel.cli._app import app
from tercel.cli._streams import abandon_stdout, prepare_streams
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.tools._render import describe_exception

_FAILED = 1
_WRONG_USAGE = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141

# What lasts as long as the process. Collecting a context manager would run its clean-up.
_for_good = ExitStack()
_log = logging.getLogger("tercel.cli")


def main(args: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    Without `args` it reads `sys.argv` and takes the process for its own: stdout stays guarded
    afterwards, since a tool that timed out, or an exit handler, may still print.
    """
    words = sys.argv[1:] if args is None else list(args)
    prepare_streams()
    with ExitStack() as cleanup:
        # A guess, for errors in the arguments themselves. The parsed flag replaces it.
        wants_json = "--json" in takewhile(lambda word: word != "--", words)
        terminal = Terminal(_for_good if args is None else cleanup, json=wants_json)
        try:
            _invoke(words or ["--help"], terminal)
        except typer.Exit as stop:
            return stop.exit_code
        except BrokenPipeError:
            abandon_stdout()
            return _PIPE_CLOSED
        except (Exception, KeyboardInterrupt) as error:
            _log.debug("the command failed", exc_info=error)
            info, code = _explain(error)
            with suppress(OSError, KeyboardInterrupt):
                terminal.fail(info)
            return code
        finally:
            terminal.clear_status()
    return 0


def _invoke(words: list[str], terminal: Terminal) -> None:
    # Not `app()`, which reports some errors in its own way and hides others.
    group = typer.main.get_command(app)
    with group.make_context("tercel", words, obj=terminal) as context:
        group.invoke(context)


def _explain(error: BaseException) -> tuple[ErrorInfo, int]:
    match error:
        case KeyboardInterrupt() | typer.Abort():
            return ErrorInfo("E_INTERRUPTED", "interrupted."), _INTERRUPTED
        case TercelConfigError():
            return error.info, _WRONG_USAGE
        case TercelError():
            return error.info, _FAILED
        case typer.TyperException():
            command = getattr(getattr(error, "ctx", None), "command_path", "tercel")
            hint = f'see "{command} --help".'
            return ErrorInfo("E_USAGE", error.format_message(), hint), _WRONG_USAGE
        case OSError(errno=number) if number in errno.errorcode:
            return ErrorInfo("E_IO", str(error)), _FAILED
    hint = "this is a fault in tercel; set TERCEL_DEBUG=1 for a traceback to report."
    return ErrorInfo("E_INTERNAL", describe_exception(error), hint), _FAILED
