import asyncio
import json
import sqlite3
import threading
from contextlib import closing
from datetime import date

import pytest

from tercel import TercelConfigError, tool
from tercel.errors import StorageError
from tercel.workflow import DurableRunner, Workflow, WorkflowError, WorkflowPaused

pytestmark = pytest.mark.slow

LOG = []
STARTED, RELEASED = threading.Event(), threading.Event()


def hold(value):
    STARTED.set()
    assert RELEASED.wait(120)
    return value


def interrupt(_):
    raise KeyboardInterrupt


NOTE = Workflow("note").step(lambda value: LOG.append(value) or value)
ASK = Workflow("ask").approval().step(LOG.append)
HOLD = Workflow("hold").step(hold).step(LOG.append)
DATE = Workflow("date").step("text", str).step("day", date.fromisoformat)
INTERRUPTED = Workflow("interrupted").step(interrupt)
UNNAMED = Workflow().step(lambda value: value)


@pytest.fixture(autouse=True)
def _afresh():
    LOG.clear()
    STARTED.clear()
    RELEASED.clear()
    yield
    RELEASED.set()


class TestOneRunner:
    @pytest.fixture(scope="class")
    @staticmethod
    def database(tmp_path_factory):
        return tmp_path_factory.mktemp("durable") / "new folder" / "runs é.db"

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(database):
        with DurableRunner(
            [NOTE, ASK, HOLD, DATE, INTERRUPTED, UNNAMED], database=database
        ) as runner:
            yield runner

    def test_a_run_id_runs_once(self, runner):
        name = "order #1 100%_'"

        assert [runner.run(NOTE, (1, 2), run_id=name) for _ in range(2)] == [[1, 2], [1, 2]]
        assert (LOG, runner.runs()[name]) == ([[1, 2]], "done")
        with pytest.raises(TercelConfigError, match="another input"):
            runner.start(NOTE, 3, run_id=name)

    def test_it_works_from_a_running_loop(self, runner):
        async def main():
            with pytest.raises(WorkflowPaused) as pause:
                await runner.arun(ASK, 1)
            await runner.aresume(pause.value.run_id, approved=True, wait=False)
            await runner.aresult(pause.value.run_id)
            return runner.status(pause.value.run_id)

        assert (asyncio.run(main()), LOG) == ("done", [1])

    def test_an_approval_is_used_once_and_a_bad_answer_is_not_stored(self, runner):
        with pytest.raises(WorkflowPaused):
            runner.run(ASK, 1, run_id="ask")
        with pytest.raises(TercelConfigError, match="nothing with the id"):
            runner.resume("ask", approved=["other"])
        assert runner.status("ask") == "paused"

        meeting, refusals = threading.Barrier(3), []

        def answer():
            meeting.wait()
            try:
                runner.resume("ask", approved=True)
            except TercelConfigError as error:
                refusals.append(error)

        threads = [threading.Thread(target=answer) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (LOG, len(refusals)) == ([1], 2)

    def test_a_run_is_waited_for_cancelled_and_deleted(self, runner):
        run_id = runner.start(HOLD, 1)
        assert STARTED.wait(120)
        with pytest.raises(TimeoutError):
            runner.result(run_id, timeout=0)
        with pytest.raises(TercelConfigError, match="is running"):
            runner.delete(run_id)

        assert runner.cancel(run_id)
        RELEASED.set()
        with pytest.raises(WorkflowError) as caught:
            runner.result(run_id)
        assert (caught.value.code, runner.cancel(run_id)) == ("E_RUN_CANCELLED", False)
        runner.run(NOTE, "later")
        assert LOG == ["later"]

        runner.delete(run_id)
        with pytest.raises(TercelConfigError, match="there is no run"):
            runner.result(run_id)

    def test_no_exception_of_a_step_stops_the_worker(self, runner):
        with pytest.raises(WorkflowError, match="raised KeyboardInterrupt"):
            runner.result(runner.start(INTERRUPTED), timeout=120)

    def test_a_step_that_keeps_losing_its_worker_fails(self, runner, database):
        run_id = runner.start(HOLD, 1)
        assert STARTED.wait(120)
        with closing(sqlite3.connect(database, timeout=120)) as connection, connection:
            connection.execute(  # As the eleventh takeover leaves it.
                "UPDATE workflow_status SET status = 'ENQUEUED', recovery_attempts = 11"
                " WHERE name = 'tercel.task' AND status = 'PENDING'"
            )

        with pytest.raises(WorkflowError, match='"hold" lost its worker more than 10 times'):
            runner.result(run_id, timeout=120)

    def test_only_json_is_stored(self, runner, database):
        with pytest.raises(TercelConfigError, match="input cannot be saved"):
            runner.start(DATE, date(2020, 1, 1))
        with pytest.raises(WorkflowError, match="type date is not JSON") as caught:
            runner.run(DATE, "2020-01-01")

        error = caught.value
        assert (error.code, error.step, error.results) == (
            "E_NOT_JSON",
            "day",
            {"text": "2020-01-01"},
        )
        with closing(sqlite3.connect(database)) as connection:
            formats = connection.execute("SELECT DISTINCT serialization FROM workflow_status")
            assert formats.fetchall() == [("portable_json",)]
            for (inputs,) in connection.execute("SELECT inputs FROM workflow_input"):
                assert isinstance(json.loads(inputs), dict)

    @pytest.mark.parametrize("other", [Workflow("other").step(str), Workflow().step(lambda x: 1)])
    def test_a_workflow_that_it_was_not_given_is_refused(self, runner, other):
        with pytest.raises(TercelConfigError, match="does not have this workflow"):
            runner.start(other)

    def test_a_second_runner_is_refused_and_leaves_the_first_working(self, runner, tmp_path):
        with pytest.raises(TercelConfigError, match="allows one instance"):
            DurableRunner(NOTE, database=tmp_path / "other.db")

        assert runner.run(NOTE, 1) == 1


def test_a_run_waits_for_a_worker_that_has_its_definition(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TERCEL_DATA", str(tmp_path))
    old = Workflow("job", version="1").step("a", str.lower)
    new = Workflow("job", version="2").step("a", str.upper)
    with DurableRunner(old, work=False) as runner:
        run_id = runner.start(old, "Ab")
    with pytest.raises(TercelConfigError, match="closed"):
        runner.status(run_id)

    with DurableRunner(new) as runner:
        assert (runner.run(new, "Ab"), runner.status(run_id)) == ("AB", "running")
    assert 'another definition of "job"' in caplog.text

    with DurableRunner([old, new]) as runner:
        assert runner.result(run_id) == "ab"


def test_closing_leaves_a_step_to_the_next_worker_unless_it_drains(tmp_path):
    workflow, database = Workflow().step(tool(hold, side_effects=False)), tmp_path / "runs.db"
    with DurableRunner(workflow, database=database) as runner:
        run_id = runner.start(workflow, 1)
        assert STARTED.wait(120)
    STARTED.clear()

    with DurableRunner(workflow, database=database) as runner:
        assert STARTED.wait(120)
        threading.Timer(0.2, RELEASED.set).start()
        runner.close(drain_seconds=120)
    STARTED.clear()

    with DurableRunner(workflow, database=database) as runner:
        assert runner.result(run_id, timeout=120) == 1
    assert not STARTED.is_set()


def test_what_cannot_work_is_refused(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("not a database" * 100)
    with pytest.raises(StorageError, match="not a database"):
        DurableRunner(NOTE, database=tmp_path / "text")
    with pytest.raises(TercelConfigError, match="in memory"):
        DurableRunner(NOTE, database="sqlite://")
    with pytest.raises(TercelConfigError, match="same steps"):
        DurableRunner([UNNAMED, Workflow().step(lambda x: 1)], database=tmp_path / "a.db")
    monkeypatch.setenv("DBOS__CLOUD", "true")
    with pytest.raises(TercelConfigError, match="DBOS__CLOUD"):
        DurableRunner(NOTE, database=tmp_path / "a.db")
