"""Ctrl-C, a full disk, and a measure of work that does not depend on the machine's speed."""

import _thread
import signal
import sys
import threading
from contextlib import contextmanager

import pytest


@pytest.fixture(params=["signal", "as on Windows"])
def ctrl_c(request, monkeypatch):
    """A function that presses it, from any thread. On Windows, that wakes no thread that waits."""
    main = threading.main_thread().ident
    if request.param == "signal" and not hasattr(signal, "pthread_kill"):
        pytest.skip("needs POSIX signals")
    monkeypatch.setattr("tercel._runtime._CLEAN_UP_SECONDS", 120)
    # A test run that was started in the background hands down an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    if request.param == "signal":
        yield lambda: signal.pthread_kill(main, signal.SIGINT)
    else:
        yield _thread.interrupt_main
    signal.signal(signal.SIGINT, before)


@contextmanager
def disk_full_at(size_bytes):
    """The system lets no file grow past this size: a write that would is cut short, and fails."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # An import in here would otherwise leave a cut file of bytecode behind.
    bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = bytecode


def lines_run(job):
    """How many lines of Python `job` runs in this thread."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(before)
    return count


def assert_linear(job, size):
    """`job(size)` does little more than ten times the work at ten times the size."""
    job(2)  # Imports and caches.
    small, large = (lines_run(lambda n=n: job(n)) for n in (size, 10 * size))
    assert small < large <= 12 * small
