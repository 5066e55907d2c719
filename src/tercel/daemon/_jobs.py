"""Work that needs the model: admitted up to a bound, run on a thread, and answered from there.

Nothing here belongs to one event loop, since a test client may bring a new one for each request.
Async tools and orbitals run on tercel's background loop, where they cannot stall the server's.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercel._runtime import cancel_when, check_cancelled, settle, spawn
from tercel._settings import require_count
from tercel.daemon._http import RETRY_SOON, ApiError, Data, JsonReply, as_api_error, log, to_json
from tercel.messages import well_formed

GRACE_SECONDS = 2.0
LAST_WRITES_SECONDS = 10.0
QUIET_SECONDS = 4.0
"""The longest silence. Go's client waits 5 s for the headers of any reply."""

_CUT_OFF = ApiError(409, "cancelled", "the daemon is stopping, so the turn was cancelled.")
_STREAM = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Queue:
    """Lets `width` threads in at a time, in order of arrival. One that is cancelled leaves."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._tickets: list[Future[None]] = []
        self._lock = threading.Lock()

    @property
    def inside(self) -> int:
        return min(len(self._tickets), self._width)

    @contextmanager
    def turn(self, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
        self._change(self._tickets.append, ticket := Future[None]())
        try:
            if not ticket.done():
                on_wait()
                settle(ticket)
            yield
        finally:
            self._change(self._tickets.remove, ticket)

    def _change(self, change: Callable[[Future[None]], None], ticket: Future[None]) -> None:
        with self._lock:
            change(ticket)
            for admitted in self._tickets[: self._width]:
                _resolve(admitted)


class Job:
    """One request's work. Cancelling it raises `asyncio.CancelledError` inside the work.

    Attributes:
        headers: for the reply, whatever it turns out to be.
        is_accepted: the request is valid, so a 200 may go out before its outcome is known.
        is_cut_off: it was cancelled because the daemon is stopping.
        events: for the request's own loop to read. The last is the reply, or an `ApiError`.
        at_model: waits for one of the places at the model, and keeps it.
    """

    def __init__(self, model: Queue, *, streams: bool) -> None:
        self.headers: dict[str, str] = {}
        self.is_accepted = self.is_cut_off = self._must_stop = self._is_shielded = False
        self.events: asyncio.Queue[object] = asyncio.Queue()
        self.at_model, self.streams = model.turn, streams
        self.cancelled: Future[None] = Future()
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()

    def accept(self) -> None:
        if not self.is_accepted:
            self.is_accepted = True
            self.emit(None)

    def emit(self, event: object) -> None:
        """Pass `event` to the client's stream, if it asked for one."""
        if self.streams or isinstance(event, dict | ApiError):
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def cancel(self) -> None:
        with self._lock:
            if not self._is_shielded:
                _resolve(self.cancelled)
            elif not self._must_stop:
                timer = threading.Timer(GRACE_SECONDS, _resolve, [self.cancelled])
                timer.daemon = self._must_stop = True
                timer.start()

    def shield(self) -> None:
        """Put off a cancellation for a little, so that a tool's result can still be recorded."""
        with self._lock:
            check_cancelled()
            self._is_shielded = True

    def unshield(self) -> None:
        with self._lock:
            self._is_shielded = False
            if self._must_stop:
                _resolve(self.cancelled)


def _resolve(future: Future[None]) -> None:
    with suppress(InvalidStateError):
        future.set_result(None)


Work = Callable[[Job], Data]


class Jobs:
    """Admits `concurrency` jobs to the model, and lets `max_queue` more wait."""

    def __init__(self, concurrency: int, max_queue: int) -> None:
        self._model = Queue(require_count("concurrency", concurrency))
        self._capacity = concurrency + require_count("max_queue", max_queue, 0)
        self._jobs: set[Job] = set()
        self._queues: WeakValueDictionary[str, Queue] = WeakValueDictionary()
        self._changed = threading.Condition()

    @property
    def running(self) -> int:
        return self._model.inside

    @property
    def waiting(self) -> int:
        return max(len(self._jobs) - self.running, 0)

    def queue_of(self, session_id: str) -> Queue:
        with self._changed:
            return self._queues.setdefault(session_id, Queue(1))

    def start(self, work: Work, headers: Mapping[str, str], *, streams: bool) -> Job:
        """Start `work`, under the trace that the request's `headers` name. Raises a 429."""
        with self._changed:
            if len(self._jobs) >= self._capacity:
                message = f"the daemon has {self._capacity} requests in hand already."
                raise ApiError(429, "overloaded", message, "try again soon.", headers=RETRY_SOON)
            job = Job(self._model, streams=streams)
            spawn(partial(self._run, job, work, headers))
            self._jobs.add(job)
        return job

    def stop_all(self) -> None:
        """Cancel what is left, give it time to store what it has done, and answer every client."""
        with self._changed:
            for job in self._jobs:
                job.is_cut_off = True
                job.cancel()
            if not self._changed.wait_for(lambda: not self._jobs, LAST_WRITES_SECONDS):
                log.error("requests that did not stop, and are not stored: %d", len(self._jobs))
            while self._jobs:
                self._jobs.pop().emit(_CUT_OFF)

    def _run(self, job: Job, work: Work, headers: Mapping[str, str]) -> None:
        outcome: Data | ApiError
        try:
            # Both of these end with the job, whose context is a copy.
            cancel_when(job.cancelled)
            context.attach(TraceContextTextMapPropagator().extract(headers, context.get_current()))
            outcome = work(job)
        except BaseException as error:
            outcome = as_api_error(error)
            if job.is_cut_off and outcome.info.code == "cancelled":
                outcome = _CUT_OFF
        with self._changed:
            self._jobs.discard(job)
            self._changed.notify_all()
        job.emit(outcome)


class Frames(Protocol):
    """One stream's format. Each method returns whole frames, or nothing."""

    def event(self, event: object) -> str: ...
    def done(self, reply: Data) -> str: ...
    def error(self, error: ApiError) -> str: ...


class JobResponse(Response):
    """Runs `work` when it is sent, and cancels it if the client leaves.

    A failure before `Job.accept` is always an ordinary error.

    Args:
        frames: stream the job's events in this format.
        early: send a slow JSON reply's 200 ahead of it. A failure then breaks the connection.
    """

    def __init__(
        self, jobs: Jobs, work: Work, *, frames: Frames | None = None, early: bool = False
    ) -> None:
        super().__init__()
        self._jobs, self._work, self._frames, self._early = jobs, work, frames, early

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frames, text, has_started = self._frames, "", False
        job = self._jobs.start(self._work, Headers(scope=scope), streams=bool(frames))

        async def cancel_on_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        async def write(text: str, *, more: bool = True) -> None:
            body = well_formed(text).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        watcher = asyncio.create_task(cancel_on_leaving())
        try:
            while not isinstance(event := await _next_event(job), dict | ApiError):
                if not (job.is_accepted and (frames or self._early)):
                    continue
                if not has_started:
                    kind = {"Content-Type": "text/event-stream" if frames else "application/json"}
                    raw = Headers(kind | (_STREAM if frames else {}) | job.headers).raw
                    await send({"type": "http.response.start", "status": 200, "headers": raw})
                    has_started = True
                # Some proxies hold the headers back until there is a body, so one starts at once.
                text += " " if not frames else frames.event(event) if event else ": waiting\n\n"
                if text and job.events.empty():
                    await write(text)
                    text = ""
            if not has_started:
                reply = JsonReply(event) if isinstance(event, dict) else event.response(scope)
                reply.headers.update(job.headers)
                await reply(scope, receive, send)
            elif isinstance(event, dict):
                await write(text + (frames.done(event) if frames else to_json(event)), more=False)
            elif frames:  # Clients would take an error object under a plain 200 for success.
                await write(text + frames.error(event), more=False)
        finally:
            watcher.cancel()
            job.cancel()


async def _next_event(job: Job) -> object:
    """The job's next event, or `None` after a silence."""
    with suppress(TimeoutError):
        async with asyncio.timeout(QUIET_SECONDS):
            return await job.events.get()
    return None
