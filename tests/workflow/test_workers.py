"""Workers in processes of their own. This process is the other worker, to save a start."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tercel.workflow import DurableRunner
from tests.workflow import worker
from tests.workflow.worker import Scene, until

pytestmark = pytest.mark.slow


@contextmanager
def other_worker(database, scene):
    command = [sys.executable, worker.__file__, str(database), str(scene.folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            until(lambda: scene.marks("ready") or process.poll() is not None)
            (process.worker_pid,) = scene.marks("ready")
            yield process
        finally:
            process.kill()


def start_and_get_stuck(database, scene):
    with DurableRunner(scene.line, database=database, work=False) as starter:
        starter.start(scene.line, 3, run_id="stuck")
    until(lambda: scene.marks("item2"))


def assert_only_the_unfinished_step_was_repeated(scene, other):
    there, here = {other.worker_pid: 1}, {os.getpid(): 1}
    names = ["condition", "first", "item1", "item2", "item3"]
    assert [scene.marks(name) for name in names] == [there, there, there, there | here, here]


@pytest.mark.parametrize("end", ["killed", "exits without closing"])
@pytest.mark.slow
def test_a_run_resumes_after_its_worker_without_repeating_a_finished_step(tmp_path, end):
    database, scene = tmp_path / "runs.db", Scene(tmp_path)
    with other_worker(database, scene) as other:
        start_and_get_stuck(database, scene)
        if end == "killed":
            other.kill()
            other.wait()
        else:
            other.stdin.close()
            assert other.wait(120) == 0

    with DurableRunner(scene.line, database=database) as runner:
        assert runner.result("stuck", timeout=300) == 60

    assert_only_the_unfinished_step_was_repeated(scene, other)


@pytest.mark.servers
def test_two_workers_share_a_map_and_one_takes_over_when_the_other_dies(tmp_path, postgres_url):
    scene = Scene(tmp_path)
    with other_worker(postgres_url, scene) as other:
        start_and_get_stuck(postgres_url, scene)
        both = [scene.line, scene.spread]
        with DurableRunner(both, database=postgres_url, concurrency=1) as runner:
            shared = runner.run(scene.spread, list(range(6)))

            assert [number for number, _ in shared] == list(range(6))
            assert {pid for _, pid in shared} == {os.getpid(), other.worker_pid}
            assert sum(scene.marks("share").values()) == 6
            assert os.getpid() not in scene.marks("item2")  # A live worker keeps its work.

            other.kill()
            assert runner.result("stuck", timeout=300) == 60

    assert_only_the_unfinished_step_was_repeated(scene, other)


@pytest.mark.parametrize("kind", ["files", pytest.param("postgresql", marks=pytest.mark.servers)])
def test_a_worker_is_gone_only_once_it_has_left(kind, tmp_path, request):
    from tercel.storage import read_url
    from tercel.workflow._worker_locks import AdvisoryLocks, FileLocks

    if kind == "files":
        one, two = (FileLocks(tmp_path / "runs.db", name) for name in ("one", "two"))
    else:
        address = read_url(request.getfixturevalue("postgres_url"))
        one, two = (AdvisoryLocks(address, name) for name in ("one", "two"))

    assert (one.hold(), one.hold(), two.is_gone("one")) == (False, True, False)
    if kind == "postgresql":  # As when the server restarts.
        one._connection.connection.dbapi_connection.close()
        assert (one.hold(), two.is_gone("one")) == (False, False)
    one.leave()
    until(lambda: two.is_gone("one"))
    two.leave()
