"""The embedded engine with several slots, so that the baseline's replies are written together.

Writing is bound by memory, so one pass for six replies costs little more than three for one. Only
verdicts come from this engine: no time that it takes is reported.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from tercel.backends import Backend, LlamaCppBackend
from tercel.backends._engine import EngineSettings
from tercel.backends._llama_engine import _parameters
from tercel.models import fetch_model

_SLOT_TOKENS = 4096


@contextmanager
def serving(spec: str, slots: int) -> Iterator[tuple[str, str]]:
    """The engine's loopback address, and its key."""
    import xllamacpp

    key = secrets.token_urlsafe(32)
    settings = EngineSettings(None, None, slots * _SLOT_TOKENS, None, 0)
    parameters = _parameters(fetch_model(spec), settings, key, None)
    parameters.n_parallel = slots
    parameters.n_threads_http = slots + 2
    server = xllamacpp.Server(parameters)
    yield server.listening_address, key


@contextmanager
def with_slots(spec: str, slots: int) -> Iterator[Backend]:
    with (
        serving(spec, slots) as (address, key),
        LlamaCppBackend(address, api_key=key, timeout=3600) as backend,
    ):
        yield backend
