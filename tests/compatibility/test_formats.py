"""What a release stored opens, whole. Each test takes every sample of its format."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tercel import Router
from tercel.evals import kept_cases, load_run
from tercel.workflow import DurableRunner, WorkflowPaused
from tests.compatibility import program
from tests.evals.test_learn import TOOLS, Literalist
from tests.memory.doubles import contents
from tests.routing.doubles import Words

SAMPLES = Path(__file__).with_name("samples")
VERSION_QUERIES = {
    "database": "SELECT * FROM tercel_version",
    "durable-runs": "SELECT application_version FROM workflow_status",
}


def each(kind):
    paths = sorted(SAMPLES.glob(f"{kind}-*"))
    assert paths, f"there is no sample of a {kind}"
    return pytest.mark.parametrize("sample", paths, ids=lambda path: path.name, indirect=True)


@pytest.fixture
def sample(request, tmp_path):
    return Path(shutil.copy(request.param, tmp_path))


def assert_whole(memory):
    assert contents(memory.recall("Where does my sister live?", depth=0))[0].endswith("Tromsø")
    graph = memory.subgraph(memory.recall("parcel", depth=0).nodes[0].id)
    assert {(node.content, node.type, tuple(node.tags)) for node in graph.nodes} == {
        ("Post the parcel", "task", ()),
        ("Ilse has moved to Tromsø", "fact", ("family",)),
        ("My sister lives in Oslo", "fact", ()),
    }
    assert {edge.type for edge in graph.edges} == {"supersedes", "depends_on"}
    assert "217" not in str(contents(memory.recall("locker number")))
    assert len(memory.export()["forgotten"]) == 1


@each("database")
def test_a_database_has_its_session_and_its_approval(sample):
    with program.daemon(sample, "Done.") as client:
        (session,) = client.get("/v1/sessions").json()
        messages = client.get(f"/v1/sessions/{session['id']}/messages").json()["data"]
        answer = client.post(
            f"/v1/approvals/{messages[-1]['approval_id']}", json={"approved": True}
        )

    said = [(one["role"], one.get("content")) for one in messages]
    assert [text for role, text in said if role == "user" and text] == [program.SUM, program.REFUND]
    assert ("assistant", "It is 42.") in said
    assert [call["result"] for call in answer.json()["calls"]] == ["Zoë got 40"]


@each("database")
def test_a_database_has_its_memory(sample):
    assert_whole(program.memory(sample))


@each("memory")
def test_a_memory_export_is_imported(sample, tmp_path):
    memory = program.memory(tmp_path / "new.db")

    memory.import_(sample)

    assert_whole(memory)


@each("recording")
def test_a_recording_is_replayed(sample):
    result = program.agent(model=f"replay:{sample}").run(program.SUM)

    assert ([call.result for call in result.calls], result.text) == ([42], "It is 42.")


@each("paused-run")
def test_a_paused_run_goes_on(sample):
    result = program.agent("Done.").resume(json.loads(sample.read_bytes()), approved=True)

    assert (result.calls[-1].result, result.text) == ("Zoë got 40", "Done.")
    assert result.messages[0].content == program.SUM


@each("paused-workflow")
def test_a_paused_workflow_goes_on(sample):
    assert program.workflow().resume(json.loads(sample.read_bytes()), approved=True) == "Paid 250.0"


@each("durable-runs")
def test_durable_runs_go_on(sample):
    with DurableRunner(program.workflow(), database=sample) as runner:
        # DBOS gives a queued run only to a worker of the application version that stored it.
        for run_id, amount in {"paused": 250.0, "queued": 75.0}.items():
            with pytest.raises(WorkflowPaused) as pause:
                runner.result(run_id, timeout=120)
            runner.resume(run_id, approved=True, wait=False)

            assert pause.value.results == {"amount": amount}
            assert runner.result(run_id, timeout=120) == f"Paid {amount}"


@each("evaluation")
def test_an_evaluation_is_read(sample):
    assert [outcome.verdict for outcome in load_run(sample).outcomes] == ["right", "wrong_call"]


def test_todays_versions_all_have_a_sample(tmp_path):
    def versions(folder):
        found = set()
        for path in folder.iterdir():
            kind = path.stem.rpartition("-")[0]
            if path.suffix == ".db":
                with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
                    found |= {(kind, *row) for row in database.execute(VERSION_QUERIES[kind])}
            else:
                data, _ = json.JSONDecoder().raw_decode(path.read_text(encoding="utf-8"))
                found.add((kind, data["version"]))
        return found

    program.write_samples(tmp_path)

    assert versions(tmp_path) <= versions(SAMPLES)


@each("learned")
def test_a_learned_file_has_its_cases_and_still_advises(sample):
    router = Router(Literalist(has_state=True), encoder=Words(), learned=sample)

    (call,) = router.decide("park ticket 77", TOOLS).calls

    assert (call.name, len(kept_cases(sample, TOOLS))) == ("hold_ticket", 20)
