"""Answering a request from its job, as JSON or as a stream. A client that leaves cancels it."""

from __future__ import annotations

import asyncio
from typing import Protocol

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercel.daemon._http import ApiError, Data, JsonReply, error_response, to_json
from tercel.daemon._jobs import Ended, Job, Jobs, Work
from tercel.messages import well_formed

QUIET_SECONDS = 4.0
"""The longest silence. Go's client waits 5 s for the headers of any reply."""

_STREAM = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_JSON = {"Content-Type": "application/json"}


class Frames(Protocol):
    """One stream's format. Each method returns whole frames, or nothing."""

    def event(self, event: object) -> str: ...
    def done(self, reply: Data) -> str: ...
    def error(self, error: ApiError) -> str: ...


class JobResponse(Response):
    """Runs `work` when it is sent. A failure before `Job.accept` is always an ordinary error.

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
        job = self._jobs.start(self._work, Headers(scope=scope), streams=bool(self._frames))
        watcher = asyncio.create_task(_cancel_on_leaving(job, receive))
        try:
            event = await _next(job)
            while not isinstance(event, Ended):
                if job.is_accepted and self._frames:
                    await _stream(job, self._frames, event, send)
                    return
                if job.is_accepted and self._early:
                    await _deliver_late(job, send)
                    return
                event = await _next(job)
            outcome = event.outcome
            if isinstance(outcome, ApiError):
                reply = error_response(outcome, scope)
            else:
                reply = JsonReply(outcome)
            reply.headers.update(job.headers)
            await reply(scope, receive, send)
        finally:
            watcher.cancel()
            job.cancel()


async def _cancel_on_leaving(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.cancel()


async def _next(job: Job) -> object:
    """The job's next event, or `None` after a silence."""
    if not job.events.empty():
        return job.events.get_nowait()
    try:
        async with asyncio.timeout(QUIET_SECONDS):
            return await job.events.get()
    except TimeoutError:
        return None


async def _stream(job: Job, frames: Frames, event: object, send: Send) -> None:
    await _start(send, _STREAM | job.headers)
    text = ""
    while not isinstance(event, Ended):
        # Some proxies hold the headers back until there is a body, so it opens with a comment too.
        text += ": waiting\n\n" if event is None else frames.event(event)
        if text and job.events.empty():
            await _write(send, text)
            text = ""
        event = await _next(job)
    outcome = event.outcome
    text += frames.error(outcome) if isinstance(outcome, ApiError) else frames.done(outcome)
    await _write(send, text, more=False)


async def _deliver_late(job: Job, send: Send) -> None:
    await _start(send, _JSON | job.headers)
    await _write(send, " ")
    while not isinstance(event := await _next(job), Ended):
        await _write(send, " ")
    # Clients take an error object under a 200 for success. A server breaks off an unfinished reply.
    if not isinstance(event.outcome, ApiError):
        await _write(send, to_json(event.outcome), more=False)


async def _start(send: Send, headers: dict[str, str]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})


async def _write(send: Send, text: str, *, more: bool = True) -> None:
    body = well_formed(text).encode()
    await send({"type": "http.response.body", "body": body, "more_body": more})
