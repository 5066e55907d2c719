"""All that a command shows: results on stdout, everything else on stderr.

Text from users, models and tools passes through here, so nothing is read as markup, and control
characters are shown rather than obeyed.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from tercel.cli._streams import guard_stdout
from tercel.errors import ErrorInfo
from tercel.tools import jsonable

if TYPE_CHECKING:
    from rich.console import RenderableType

# Controls but tab and newline, the overrides of writing direction, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNLIMITED_WIDTH = 10_000


def printable(text: str) -> str:
    """`text` with each character that a terminal would act on written as its escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


class Terminal:
    """A command's output. A `style` is rich's, and shows only on a terminal.

    Attributes:
        json: `--json` was given, so stdout is to hold nothing but JSON.
        stdout: the stream of results itself, for a command that speaks a protocol on it.
    """

    def __init__(self, cleanup: ExitStack, *, json: bool = False) -> None:
        self.json = json
        self._cleanup = cleanup
        self.stdout: TextIO = sys.stdout
        self._err: TextIO = sys.stderr
        self._line_is_open = False
        self._status_width = 0
        self._is_prompting = False

    def begin(self, *, json: bool) -> None:
        """Take stdout for results alone, and show tercel's log, before any user's code runs."""
        self.json = json
        self.stdout = self._cleanup.enter_context(guard_stdout())
        logger, handler = logging.getLogger("tercel"), _LogHandler(self)
        self._cleanup.callback(logger.setLevel, logger.level)
        self._cleanup.callback(setattr, logger, "propagate", logger.propagate)
        self._cleanup.callback(logger.removeHandler, handler)
        debug = os.environ.get("TERCEL_DEBUG", "").strip() not in ("", "0")
        logger.setLevel(logging.DEBUG if debug else logging.INFO)
        logger.propagate = False  # A tools file that sets up logging would show each line twice.
        logger.addHandler(handler)

    def write(self, text: str, style: str = "") -> None:
        """Add to the current line of results."""
        if text:
            self.clear_status()
            self._line_is_open = not text.endswith("\n")
            self._emit(_styled(text, style, self.stdout))

    def end_line(self) -> None:
        if self._line_is_open:
            self.write("\n")

    def print(self, text: str = "", style: str = "") -> None:
        """Write whole lines of results."""
        self.end_line()
        self.write(text if text.endswith("\n") else f"{text}\n", style)

    def print_json(self, value: object) -> None:
        """Write `value` as one line of ASCII, which survives any console's encoding."""
        self.print(json.dumps(jsonable(value)))

    def report(self, value: object, text: str) -> None:
        """Write `text`, or with `--json` `value`."""
        self.print(json.dumps(jsonable(value)) if self.json else text)

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Write aligned columns. A row is never wrapped, so it can be copied or searched."""
        from rich.table import Table
        from rich.text import Text

        table = Table(box=None, pad_edge=False)
        for title in header:
            table.add_column(Text(printable(title)))
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self.end_line()
        self.clear_status()
        lines = _render(table, self.stdout).splitlines()
        self._emit("".join(f"{line.rstrip()}\n" for line in lines))

    def note(self, text: str, style: str = "dim") -> None:
        """Write a line that is not a result."""
        self.clear_status()
        with suppress(OSError):
            self.end_line()
        self._emit_note(f"{_styled(text, style, self._err)}\n")

    def status(self, text: str) -> None:
        """Say what is taking time. On a terminal, whatever is shown next replaces it."""
        if self._is_prompting:
            return
        if not self._err.isatty() or self._line_is_open:
            self.note(text)
            return
        self.clear_status()
        text = " ".join(printable(f"{text}...").split())[: _columns(self._err) - 1]
        self._status_width = len(text)
        self._emit_note(f"{_styled(text, 'dim', self._err)}\r")

    @contextmanager
    def prompting(self) -> Iterator[None]:
        """Keep any status off the line on which the user types."""
        self._is_prompting = True
        self.clear_status()
        try:
            yield
        finally:
            self._is_prompting = False

    def clear_status(self) -> None:
        if width := self._status_width:
            self._status_width = 0
            self._emit_note(f"\r{' ' * width}\r")

    def fail(self, error: ErrorInfo) -> None:
        """Report a failure: on stderr, or with `--json` as the result."""
        if self.json:
            self.print_json({"status": "error", "error": error})
        else:
            self.note(str(error), "red")

    def _emit(self, text: str) -> None:
        try:
            self.stdout.write(text)
            self.stdout.flush()
        except OSError as error:
            if error.errno == errno.EINVAL:  # How Windows reports a pipe whose reader has left.
                raise BrokenPipeError from error
            raise

    def _emit_note(self, text: str) -> None:
        # Losing stderr is no reason to lose the result.
        with suppress(OSError, ValueError):
            self._err.write(text)
            self._err.flush()


def _columns(stream: TextIO) -> int:
    with suppress(OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or 80
    return 80


def _styled(text: str, style: str, stream: TextIO) -> str:
    if not (style and stream.isatty()):
        return printable(text)
    from rich.text import Text

    return _render(Text(printable(text), style), stream)


def _render(item: RenderableType, stream: TextIO) -> str:
    from rich.console import Console, detect_legacy_windows

    # An old Windows console would show the escapes as they are.
    has_styles = stream.isatty() and not detect_legacy_windows()
    no_color = bool(os.environ.get("NO_COLOR", "").strip())
    console = Console(
        file=stream, width=_UNLIMITED_WIDTH, force_terminal=has_styles, no_color=no_color
    )
    # Captured, since rich answers a closed pipe by leaving the process.
    with console.capture() as capture:
        console.print(item, end="")
    return capture.get()


class _LogHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._terminal.note(f"warning: {record.getMessage()}", "yellow")
        elif record.levelno >= logging.INFO:
            self._terminal.status(record.getMessage())
        else:
            self._terminal.note(self.format(record))
