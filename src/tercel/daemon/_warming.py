"""Loading the model ahead of the first request, and telling whether that has worked."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from tercel._runtime import drain, spawn
from tercel.agent import Agent
from tercel.backends import ReplayBackend
from tercel.daemon._http import as_api_error
from tercel.errors import CallError
from tercel.messages import Message
from tercel.routing._job import Job
from tercel.routing._prompt import Prompt
from tercel.routing._routing import route

_log = logging.getLogger("tercel.daemon")


class Warming:
    def __init__(self, agent: Agent) -> None:
        backend = agent.router.backend
        self._agent = agent
        # A script has nothing to load, and no reply to spare.
        is_canned = backend.capabilities.scripted or isinstance(backend, ReplayBackend)
        self._obstacle = None if is_canned else "the model is loading"
        self._trying = threading.Lock()

    def obstacle(self) -> str | None:
        """Why the model is not ready, if it is not. Asking starts the next attempt at it."""
        if self._obstacle and self._trying.acquire(blocking=False):
            spawn(self._attempt)
        return self._obstacle

    def _attempt(self) -> None:
        try:
            _warm(self._agent)
            self._obstacle = None
            _log.info("the model is ready")
        except Exception as error:
            info = as_api_error(error).info
            # Anyone may ask why, so the addresses and paths in the message are for the log.
            if (obstacle := f"the model failed with {info.code}") != self._obstacle:
                _log.warning("the model is not ready: %s", info)
            self._obstacle = obstacle
        finally:
            self._trying.release()


def _warm(agent: Agent) -> None:
    """Load the model and the encoder, and have the engine read the examples and the tools."""
    router, tools = agent.router, agent.engine.tools
    hello = Prompt((Message("user", "Hello"),), max_tokens=1)
    drain(router.backend.stream(hello.request(router.backend)))
    if tools:
        request = Message("user", tools[0].description or tools[0].name)
        conversation = router._conversation([request])
        job = Job(
            conversation=conversation, registry=tools, choice="auto", answer=False, chain=False
        )
        with suppress(CallError):
            drain(route(router._settings, job))  # Not `decide`, which may be recording.
