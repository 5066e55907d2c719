"""Progress on stderr: one line redrawn on a terminal, a few plain lines anywhere else."""

from __future__ import annotations

import shutil
import sys
import time
from contextlib import suppress

from tercel._runtime import check_cancelled

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10.0


def format_size(size_bytes: int) -> str:
    for unit, scale, digits in (("GB", 1e9, 1), ("MB", 1e6, 0), ("kB", 1e3, 0)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.{digits}f} {unit}"
    return f"{size_bytes} B"


def announce(text: str) -> None:
    _write(f"{text}\n")


def _write(text: str) -> None:
    # A closed or missing stderr is no reason to lose a download.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


class Progress:
    """Reports one long step. Each `update` is also where a cancelled caller stops it."""

    def __init__(self, label: str, total_bytes: int, *, quiet: bool = False) -> None:
        self._label = label
        self._total_bytes = total_bytes
        self._quiet = quiet
        self._shown_at = time.monotonic()
        self._redraws = False
        with suppress(ValueError, AttributeError):
            self._redraws = sys.stderr.isatty()

    def __enter__(self) -> Progress:
        self._show(0)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._show(self._total_bytes)
        if self._redraws and not self._quiet:
            _write("\n")

    def update(self, done_bytes: int) -> None:
        check_cancelled()
        interval = _REDRAW_SECONDS if self._redraws else _LOG_SECONDS
        if time.monotonic() - self._shown_at >= interval:
            self._show(done_bytes)

    def _show(self, done_bytes: int) -> None:
        if self._quiet:
            return
        self._shown_at = time.monotonic()
        percent = 100 * done_bytes // max(self._total_bytes, 1)
        line = f"{self._label}: {percent:3}% of {format_size(self._total_bytes)}"
        # A line that wraps cannot be redrawn.
        width = shutil.get_terminal_size().columns - 1
        _write(f"\r{line[-width:]}" if self._redraws else f"{line}\n")
