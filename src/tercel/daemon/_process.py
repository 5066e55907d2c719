"""Suiting the system's defaults to a process that serves for months. Each is only an attempt."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress

_OPEN_FILES = 4096
_M_ARENA_MAX = -8


def allow_open_files() -> None:
    """macOS starts a process with 256, which is fewer than the requests that may wait."""
    if sys.platform != "win32":
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if most == resource.RLIM_INFINITY else min(_OPEN_FILES, most)
        if 0 <= allowed < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def share_one_heap() -> None:
    """glibc gives threads up to eight heaps for each core, and each keeps what it once needed.

    As threads come and go, the process then grows although nothing leaks. Python's threads take
    turns anyway, so they lose nothing by sharing.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        with suppress(AttributeError, OSError):  # Another C library.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
