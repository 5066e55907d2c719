"""`tercel serve` as a process: started, drained and killed."""

import itertools
import os
import platform
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import takewhile

import httpx2
import pytest
from starlette.testclient import TestClient

from tercel import Agent, TercelError
from tercel.cli import main
from tercel.daemon import Server, _server, create_app
from tercel.daemon._server import listen
from tercel.testing import ScriptedBackend
from tercel.wire import read_run_file
from tests.daemon.support import (
    EXTENDED,
    KEY,
    PATIENCE,
    STREAM,
    Talker,
    chat,
    connect,
    events,
    messages,
    on_a_socket,
    post,
    refusal,
    until,
)

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")

AGENT = '''
import pathlib, time
from tercel import Agent, tool
from tercel.testing import ScriptedBackend

@tool(timeout=600)
def work() -> str:
    """Work until told to stop."""
    with open("begun", "a") as file:
        file.write("x")
    while not pathlib.Path("enough").exists():
        time.sleep(0.01)
    return "worked"

agent = Agent([work], model=ScriptedBackend(lambda _: "[work()]"))
'''

# Imports once, and forks a daemon for each line that it reads: a start then costs next to nothing.
NURSERY = '''
import os, sys
from tercel import Agent
from tercel.daemon import _server, create_app
from tercel.storage import Turns
from tercel.testing import ScriptedBackend

def note(word: str) -> str:
    """Note a word."""
    with open("notes", "a") as file:
        file.write(word + "\\n")
    return word

def model(prompt):
    word = prompt.rpartition("User: ")[2].split()[0]
    return f"Noted {word}" if f"Result: {word}\\n" in prompt else f"[note(word={word!r})]"

agent = Agent([note], model=ScriptedBackend(model), max_steps=2)
app = create_app(agent, database=sys.argv[1], api_key=sys.argv[2])
daemon = app.state.daemon
daemon.turns = Turns(daemon.database, hold_seconds=0.2)
daemon.database.close()
app.openapi()
while sys.stdin.readline():
    if os.fork() == 0:
        listener = _server.listen("127.0.0.1", 0)
        _server.run(app, listener, 1, lambda url: print(os.getpid(), url, flush=True))
        os._exit(0)
    os.wait()
'''


@contextmanager
def serving(folder, *options, source=AGENT):
    """The process, and the address and the key that it prints."""
    (folder / "mine.py").write_text(source)
    (folder / "begun").touch()
    command = [sys.executable, "-m", "tercel", "serve", "--agent", "mine:agent", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *options], cwd=folder, text=True, **pipes) as process:
        try:
            yield process, *process.stdout.readline().strip().split("/#key=")
        finally:
            process.kill()


@posix
def test_serve_announces_itself_and_drains_on_sigterm(tmp_path, pool):
    with serving(tmp_path) as (process, url, key):
        run = read_run_file()
        assert (f"http://{run.addr}", run.key, run.pid) == (url, key, process.pid)
        assert (tmp_path / "state/run/daemon.key").stat().st_mode & 0o777 == 0o600
        running = pool.submit(post, connect(url, {"X-API-Key": key}), prompt="Private words")
        until((tmp_path / "begun").read_text)

        process.terminate()
        until(lambda: is_refused(url))
        (tmp_path / "enough").touch()

        assert running.result().json()["response"] == "worked"
        assert process.wait(PATIENCE) == 0
        assert "Private" not in process.stderr.read()
        assert list((tmp_path / "state/run").iterdir()) == []


@posix
@pytest.mark.parametrize(("names", "drain"), [(["SIGTERM"], 0), (["SIGINT", "SIGINT"], 600)])
def test_turns_that_a_stop_cuts_off_are_stored_and_told(tmp_path, pool, serve, names, drain):
    with serving(tmp_path, "--drain", str(drain)) as (process, url, key):
        client = connect(url, {"X-API-Key": key})
        plain, stream = (pool.submit(post, client, headers) for headers in (EXTENDED, STREAM))
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
            head = f"POST /v1/chat HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {key}\r\n"
            stalled.sendall(f"{head}Content-Length: 9\r\n\r\n{{".encode())
            until(lambda: (tmp_path / "begun").read_text() == "xx")

            for name in names:
                process.send_signal(getattr(signal, name))
                until(lambda: is_refused(url))

            log = "".join(takewhile(lambda line: "Waiting for" not in line, process.stderr))
            assert process.poll() is None  # Its tools are still at work.
            (tmp_path / "enough").touch()
            assert process.wait(PATIENCE) == 0
        assert "Traceback" not in log + process.stderr.read()

    assert refusal(plain.result()) == (409, "cancelled")
    assert "error[cancelled]: the daemon is stopping" in events(stream.result().text)[-1][1]
    assert list((tmp_path / "state/run").iterdir()) == []
    for response in (plain.result(), stream.result()):
        last = messages(serve(), response.headers["X-Hawk-Session-ID"])[-1]
        assert last["calls"][0]["error"]["code"] == "E_INTERRUPTED"


FILLING = """
import resource
from tercel.daemon.turns import _session_turn

def pay() -> str:
    "Pay, and fill the disk."
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    return "paid"

_session_turn.STORE_SECONDS = 0
agent = Agent([pay], model=ScriptedBackend(["[pay()]"]))
"""


@posix
def test_a_stop_with_a_full_disk_leaves_the_call_on_record_and_does_not_exit_0(tmp_path, serve):
    with serving(tmp_path, source=AGENT + FILLING) as (process, url, key):
        response = post(connect(url, {"X-API-Key": key}))
        process.terminate()

        assert process.wait(PATIENCE) != 0
        assert "could not be stored" in process.stderr.read()

    assert refusal(response) == (507, "turn_not_stored")
    (call,) = messages(serve(), response.headers["X-Hawk-Session-ID"])[-1]["calls"]
    assert (call["name"], call["error"]["code"]) == ("pay", "E_INTERRUPTED")


@posix
def test_serve_needs_no_run_file_and_stops_when_its_terminal_closes(tmp_path):
    (tmp_path / "state").write_text("A file, so no folder can be made here, even by root.")
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with serving(tmp_path) as (process, url, key):
        signal.signal(signal.SIGHUP, before)
        assert connect(url, {"X-API-Key": key}).get("/v1/sessions").json() == []

        process.send_signal(signal.SIGHUP)

        assert process.wait(PATIENCE) == 0
        assert "clients must be given the address and the key" in process.stderr.read()


@posix
def test_a_low_limit_on_open_files_is_raised():
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        _server.allow_open_files()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_threads_get_no_heaps_of_their_own(python, monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    source = """
        import ctypes, threading
        from tercel.daemon._server import share_one_heap
        share_one_heap()
        threading.Thread(target=ctypes.CDLL(None).malloc_stats).start()
    """

    assert python(source).stderr.count("Arena") == 1


def test_a_turn_that_will_not_stop_still_gets_its_answer(serve, pool, monkeypatch, caplog):
    monkeypatch.setattr("tercel.daemon._jobs.LAST_WRITES_SECONDS", 0)
    may_answer = threading.Event()
    client = serve(lambda _: may_answer.wait(PATIENCE) and "Late.")
    running = pool.submit(post, client)
    until(lambda: client.model.prompts)

    client.app.state.daemon.jobs.stop_all()

    assert refusal(running.result()) == (409, "cancelled")
    assert "did not stop" in caplog.text
    may_answer.set()


def test_serve_builds_an_agent_of_several_steps_from_a_file(tmp_path, monkeypatch, capsys):
    (tools := tmp_path / "tools.py").write_text("def ping() -> str:\n    return 'pong'\n")
    model, replies = ScriptedBackend(["[ping()]", "It answers."]), []

    def run(app, _listener, _drain, announce):
        announce("http://here")
        replies.append(chat(TestClient(app, headers={"X-API-Key": "a&b"})))

    monkeypatch.setattr("tercel.routing._router.open_backend", lambda _: model)
    monkeypatch.setattr("tercel.daemon.run", run)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("HAWK_DAEMON_API_KEY", "a&b")

    assert main(["serve", "--tools", str(tools), "--port", "0"]) == 0
    assert capsys.readouterr().out == "http://here/#key=a%26b\n"
    assert replies[0]["response"] == "It answers."


def test_a_turn_that_outlasts_the_drain_still_stores_its_call(serve, mailbox, pool):
    model = Talker(['[send(text="a")]', "..."])
    app = create_app(Agent([mailbox.send], model=model, max_steps=2), api_key=KEY)

    with on_a_socket(app) as client:
        pool.submit(connect(client.base_url).post, "/v1/chat", json={"prompt": "Go"})
        until(lambda: model.talking)

    assert (model.talking, serve().get("/v1/stats").json()["total_tool_calls"]) == (0, 1)


def test_a_server_answers_at_once_and_its_stop_lets_a_turn_end(mailbox, pool, tmp_path):
    app = create_app(Agent([mailbox.send], model=ScriptedBackend(['[send(text="a")]'])))
    mailbox.may_finish.clear()

    with Server(app) as server, connect(server.url, {"X-API-Key": server.api_key}) as client:
        running = pool.submit(chat, client)
        until(lambda: mailbox.sent)
        stopping = pool.submit(server.stop)
        until(lambda: is_refused(server.url))
        assert not stopping.done()
        mailbox.may_finish.set()

        assert running.result()["response"] == "sent"
    assert not (tmp_path / "state").exists()


def test_a_server_names_what_keeps_it_from_starting():
    agent = Agent(model=ScriptedBackend([]))

    with Server(create_app(agent)) as first, pytest.raises(TercelError, match="cannot listen"):
        Server(create_app(agent), port=int(first.url.rpartition(":")[2]))
    with pytest.raises(TercelError, match="create_app"):
        Server(agent)
    with pytest.raises(TercelError, match="not loopback"):
        Server(create_app(agent, keyless=True), host="0.0.0.0")


def is_refused(url):
    with connect(url) as client, suppress(httpx2.TransportError):
        return not client.get("/v1/health").is_success
    return True


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--no-key", "--host", "0.0.0.0"], "not loopback"),
        (["--no-key", "--api-key", KEY], "keyless"),
        (["--agent", "mine"], "MODULE:NAME"),
        (["--agent", "absent:agent"], "No module named 'absent'"),
        (["--agent", "mine.py:other"], 'has no "other"'),
        (["--agent", "mine.py:work"], "is a function"),
        (["--agent", "mine.py:agent", "--steps", "2"], "its own"),
        (["--agent", "mine.py:agent", "--db", "mysql://x/y"], "mysql"),
    ],
)
def test_wrong_usage_is_explained(arguments, words, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(AGENT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    assert main(["serve", "--port", "0", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_port_in_use_is_named(capsys):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--port", str(port)]) == 1

    assert f"port {port}" in capsys.readouterr().err


@posix
@pytest.mark.slow
def test_sigkills_under_load_lose_no_acknowledged_turn_and_hide_no_call(
    database_url, tmp_path, pool
):
    words, acknowledged, lost = (f"w{number}" for number in itertools.count()), [], []
    lock, sessions = threading.Lock(), [None] * 4

    def send(client, word, session_id):
        body = {"prompt": word, "session_id": session_id}
        return client.post("/v1/chat", json=body, headers={"Idempotency-Key": word, **EXTENDED})

    def load(client, worker):
        while True:
            with lock:
                word = next(words)
            try:
                response = send(client, word, sessions[worker])
            except httpx2.TransportError:
                lost.append((word, sessions[worker]))
                return
            assert response.status_code == 200, response.text
            acknowledged.append((word, response.json()["session_id"]))
            if worker < 2:  # These go on in one session, whose hold a kill leaves behind.
                sessions[worker] = response.json()["session_id"]

    def start():
        print(file=nursery.stdin, flush=True)
        pid, url = nursery.stdout.readline().split()
        return int(pid), connect(url)

    command = [sys.executable, "-c", NURSERY, database_url, KEY]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as nursery:
        for kill in range(8):
            pid, client = start()
            try:
                goal = len(acknowledged) + 4 + kill % 5
                workers = [pool.submit(load, client, worker) for worker in range(4)]
                until(lambda: len(acknowledged) >= goal)  # noqa: B023
            finally:
                os.kill(pid, signal.SIGKILL)
            for worker in workers:
                worker.result()
        pid, client = start()
        try:
            for worker in range(2):
                assert send(client, f"last{worker}", sessions[worker]).status_code == 200
            repeats = {send(client, *request).status_code for request in lost}
            stored = {
                one["id"]: messages(client, one["id"]) for one in client.get("/v1/sessions").json()
            }
        finally:
            os.kill(pid, signal.SIGKILL)

    def having(role):
        return {
            (one["content"], name) for name in stored for one in stored[name] if one["role"] == role
        }

    said = [one for name in stored for one in stored[name]]
    called = {call["arguments"]["word"] for one in said for call in one.get("tool_use", ())}
    notes = (tmp_path / "notes").read_text().split()
    assert {(f"Noted {word}", name) for word, name in acknowledged} <= having("assistant")
    assert set(acknowledged) <= having("user") & having("tool")
    assert len(notes) == len(set(notes)) and set(notes) <= called
    assert repeats <= {200, 409}
