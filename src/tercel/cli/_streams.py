"""The standard streams, whatever their encoding and whoever else writes to them."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from tercel._settings import DEFAULT_LIMITS
from tercel._text import encoding_of, not_text
from tercel.errors import TercelError

_STDOUT, _STDERR = 1, 2
_STDIN = "stdin", "send it as UTF-8."
_MAX_REQUEST_CHARS = DEFAULT_LIMITS.max_request_bytes


def prepare_streams() -> None:
    """Stand in for closed streams, and let the others take characters that they cannot encode."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)


@contextmanager
def guard_stdout() -> Iterator[TextIO]:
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


def read_stdin() -> str:
    """All of stdin as one request."""
    with _decoded_stdin() as stdin:
        return _checked(stdin.read(_MAX_REQUEST_CHARS + 1))


def read_stdin_lines() -> Generator[str, None, None]:
    """Each line of stdin, as soon as it arrives."""
    with _decoded_stdin() as stdin:
        while line := stdin.readline(_MAX_REQUEST_CHARS + 1):
            yield _checked(line)


def _is_descriptor(stream: TextIO, descriptor: int) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return stream.fileno() == descriptor
    return False


@contextmanager
def _decoded_stdin() -> Iterator[TextIO]:
    buffer: Any = getattr(sys.stdin, "buffer", None)
    if not hasattr(buffer, "peek"):
        yield sys.stdin
        return
    stdin = io.TextIOWrapper(buffer, encoding_of(buffer.peek(3)[:3]), "surrogateescape")
    try:
        yield stdin
    except UnicodeError as error:
        raise not_text(*_STDIN) from error
    finally:
        stdin.detach()


def _checked(text: str) -> str:
    if len(text) > _MAX_REQUEST_CHARS:
        raise TercelError(
            f"the request on stdin is over the limit of {_MAX_REQUEST_CHARS} bytes.",
            code="E_LIMIT",
            hint="shorten it.",
        )
    if "\0" in text:
        raise not_text(*_STDIN)
    try:
        text.encode()  # It fails on a byte that was not decoded, but only in the line that has it.
    except UnicodeError:
        raise not_text(*_STDIN) from None
    return text.removeprefix("\ufeff")
