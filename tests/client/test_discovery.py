"""Each call of `discover` names its ports, so that the default one is never probed."""

import asyncio
from contextlib import closing

import httpx2
import pytest

from tercel import TercelConfigError
from tercel.client import AuthenticationError, HawkClient, adiscover, discover
from tercel.wire import RunFile, write_run_file
from tests.backends.stub import Stub, whole
from tests.client.support import CHAT, HEALTH, refusal


@pytest.fixture(params=["sync", "async"])
def find(request):
    def find(*args, ports):
        if request.param == "sync":
            return discover(*args, ports=ports, timeout=30)
        return asyncio.run(adiscover(*args, ports=ports, timeout=30))

    return find


@pytest.fixture
def running(stub):
    stub.on("/v1/health", whole(HEALTH))
    return stub


def port(url):
    return int(url.rpartition(":")[2])


def used(daemon, *args):
    """The address and the key of a request from a client made with `args`."""
    daemon.says(HEALTH)
    with HawkClient(*args, transport=httpx2.MockTransport(daemon)) as client:
        client.health()
    return client.base_url, daemon.seen[-1].headers.get("Authorization", "").removeprefix("Bearer ")


def test_argument_then_environment_then_run_file_then_default(daemon, monkeypatch):
    assert used(daemon) == ("http://127.0.0.1:4590", "")
    write_run_file(RunFile("0.0.0.0:81", "filed"))
    assert used(daemon) == ("http://127.0.0.1:81", "filed")
    monkeypatch.setenv("HAWK_BASE_URL", " env.test:82/ ")
    monkeypatch.setenv("HAWK_API_KEY", "from-env\n")
    assert used(daemon) == ("http://env.test:82", "from-env")
    assert used(daemon, "https://arg.test", "given") == ("https://arg.test", "given")
    assert used(daemon, "https://arg.test", "") == ("https://arg.test", "")


def test_the_files_key_goes_only_to_the_files_address(daemon):
    write_run_file(RunFile("127.0.0.1:81", "filed"))

    assert used(daemon, "http://127.0.0.1:81/")[1] == "filed"
    for other in ("127.0.0.1:82", "other.test:81", "localhost:81", "127.0.0.1:81/app"):
        assert used(daemon, other)[1] == ""


def test_a_restarted_daemons_new_key_is_picked_up(connect, daemon):
    write_run_file(RunFile("127.0.0.1:81", "old"))
    client = connect(transport=httpx2.MockTransport(daemon))
    write_run_file(RunFile("127.0.0.1:81", "new"))
    daemon.says(refusal(401), CHAT, refusal(401))

    client.chat("Hi")
    write_run_file(RunFile("127.0.0.1:82", "anothers"))
    with pytest.raises(AuthenticationError, match="HAWK_API_KEY"):
        client.chat("Hi")

    sent = [request.headers["Authorization"] for request in daemon.seen]
    assert sent == ["Bearer old", "Bearer new", "Bearer new"]


def test_a_run_file_is_confirmed_without_its_key(find, running):
    write_run_file(RunFile(f"127.0.0.1:{running.server_port}", "filed"))

    found = find(ports=())

    assert (found.base_url, found.api_key, found.source) == (running.url, "filed", "run_file")
    assert "Authorization" not in running.seen[0].headers
    assert "filed" not in repr(found)


def test_a_stale_file_and_a_stranger_are_passed_over(find, running, silent_url):
    write_run_file(RunFile(f"127.0.0.1:{port(silent_url)}", "filed"))
    with closing(Stub()) as stranger, closing(Stub()) as website:
        stranger.on("/v1/health", whole({"status": "ok"}))
        website.on("/v1/health", whole(b"<html>"))

        found = find(ports=[stranger.server_port, website.server_port, running.server_port])

    assert (found.base_url, found.api_key, found.source) == (running.url, None, "port")


def test_a_named_daemon_is_never_replaced_by_another(find, running, silent_url, monkeypatch):
    monkeypatch.setenv("HAWK_BASE_URL", silent_url)

    assert find(ports=[running.server_port]) is None
    assert running.seen == []
    assert find(running.url, ports=()).source == "argument"


@pytest.mark.parametrize("ports", [[0], [70000], "81", 81])
def test_a_bad_port_is_refused(ports):
    with pytest.raises(TercelConfigError, match="port"):
        discover(ports=ports)


def test_a_key_sent_in_the_clear_is_warned_of(caplog):
    for address in ("https://daemon.test", "http://localhost:81", "http://daemon.test"):
        HawkClient(address, "sesame").close()

    assert caplog.messages == ["the key and the prompts go to http://daemon.test unencrypted."]


@pytest.mark.parametrize("in_environment", [False, True])
def test_the_link_that_serve_prints_gives_the_address_and_the_key(
    connect, daemon, monkeypatch, in_environment
):
    link = "http://daemon.test:81/#key=a%2Fb\r\n"
    monkeypatch.setenv("HAWK_API_KEY", "another-daemons")
    monkeypatch.setenv("HAWK_BASE_URL", link if in_environment else "other.test/#key=others")
    given, transport = None if in_environment else link, httpx2.MockTransport(daemon)
    daemon.says(*[HEALTH] * 4)

    for url, key in [(given, None), (given, "own"), ("third.test", None)]:
        connect(url, key, transport=transport).health()
    found = discover(given, ports=(), transport=transport)

    assert [(one.url.host, one.headers.get("Authorization")) for one in daemon.seen] == [
        ("daemon.test", "Bearer a/b"),
        ("daemon.test", "Bearer own"),
        ("third.test", "Bearer another-daemons"),
        ("daemon.test", None),
    ]
    assert (found.base_url, found.api_key) == ("http://daemon.test:81", "a/b")
