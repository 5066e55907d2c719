"""Waiting in order of arrival. A waiter whose request is cancelled leaves the queue."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tercel._runtime import settle


class Queue:
    """Lets `width` threads in at a time."""

    def __init__(self, width: int) -> None:
        self.inside = 0
        self._width = width
        self._waiting: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def turn(self, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
        ticket: Future[None] | None = None
        with self._lock:
            if self.inside < self._width:
                self.inside += 1
            else:
                self._waiting.append(ticket := Future())
        try:
            if ticket:
                on_wait()
                settle(ticket)
            yield
        finally:
            self._leave(ticket)

    def _leave(self, ticket: Future[None] | None) -> None:
        with self._lock:
            if ticket and ticket.cancel():  # Its turn had not come.
                if ticket in self._waiting:
                    self._waiting.remove(ticket)
                return
            while self._waiting:
                if (following := self._waiting.popleft()).set_running_or_notify_cancel():
                    following.set_result(None)
                    return
            self.inside -= 1


class NamedQueues:
    """A queue of width one for each name, for as long as anyone is in it."""

    def __init__(self) -> None:
        self._queues: dict[str, Queue] = {}
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._queues

    @contextmanager
    def turn(self, name: str, on_wait: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            queue = self._queues.setdefault(name, Queue(1))
            self._users[name] += 1
        try:
            with queue.turn(on_wait):
                yield
        finally:
            with self._lock:
                self._users[name] -= 1
                if not self._users[name]:
                    del self._users[name], self._queues[name]
