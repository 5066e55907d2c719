"""Work that needs the model: admitted up to a bound, and run in a thread of its own.

Nothing here belongs to one event loop, since a test client may bring a new one for each request.
Async tools and orbitals run on tercel's background loop, where they cannot stall the server's.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from tercel import _runtime
from tercel._settings import require_count
from tercel.daemon._http import RETRY_SOON, ApiError, Data, as_api_error
from tercel.daemon._queues import Queue

GRACE_SECONDS = 2.0
LAST_WRITES_SECONDS = 10.0

_log = logging.getLogger("tercel.daemon")

_IDLE_SECONDS = 10

Inbox = SimpleQueue[Callable[[], object]]


@dataclass(frozen=True)
class Ended:
    """A job's last event."""

    outcome: Data | ApiError


class Job:
    """One request's work. Cancelling it raises `asyncio.CancelledError` inside the work.

    Attributes:
        headers: for the reply, whatever it turns out to be.
        is_accepted: the request is valid, so a 200 may go out before its outcome is known.
        is_cut_off: it was cancelled because the daemon is stopping.
        events: for the request's own loop to read.
        cancelled: done once the work is to stop.
    """

    def __init__(self, model: Queue, *, streams: bool) -> None:
        self.headers: dict[str, str] = {}
        self.is_accepted = self.is_cut_off = False
        self.events: asyncio.Queue[object] = asyncio.Queue()
        self._model = model
        self.streams = streams
        self._loop = asyncio.get_running_loop()
        self.cancelled: Future[None] = Future()
        self._must_stop = self._is_shielded = False
        self._lock = threading.RLock()

    def accept(self) -> None:
        if not self.is_accepted:
            self.is_accepted = True
            self.emit(None)

    def emit(self, event: object) -> None:
        """Pass `event` to the client's stream, if it asked for one."""
        if self.streams or isinstance(event, Ended):
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def at_model(self) -> AbstractContextManager[None]:
        """Wait for one of the places at the model, and keep it."""
        return self._model.turn()

    def cancel(self) -> None:
        with self._lock:
            if self._must_stop:
                return
            self._must_stop = True
            if not self._is_shielded:
                self._stop()
                return
        timer = threading.Timer(GRACE_SECONDS, self._stop)
        timer.daemon = True
        timer.start()

    def shield(self) -> None:
        """Put off a cancellation for a little, so that a tool's result can still be recorded."""
        with self._lock:
            _runtime.check_cancelled()
            self._is_shielded = True

    def unshield(self) -> None:
        with self._lock:
            self._is_shielded = False
            if self._must_stop:
                self._stop()

    def _stop(self) -> None:
        with self._lock:
            if not self.cancelled.done():
                self.cancelled.set_result(None)


Work = Callable[[Job], Data]


class Jobs:
    """Admits `concurrency` jobs to the model, and lets `max_queue` more wait."""

    def __init__(self, concurrency: int, max_queue: int) -> None:
        self._model = Queue(require_count("concurrency", concurrency))
        self._capacity = concurrency + require_count("max_queue", max_queue, 0)
        self._jobs: set[Job] = set()
        self._changed = threading.Condition()
        self._threads = Threads()

    @property
    def running(self) -> int:
        return self._model.inside

    @property
    def waiting(self) -> int:
        return max(len(self._jobs) - self.running, 0)

    def start(self, work: Work, headers: Mapping[str, str], *, streams: bool) -> Job:
        """Start `work`, under the trace that the request's `headers` name. Raises a 429."""
        job = Job(self._model, streams=streams)
        with self._changed:
            if len(self._jobs) >= self._capacity:
                message = f"the daemon has {self._capacity} requests in hand already."
                raise ApiError(429, "overloaded", message, "try again soon.", headers=RETRY_SOON)
            self._jobs.add(job)
        try:
            self._threads.run(lambda: self._run(job, work, headers))
        except BaseException:
            self._remove(job)
            raise
        return job

    def stop_all(self) -> None:
        """Cancel what is left, give it time to store what it has done, and answer every client."""
        with self._changed:
            for job in self._jobs:
                job.is_cut_off = True
                job.cancel()
            if not self._changed.wait_for(lambda: not self._jobs, LAST_WRITES_SECONDS):
                _log.error("requests that did not stop, and are not stored: %d", len(self._jobs))
            while self._jobs:
                self._jobs.pop().emit(Ended(_cut_off()))

    def _run(self, job: Job, work: Work, headers: Mapping[str, str]) -> None:
        outcome: Data | ApiError
        try:
            # Both of these end with the job, whose context is a copy.
            _runtime.cancel_when(job.cancelled)
            _join_trace(headers)
            outcome = work(job)
        except BaseException as error:
            outcome = as_failure(error)
            if job.is_cut_off and outcome.info.code == "cancelled":
                outcome = _cut_off()
        self._remove(job)
        job.emit(Ended(outcome))

    def _remove(self, job: Job) -> None:
        with self._changed:
            self._jobs.discard(job)
            self._changed.notify_all()


def as_failure(error: BaseException) -> ApiError:
    if isinstance(error, asyncio.CancelledError):
        return ApiError(409, "cancelled", "the turn was cancelled.")
    return as_api_error(error)


def _cut_off() -> ApiError:
    return ApiError(409, "cancelled", "the daemon is stopping, so the turn was cancelled.")


def _join_trace(headers: Mapping[str, str]) -> None:
    if "traceparent" in headers:
        from opentelemetry import context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        context.attach(TraceContextTextMapPropagator().extract(headers, context.get_current()))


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
