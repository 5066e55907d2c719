"""What all routes share: the agent, the stores, the queues, and whether the model is warm."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from starlette.requests import Request

from tercel._runtime import spawn
from tercel.agent import Agent
from tercel.backends import ReplayBackend
from tercel.daemon._http import as_api_error
from tercel.daemon._jobs import Jobs
from tercel.daemon._metrics import Metrics
from tercel.daemon._queues import NamedQueues
from tercel.errors import StorageError
from tercel.memory import Memory
from tercel.storage import Database, Responses, Sessions, Turns

_REMEMBERED_REPLIES = 50_000

_log = logging.getLogger("tercel.daemon")


class Daemon:
    def __init__(
        self,
        agent: Agent,
        database: Database,
        jobs: Jobs,
        context: Mapping[str, Any],
    ) -> None:
        self.agent = agent
        self.database = database
        self.jobs = jobs
        self.context = context
        self.model = agent.router.backend.name
        self.limits = agent.router.limits
        self.responses = Responses(database)
        self.sessions = Sessions(database)
        self.memory = agent.memory or Memory(database, encoder=agent.router.settings.encoder)
        self.memory._cover(database)
        self.turns = Turns(database)
        self.session_queues = NamedQueues()
        self.recent_replies = RecentReplies()
        self.warmup = Warmup(agent)
        self.started_at = time.time()
        self._started = time.monotonic()
        self._database_reason: str | None = None
        self.metrics = Metrics(
            {
                "active_sessions": ("Sessions with a turn under way.", lambda: self.turns.held),
                "chat_concurrency_used": ("Requests at the model.", lambda: jobs.running),
                "chat_queue_used": ("Requests that wait for their turn.", lambda: jobs.waiting),
                "uptime_seconds": ("Time since the start.", lambda: self.uptime_seconds),
            }
        )

    @property
    def uptime_seconds(self) -> float:
        return time.monotonic() - self._started

    def why_not_ready(self) -> str | None:
        """Why no turn can be taken now. Anyone may ask, so the details are only for the log."""
        of_model, found = self.warmup.why_not_ready(), "the database does not answer"
        try:
            with self.database.read() as connection:
                connection.execute(sa.select(1))
            found = "the database cannot be written"
            if self.database.has_failed:
                self.turns.check()
        except StorageError as error:
            if found != self._database_reason:
                _log.warning("%s", error)
            self._database_reason = found
            return found
        self._database_reason = None
        return of_model


def daemon_of(request: Request) -> Daemon:
    daemon: Daemon = request.app.state.daemon
    return daemon


class RecentReplies:
    """Hashes of the latest replies. A limit on a user's length or topic is not meant for them."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[bytes, None] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        key = _hash(text)
        with self._lock:
            self._hashes[key] = None
            self._hashes.move_to_end(key)
            if len(self._hashes) > _REMEMBERED_REPLIES:
                self._hashes.popitem(last=False)

    def __contains__(self, text: str) -> bool:
        return _hash(text) in self._hashes


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.strip().encode(errors="replace")).digest()


class Warmup:
    def __init__(self, agent: Agent) -> None:
        backend = agent.router.backend
        self._agent = agent
        # A script has nothing to load, and no reply to spare.
        is_canned = backend.capabilities.scripted or isinstance(backend, ReplayBackend)
        self._reason = None if is_canned else "the model is loading"
        self._trying = threading.Lock()

    def why_not_ready(self) -> str | None:
        """Why the model is not ready, if it is not. Asking starts the next attempt at it."""
        if self._reason and self._trying.acquire(blocking=False):
            spawn(self._attempt)
        return self._reason

    def _attempt(self) -> None:
        try:
            self._agent.router.prepare(self._agent.engine.tools)
            self._reason = None
            _log.info("the model is ready")
        except Exception as error:
            info = as_api_error(error).info
            # Anyone may ask why, so the addresses and paths in the message are for the log.
            if (reason := f"the model failed with {info.code}") != self._reason:
                _log.warning("the model is not ready: %s", info)
            self._reason = reason
        finally:
            self._trying.release()
