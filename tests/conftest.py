"""Keeps every test apart from the settings and the prefix cache of whoever runs it."""

import logging
import os
import subprocess
import sys
import textwrap
from uuid import uuid4

import pytest

# TERCEL_THREADS and TERCEL_GPU_LAYERS stay: they suit the engine to the machine.
DROPPED = {
    "TERCEL_MAX_OUTPUT_TOKENS",
    "TERCEL_MODEL",
    "TERCEL_CONTEXT",
    "TERCEL_ENCODER",
    "TERCEL_ENGINE",
    "TERCEL_PREFIX_CACHE_MB",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests in a browser are slow. So are those on the default model, which come last."""

    def is_on_default(item):
        marked = (name for mark in item.iter_markers("usefixtures") for name in mark.args)
        return "default_model" in (*item.fixturenames, *marked)

    for item in filter(is_on_default, items):
        item.add_marker(pytest.mark.model)
        item.add_marker(pytest.mark.slow)
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    items.sort(key=is_on_default)


@pytest.fixture(scope="session", autouse=True)
def _own_settings():
    """Downloaded models are shared with the user; saved prefixes are not."""
    with pytest.MonkeyPatch.context() as patch:
        for name in DROPPED:
            patch.delenv(name, raising=False)
        patch.setenv("TERCEL_PREFIX_CACHE_MB", "0")
        yield


@pytest.fixture(autouse=True)
def _own_data(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TERCEL_DATA", str(tmp_path_factory.getbasetemp() / f"data-{uuid4().hex}"))


@pytest.fixture(autouse=True)
def _no_handler_on_a_closed_stream():
    """DBOS keeps the stderr that it first saw, and flushes it later. A test's own gets closed."""
    yield
    logger = logging.getLogger("dbos")
    for handler in list(logger.handlers):
        if isinstance(handler, logging.StreamHandler):
            logger.removeHandler(handler)


@pytest.fixture(scope="session")
def default_model(_own_settings):
    """It stays loaded for every backend of its spec, so the worked examples are read only once."""
    from tercel.backends import open_backend

    with open_backend(None) as backend:
        backend.count_tokens(".")
        yield backend


@pytest.fixture
def python():
    """Run a program in a new interpreter, and return the finished process, which succeeded."""

    def run(source, *arguments, **environment):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
