"""Ctrl-C, and a database that goes away and returns."""

import asyncio
import logging
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, nullcontext, suppress
from urllib.parse import urlsplit

import pytest

from tercel import Agent, tool
from tercel.guards import ask
from tercel.testing import ScriptedBackend
from tercel.workflow import DurableRunner, Workflow, WorkflowError, WorkflowPaused
from tests.faults import ctrl_c, disk_full_at  # noqa: F401
from tests.workflow import worker
from tests.workflow.worker import Scene, until

pytestmark = pytest.mark.slow


def test_ctrl_c_lets_async_steps_clean_up_and_starts_no_other(ctrl_c, gate):  # noqa: F811
    log = []

    async def slow():
        try:
            await asyncio.sleep(0.05)
            ctrl_c()
            await asyncio.sleep(120)
        finally:
            await asyncio.sleep(0.05)
            log.append("cleaned up")

    workflow = Workflow().step(slow).with_retry().step(log.append)
    workflow.step(lambda: gate.wait(120), after=[]).step(log.append)

    with pytest.raises(KeyboardInterrupt):
        workflow.run()

    assert log == ["cleaned up"]
    assert Workflow().step(len).run("ab") == 2


@pytest.mark.parametrize("ctrl_c", ["as on Windows"], indirect=True)
def test_after_ctrl_c_a_run_is_named_and_asks_about_its_step(ctrl_c, tmp_path):  # noqa: F811
    log, database = [], tmp_path / "runs.db"

    async def slow(number):
        log.append("slow")
        if log.count("slow") == 1:
            await asyncio.sleep(0.5)
            ctrl_c()
            await asyncio.sleep(120)
        return number + 1

    workflow = Workflow("line").step(lambda: log.append("first") or 1).step(slow)
    with (
        pytest.raises(KeyboardInterrupt) as caught,
        DurableRunner(workflow, database=database) as runner,
    ):
        runner.run(workflow)

    with DurableRunner(workflow, database=database) as runner:
        (run_id,) = runner.runs()
        with pytest.raises(WorkflowPaused) as pause:
            runner.result(run_id, timeout=300)
        assert "may have had its effect" in pause.value.pending[0]["reason"]
        assert log == ["first", "slow"]
        assert runner.resume(run_id, approved=True) == 2
    assert log == ["first", "slow", "slow"]
    assert run_id in caught.value.__notes__[0]


@pytest.mark.parametrize("ctrl_c", ["as on Windows"], indirect=True)
def test_ctrl_c_while_the_model_answers_makes_no_second_payment(ctrl_c, gate, tmp_path):  # noqa: F811
    paid, database = [], tmp_path / "runs.db"

    def pay() -> str:
        paid.append(40)
        return "receipt"

    def reply(prompt):
        if paid and not gate.is_set():
            ctrl_c()
            gate.wait(120)
        return "It is paid." if "receipt" in prompt else "[pay()]"

    agent = Agent([pay], model=ScriptedBackend(reply), max_steps=2, call_orbitals=[ask()])
    workflow = Workflow("payment").step(agent)
    with DurableRunner(workflow, database=database) as runner:
        with pytest.raises(WorkflowPaused):
            runner.run(workflow, "Pay", run_id="17")
        with pytest.raises(KeyboardInterrupt):
            runner.resume("17", approved=True)
    gate.set()

    with DurableRunner(workflow, database=database) as runner:
        assert (runner.result("17", timeout=300), paid) == ("It is paid.", [40])
        runner.delete("17")
    with closing(sqlite3.connect(database)) as connection:
        assert not connection.execute("SELECT * FROM tercel_journal").fetchall()


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_outlasts_a_full_disk_and_repeats_no_step(tmp_path, gate, monkeypatch, fails):
    """The first to meet the full disk is the journal for an output, and DBOS for a failure."""
    log, waits = [], []
    workflow = Workflow("disk").step(lambda: log.append("hold") or gate.wait(300) / (not fails))
    waiter = logging.getLogger("dbos" if fails else "tercel.workflow")
    monkeypatch.setattr(waiter, "warning", lambda *words: waits.append(str(words)))
    with DurableRunner(workflow, database=tmp_path / "runs.db") as runner:
        run_id = runner.start(workflow)
        until(lambda: log)
        with disk_full_at(1):
            gate.set()
            until(lambda: any("disk" in line for line in waits))

        with pytest.raises(WorkflowError, match="ZeroDivision") if fails else nullcontext():
            assert runner.result(run_id, timeout=300) == 1
    assert log == ["hold"]


class Cable:
    """Stands between a program and the tests' PostgreSQL. Cut, it drops every connection."""

    def __init__(self, url):
        self._port, self._sockets, self.is_cut = urlsplit(url).port, [], False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                with self._lock:
                    if self.is_cut:
                        near.close()
                        continue
                    far = socket.create_connection(("127.0.0.1", self._port))
                    self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        with self._lock:
            self.is_cut = True
            while self._sockets:
                with self._sockets.pop() as one, suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.close()


@pytest.fixture
def cable(postgres_url):
    cable = Cable(postgres_url)
    yield cable
    cable.close()


@pytest.mark.servers
def test_a_run_outlasts_its_databases_absence_and_repeats_no_step(cable, gate, caplog):
    log = []

    def hold(number):
        log.append("hold")
        assert gate.wait(300)
        return number + 1

    workflow = Workflow("outage").step(tool(hold)).step(lambda n: log.append("last") or n * 10)
    with DurableRunner(workflow, database=cable.url) as runner:
        run_id = runner.start(workflow, 1)
        until(lambda: log)
        cable.cut()
        gate.set()
        try:
            with pytest.raises(TimeoutError, match="database"):
                runner.result(run_id, timeout=0.1)
            until(lambda: "runs wait for it" in caplog.text)
        finally:
            cable.is_cut = False

        assert runner.result(run_id, timeout=300) == 20
    assert log == ["hold", "last"]


@pytest.mark.servers
def test_a_worker_can_be_stopped_while_its_database_is_away(cable, postgres_url, tmp_path):
    scene = Scene(tmp_path)
    with DurableRunner(scene.line, database=postgres_url, work=False) as starter:
        starter.start(scene.line, 3, run_id="away")
    command = [sys.executable, worker.__file__, cable.url, str(tmp_path), "close"]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(process.kill)
        until(lambda: scene.marks("item2"))
        cable.cut()
        assert any("runs wait for it" in line for line in process.stderr)
        process.communicate(timeout=120)

    assert process.returncode == 0
    with DurableRunner(scene.line, database=postgres_url) as runner:
        assert runner.result("away", timeout=300) == 60
    assert sum(scene.marks("item1").values()) == 1
