"""The program whose files are in `samples/`. Change nothing that a sample depends on.

`python -m tests.compatibility.program FOLDER` writes a set in today's formats. Copy only the file
whose format is new, under a name of its own: a sample that is committed never changes.
"""

import json
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from starlette.testclient import TestClient

from tercel import Agent, Router
from tercel.daemon import create_app
from tercel.evals import as_cases, evaluate
from tercel.guards import ask
from tercel.memory import Memory
from tercel.testing import ScriptedBackend
from tercel.workflow import DurableRunner, Workflow, WorkflowPaused
from tests.memory.doubles import WordEncoder

SUM, REFUND = "What is 19 plus 23?", "Refund Zoë 40 euros"
CASES = [
    {"query": SUM, "calls": [{"name": "add", "arguments": {"a": 19, "b": 23}}]},
    {"query": "Hello", "calls": []},
]
_ADD, _REFUND = "[add(a=19, b=23)]", '[refund(name="Zoë", euros=40)]'


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def refund(name: str, euros: int) -> str:
    """Refund a customer."""
    return f"{name} got {euros}"


def agent(*replies, **options):
    options = {"model": ScriptedBackend(replies), "max_steps": 4} | options
    return Agent([add, refund], call_orbitals=[ask("refund")], **options)


def daemon(database, *replies):
    app = create_app(agent(*replies), database=database, api_key="sample")
    return TestClient(app, headers={"Authorization": "Bearer sample"})


def memory(database):
    return Memory(database, encoder=WordEncoder(width=16))


def workflow():
    builder = Workflow("payout").step("amount", float).approval("manager", "It is large.")
    return builder.step("pay", "Paid {}".format).build()


def _write_json(path, data):
    path.write_text(json.dumps(data, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_database(path, database):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA page_size = 512")  # Most tables are empty, and each has a page.
        connection.execute("VACUUM INTO ?", [str(path)])


def _write_durable_runs(path):
    """One run that is paused, and one that no worker has taken yet."""
    with tempfile.TemporaryDirectory() as scratch:
        database, payout = Path(scratch, "workflows.db"), workflow()
        with DurableRunner(payout, database=database) as runner, suppress(WorkflowPaused):
            runner.run(payout, "250", run_id="paused")
        with DurableRunner(payout, database=database, work=False) as runner:
            runner.start(payout, "75", run_id="queued")
        _write_database(path, database)


def write_samples(folder):
    with tempfile.TemporaryDirectory() as scratch:
        database = Path(scratch, "tercel.db")
        with daemon(database, _ADD, "It is 42.", _REFUND) as client:
            session = client.post("/v1/chat", json={"prompt": SUM}).json()["session_id"]
            client.post("/v1/chat", json={"prompt": REFUND, "session_id": session})
        facts = memory(database)
        old = facts.remember("My sister lives in Oslo", "fact")
        new = facts.remember("Ilse has moved to Tromsø", "fact", tags=["family"], supersedes=old.id)
        facts.link(facts.remember("Post the parcel", "task").id, new.id, "depends_on")
        facts.forget(facts.remember("The locker is number 217", "fact").id)
        _write_json(folder / "memory-1.json", facts.export())
        _write_database(folder / "database-0003.db", database)
    agent(_ADD, "It is 42.", record=folder / "recording-1.jsonl").run(SUM)
    first = agent(_ADD, "It is 42.").run(SUM)
    paused = agent(_REFUND).run(REFUND, history=first.messages).paused
    _write_json(folder / "paused-run-2.json", paused)
    try:
        workflow().run("250")
    except WorkflowPaused as pause:
        _write_json(folder / "paused-workflow-2.json", pause.state)
    _write_durable_runs(folder / "durable-runs-2.db")
    router = Router(ScriptedBackend([_ADD, _ADD]))
    evaluate(as_cases(CASES, [add]), router, out=folder / "evaluation-1.jsonl")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
