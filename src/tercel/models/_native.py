"""What native runtimes need of the process: no exit under a running call, and no fork after one."""

from __future__ import annotations

import atexit
import os
import threading
import weakref

from tercel.errors import BackendError, TercelConfigError

exiting = threading.Event()

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_engine_processes: set[int] = set()


def native_lock() -> threading.Lock:
    """A lock to hold around native work, after `check_not_exiting`. The exit waits for it."""
    _locks.add(lock := threading.Lock())
    return lock


def must_stop() -> bool:
    # The main thread may still have other exit handlers to run, and the exit waits for those.
    return exiting.is_set() and threading.current_thread() is not threading.main_thread()


def check_not_exiting() -> None:
    if must_stop():
        raise BackendError(
            "E_BACKEND_UNREACHABLE", "the engine has stopped: the process is ending."
        )


def note_engine_loading() -> None:
    _engine_processes.add(os.getpid())


def check_not_forked() -> None:
    """A forked child has none of the engine's threads: an old engine hangs, a new one aborts."""
    if _engine_processes - {os.getpid()}:
        raise TercelConfigError(
            "this process was forked after a model was loaded, so it cannot run the engine.",
            hint='use multiprocessing.get_context("spawn"), or fork before the first request.',
        )


@atexit.register
def _wait_for_native_work() -> None:
    """A thread that comes back from native code while the interpreter ends aborts the process."""
    exiting.set()
    for lock in list(_locks):
        with lock:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # Their holders are not in the child.
