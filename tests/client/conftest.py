import asyncio

import httpx2
import pytest

from tercel.client import AsyncHawkClient, HawkClient
from tests.backends.stub import silent_url, stub
from tests.client.support import Daemon, Driven

__all__ = ["silent_url", "stub"]


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    """Keeps tests from the daemon and the key of whoever runs them."""
    for name in ("HAWK_BASE_URL", "HAWK_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HAWK_STATE_DIR", str(tmp_path / "state"))


@pytest.fixture
def waits(monkeypatch):
    """The waits between attempts, which take no time."""
    seconds = []

    async def sleep(delay, is_async):
        seconds.append(delay)

    monkeypatch.setattr("tercel.client._connection.sleep", sleep)
    return seconds


@pytest.fixture(params=[HawkClient, AsyncHawkClient], ids=["sync", "async"])
def connect(request):
    """Make a client of each kind in turn. Tests call both as if they were blocking."""
    clients = []
    with asyncio.Runner() as runner:
        faults = []
        runner.get_loop().set_exception_handler(lambda _, context: faults.append(context))

        def connect(*args, **options):
            clients.append(Driven(request.param(*args, **options), runner))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()
    assert faults == []


@pytest.fixture
def daemon():
    return Daemon()


@pytest.fixture
def client(connect, daemon, waits):
    return connect("http://daemon.test", "sesame", transport=httpx2.MockTransport(daemon))
