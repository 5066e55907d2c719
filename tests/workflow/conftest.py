"""`runs` plays a workflow on each runner in turn, so that one test holds both to one behaviour."""

import json
import threading

import pytest

from tercel.workflow import DurableRunner
from tests.postgres import postgres_server, postgres_url  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def _quick_polling():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tercel.workflow._worker._RESULT_POLL_SECONDS", 0.03)
        patch.setattr("tercel.workflow._durable._POLL_SECONDS", 0.03)
        patch.setattr("tercel.workflow._worker._RUNS_POLL_SECONDS", 0.25)
        patch.setattr("tercel.workflow._worker._SWEEP_SECONDS", 0.5)
        yield


class InProcess:
    def __init__(self, workflows):
        pass

    def run(self, workflow, value=None):
        return workflow.run(value)

    def resume(self, workflow, stop, **answer):
        return workflow.resume(json.loads(json.dumps(stop.state)), **answer)

    def close(self):
        pass


class OnDBOS:
    def __init__(self, workflows, database):
        self.runner = DurableRunner(workflows, database=database)
        self.run, self.close = self.runner.run, self.runner.close

    def resume(self, workflow, stop, **answer):
        return self.runner.resume(stop.run_id, **answer)


@pytest.fixture(scope="module", params=["in process", "on DBOS"])
def runs(request, tmp_path_factory):
    """One runner for all of a module's `WORKFLOWS`, since DBOS is slow to start."""
    workflows = request.module.WORKFLOWS
    if request.param == "in process":
        runs = InProcess(workflows)
    else:
        runs = OnDBOS(workflows, tmp_path_factory.mktemp("durable") / "runs.db")
    yield runs
    runs.close()


@pytest.fixture
def gate():
    """An event for a step to wait on, which no step is left waiting on."""
    event = threading.Event()
    yield event
    event.set()
