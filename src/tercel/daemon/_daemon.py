"""What all routes share."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from starlette.requests import Request

from tercel.agent import Agent
from tercel.daemon._access import Access
from tercel.daemon._history import OwnWords
from tercel.daemon._jobs import Jobs
from tercel.daemon._lines import Lines
from tercel.daemon._metrics import Metrics
from tercel.daemon._warming import Warming
from tercel.errors import StorageError
from tercel.memory import Memory
from tercel.storage._database import Database
from tercel.storage._sessions import Sessions
from tercel.storage._turns import Turns

_log = logging.getLogger("tercel.daemon")


class Daemon:
    def __init__(
        self,
        agent: Agent,
        database: Database,
        access: Access,
        jobs: Jobs,
        context: Mapping[str, Any],
    ) -> None:
        self.agent = agent
        self.database = database
        self.access = access
        self.jobs = jobs
        self.context = context
        self.model = agent.router.backend.name
        self.limits = agent.router.limits
        self.sessions = Sessions(database)
        self.memory = agent.memory or Memory(database, encoder=agent.router._settings.encoder)
        self.turns = Turns(database)
        self.session_lines = Lines()
        self.own_words = OwnWords()
        self.warming = Warming(agent)
        self.started_at = time.time()
        self._started = time.monotonic()
        self._database_obstacle: str | None = None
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

    def obstacle(self) -> str | None:
        """Why no turn can be taken now. Anyone may ask, so the details are only for the log."""
        of_model, found = self.warming.obstacle(), "the database does not answer"
        try:
            with self.database.read() as connection:
                connection.execute(sa.select(1))
            found = "the database cannot be written"
            if self.database.has_failed:
                self.turns.check()
        except StorageError as error:
            if found != self._database_obstacle:
                _log.warning("%s", error)
            self._database_obstacle = found
            return found
        self._database_obstacle = None
        return of_model


def daemon_of(request: Request) -> Daemon:
    daemon: Daemon = request.app.state.daemon
    return daemon
