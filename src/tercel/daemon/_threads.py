"""Threads that are kept for the next job, since a new one costs as much as storing a turn.

A `ThreadPoolExecutor` would do, but a model that hangs in one keeps the process from exiting.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 10

Inbox = SimpleQueue[Callable[[], object]]


class Threads:
    def __init__(self) -> None:
        self._idle: list[Inbox] = []
        self._lock = threading.Lock()

    def run(self, function: Callable[[], object]) -> None:
        """Start `function` at once, with a copy of the current context variables."""
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="tercel", daemon=True).start()
        inbox.put(partial(contextvars.copy_context().run, function))

    def _serve(self, inbox: Inbox) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if inbox in self._idle:  # Otherwise it was just chosen.
                        self._idle.remove(inbox)
                        return
            else:
                with self._lock:
                    self._idle.append(inbox)
