"""What all routes share: the agent, the stores, the metrics, and whether the model is warm."""

from __future__ import annotations

import hashlib
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Depends, Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tercel._runtime import spawn
from tercel.agent import Agent
from tercel.daemon._http import ApiError, Data, as_api_error, log
from tercel.daemon._jobs import Jobs
from tercel.errors import StorageError
from tercel.memory import Memory, cover_sessions
from tercel.messages import Usage
from tercel.storage import Database, Responses, Session, Sessions, Turns

_REMEMBERED_REPLIES = 50_000
_PREFIX = "hawk_daemon_"
_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Daemon:
    def __init__(
        self, agent: Agent, database: Database, jobs: Jobs, context: Mapping[str, Any]
    ) -> None:
        self.agent, self.database, self.jobs, self.context = agent, database, jobs, context
        backend = agent.router.backend
        self.model, self.limits = backend.name, agent.router.limits
        self.responses = Responses(database)
        self.sessions = Sessions(database)
        self.turns = Turns(database)
        self.memory = agent.memory or Memory(database, encoder=agent.router.settings.encoder)
        cover_sessions(self.memory, database)
        self.metrics = Metrics(self)
        self.started_at, self._started = time.time(), time.monotonic()
        self._replies: OrderedDict[bytes, None] = OrderedDict()
        self._replies_lock, self._warming = threading.Lock(), threading.Lock()
        # A script has nothing to load.
        self._model_reason = None if backend.capabilities.scripted else "the model is loading"
        self._database_reason: str | None = None

    @property
    def uptime_seconds(self) -> float:
        return time.monotonic() - self._started

    def session(self, session_id: str) -> Session:
        """The session that a request's body names."""
        if session := self.sessions.get(session_id):
            return session
        hint = "leave session_id out to start one."
        raise ApiError(404, "session_not_found", "there is no such session.", hint)

    def note_reply(self, text: str) -> None:
        """Keep its hash: a limit on a user's length or topic is not meant for our own words."""
        with self._replies_lock:
            self._replies[key := _hash(text)] = None
            self._replies.move_to_end(key)
            if len(self._replies) > _REMEMBERED_REPLIES:
                self._replies.popitem(last=False)

    def has_replied(self, text: str) -> bool:
        return _hash(text) in self._replies

    def warm_up(self) -> None:
        """Start the next attempt at loading the model, unless it is ready or one is under way."""
        if self._model_reason and self._warming.acquire(blocking=False):
            spawn(self._load_model)

    def why_not_ready(self) -> str | None:
        """Why no turn can be taken now. Anyone may ask, so the details are only for the log."""
        self.warm_up()
        reason = "the database does not answer"
        try:
            self.database.rows(sa.select(1))
            reason = "the database cannot be written"
            if self.database.has_failed:
                self.turns.check()
            self._database_reason = None
        except StorageError as error:
            if reason != self._database_reason:
                log.warning("%s", error)
            self._database_reason = reason
        return self._database_reason or self._model_reason

    def _load_model(self) -> None:
        try:
            self.agent.router.prepare(self.agent.engine.tools)
            self._model_reason = None
            log.info("the model is ready")
        except Exception as error:
            info = as_api_error(error).info
            if (reason := f"the model failed with {info.code}") != self._model_reason:
                log.warning("the model is not ready: %s", info)
            self._model_reason = reason
        finally:
            self._warming.release()


async def _daemon_of(request: Request) -> Any:
    return request.app.state.daemon


TheDaemon = Annotated[Daemon, Depends(_daemon_of)]
"""The type of a route's parameter that is given the daemon."""


def new_session_id() -> str:
    return f"daemon-{secrets.token_hex(16)}"


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.strip().encode(errors="replace")).digest()


class Metrics:
    """Prometheus metrics. No label holds anything that a client chose."""

    def __init__(self, daemon: Daemon) -> None:
        self.registry = registry = CollectorRegistry()

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        gauge("active_sessions", "Sessions with a turn under way.", lambda: daemon.turns.held)
        gauge("chat_concurrency_used", "Requests at the model.", lambda: daemon.jobs.running)
        gauge("chat_queue_used", "Requests that wait for their turn.", lambda: daemon.jobs.waiting)
        gauge("uptime_seconds", "Time since the start.", lambda: daemon.uptime_seconds)
        self._requests = counter("requests", "Requests answered.", "route", "status")
        self._turns = counter("turns", "Runs of the agent, by how they ended.", "status")
        self._tokens = counter("tokens", "Tokens that the model read and wrote.", "direction")
        self._calls = counter("tool_calls", "Calls of tools, by their error's code.", "outcome")
        self._seconds = Histogram(
            f"{_PREFIX}request_seconds",
            "Time from a request to the end of its reply.",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )

    def request(self, route: str, status: int | None, seconds: float) -> None:
        self._requests.labels(route, status or "none").inc()
        self._seconds.labels(route).observe(seconds)

    def turn(self, status: str, usage: Usage, calls: list[Data]) -> None:
        self._turns.labels(status).inc()
        self._tokens.labels("in").inc(usage.prompt_tokens)
        self._tokens.labels("out").inc(usage.completion_tokens)
        for call in calls:
            self._calls.labels(call["error"]["code"] if call["error"] else "ok").inc()
