"""Progress on stderr: one line redrawn on a terminal, a few plain lines anywhere else."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tercel._machine import format_size
from tercel._runtime import check_cancelled

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10.0


def announce(text: str, end: str = "\n") -> None:
    # A closed or missing stderr is no reason to lose a download.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + end)
        sys.stderr.flush()


@contextmanager
def progress(label: str, total_bytes: int, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Report one long step, through a function of the bytes done that stops a cancelled caller."""
    redraws, shown_at = False, 0.0
    with suppress(ValueError, AttributeError):
        redraws = sys.stderr.isatty() and not quiet

    def show(done_bytes: int) -> None:
        nonlocal shown_at
        shown_at = time.monotonic()
        percent = 100 * done_bytes // max(total_bytes, 1)
        line = f"{label}: {percent:3}% of {format_size(total_bytes)}"
        if redraws:  # A line that wraps cannot be redrawn.
            announce(f"\r{line[1 - shutil.get_terminal_size().columns :]}", end="")
        elif not quiet:
            announce(line)

    def update(done_bytes: int) -> None:
        check_cancelled()
        if time.monotonic() - shown_at >= (_REDRAW_SECONDS if redraws else _LOG_SECONDS):
            show(done_bytes)

    try:
        show(0)
        yield update
        show(total_bytes)
    finally:
        if redraws:
            announce("")
