"""What all routes share."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from tercel.agent import Agent
from tercel.daemon._access import Access
from tercel.daemon._history import OwnWords
from tercel.daemon._jobs import Jobs
from tercel.daemon._lines import Lines
from tercel.daemon._metrics import Metrics
from tercel.daemon._warming import Warming
from tercel.memory import Memory
from tercel.storage import Database
from tercel.storage._sessions import Sessions
from tercel.storage._turns import Turns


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
        self.sessions = Sessions(database)
        self.memory = agent.memory or Memory(database, encoder=agent.router._settings.encoder)
        self.turns = Turns(database)
        self.session_lines = Lines()
        self.own_words = OwnWords()
        self.warming = Warming(agent)
        self.started_at = time.time()
        self._started = time.monotonic()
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


def daemon_of(request: Request) -> Daemon:
    daemon: Daemon = request.app.state.daemon
    return daemon
