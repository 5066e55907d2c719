"""All that a command reads and shows: results on stdout, everything else on stderr.

Text from users, models and tools passes through here, so nothing is read as markup, and control
characters are shown rather than obeyed.
"""

from __future__ import annotations

import errno
import io
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from tercel._settings import DEFAULT_LIMITS
from tercel._text import encoding_of, not_text
from tercel.errors import ErrorInfo, TercelError
from tercel.tools import jsonable

# Controls but tab and newline, the overrides of writing direction, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STDOUT, _STDERR = 1, 2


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
        self.stdout = self._cleanup.enter_context(_guard_stdout())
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
            try:
                print(_styled(text, style, self.stdout), end="", file=self.stdout, flush=True)
            except OSError as error:
                if error.errno == errno.EINVAL:  # How Windows reports a pipe whose reader has left.
                    raise BrokenPipeError from error
                raise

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
        from rich.cells import cell_len, set_cell_size

        table = [[" ".join(printable(cell).split()) for cell in row] for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        for row in table:
            line = "  ".join(map(set_cell_size, row, widths)).rstrip()
            self.print(line, "bold" if row is table[0] else "")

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
        text = " ".join(printable(f"{text}...").split())[: shutil.get_terminal_size().columns - 1]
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

    def _emit_note(self, text: str) -> None:
        # Losing stderr is no reason to lose the result.
        with suppress(OSError, ValueError):
            print(text, end="", file=self._err, flush=True)


def _styled(text: str, style: str, stream: TextIO) -> str:
    if not (style and stream.isatty()) or os.environ.get("NO_COLOR", "").strip():
        return printable(text)
    from rich.console import Console
    from rich.style import Style

    console = Console(file=stream)
    shows_escapes = console.legacy_windows or console.is_dumb_terminal
    return printable(text) if shows_escapes else Style.parse(style).render(printable(text))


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


def prepare_streams() -> None:
    """Stand in for closed streams, and let the others take characters that they cannot encode."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)


@contextmanager
def _guard_stdout() -> Iterator[TextIO]:
    """Yield the only way to stdout. All else that is written there goes to stderr.

    The descriptor itself is redirected, so this holds for C libraries and child processes too.
    """
    stdout = sys.stdout
    if not _is_descriptor(stdout, _STDOUT):
        with redirect_stdout(sys.stderr):
            yield stdout
        return
    stdout.flush()
    results = os.fdopen(os.dup(_STDOUT), "w", encoding=stdout.encoding, errors=stdout.errors)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield results
    finally:
        with suppress(OSError, ValueError):
            stdout.flush()
        os.dup2(results.fileno(), _STDOUT)
        with suppress(OSError):
            results.close()


def abandon_stdout() -> None:
    """After a broken pipe, keep Python from flushing to it again, and complaining, as it exits."""
    if _is_descriptor(sys.stdout, _STDOUT):
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)


def _is_descriptor(stream: TextIO, descriptor: int) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return stream.fileno() == descriptor
    return False


def read_stdin() -> str:
    """All of stdin as one request."""
    with closing(read_requests(whole=True)) as requests:
        return next(requests, "")


def read_requests(*, whole: bool = False) -> Generator[str, None, None]:
    """Each line of stdin as soon as it arrives, or the `whole` of it."""
    stdin: Any = sys.stdin
    buffer: Any = getattr(stdin, "buffer", None)
    if is_wrapped := hasattr(buffer, "peek"):
        stdin = io.TextIOWrapper(buffer, encoding_of(buffer.peek(3)[:3]), "surrogateescape")
    limit = DEFAULT_LIMITS.max_request_bytes
    try:
        while text := (stdin.read if whole else stdin.readline)(limit + 1):
            if len(text) > limit:
                message = f"the request on stdin is over the limit of {limit} bytes."
                raise TercelError(message, code="E_LIMIT", hint="shorten it.")
            if b"\0" in text.encode():  # That fails too, but only in a line with an undecoded byte.
                raise UnicodeError
            yield text.removeprefix("\ufeff")
    except UnicodeError as error:
        raise not_text("stdin", "send it as UTF-8.") from error
    finally:
        if is_wrapped:
            stdin.detach()
