from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from starlette.testclient import TestClient

from tercel import Agent
from tercel.backends import Backend
from tercel.daemon import create_app
from tercel.testing import ScriptedBackend
from tests.daemon.support import AUTH, KEY, Mailbox, add, on_a_socket
from tests.postgres import database_url, postgres_server, postgres_url  # noqa: F401


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("HAWK_STATE_DIR", str(tmp_path / "state"))
    for name in ("TERCEL_DB", "HAWK_DAEMON_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def mailbox():
    return Mailbox()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def serve(mailbox, pool):
    """Start a daemon, and give a client of it. A test's daemons share their database."""
    with ExitStack() as stack:

        def serve(model=(), *, live=False, database=None, options=None, **settings):
            model = model if isinstance(model, Backend) else ScriptedBackend(model)
            settings = {"tools": [add, mailbox.send], "max_steps": 4} | settings
            agent = Agent(model=model, **settings)
            app = create_app(agent, database=database, api_key=KEY, **options or {})
            client = stack.enter_context(
                on_a_socket(app) if live else TestClient(app, headers=AUTH)
            )
            client.model = model
            return client

        yield serve
        mailbox.may_finish.set()
