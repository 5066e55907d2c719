import re
from functools import partial

import pytest

from benchmarks import harness
from benchmarks.jobs import __main__ as command
from benchmarks.jobs import memory, servers
from tercel import Decision, TercelConfigError
from tercel.evals import load_jobs
from tercel.evals._cases import as_call, parse_calls
from tercel.testing import ScriptedBackend
from tests.memory.doubles import WordEncoder

APPS = command.APPS | {"memory": partial(memory.open_app, WordEncoder())}
PROGRAMS = {
    "files": "mcp-server-filesystem",
    "mcp-files": "mcp-server-filesystem",
    "mcp-git": "mcp-server-git",
}
QUICK = ("desk", "calendar", "guesthouse")
FILES = [
    pytest.param(file, id=file.stem, marks=[pytest.mark.slow] * (app not in QUICK))
    for file in sorted(command.FOLDER.glob("*.jsonl"))
    for app in [file.name.partition(".")[0]]
]


def app_for(name):
    try:
        if name in PROGRAMS:
            servers.find_program(PROGRAMS[name])
    except TercelConfigError as error:
        pytest.skip(error.message)
    return APPS[name]


def play(rows, app, replies):
    script = iter(replies)

    def decide(messages, tools):
        if re.match(r"\w+\(", reply := next(script)):
            return Decision("calls", tuple(map(as_call, parse_calls(reply))))
        return Decision("answer", text=reply)

    run = command.run_plainly(load_jobs(rows, app), lambda: decide)
    assert next(script, None) is None
    return run


@pytest.mark.parametrize("file", FILES)
def test_each_job_can_be_done_on_its_app(file):
    rows, app = harness.read_jsonl(file), app_for(file.name.partition(".")[0])

    run = play(rows, app, [reply for row in rows for reply in row["notes"]])

    assert [(one.id, one.reason) for one in run.failures] == []
    for one in run.outcomes:
        said = "\n".join(text for name, text in one.transcript if name == "call")
        assert ("-> error: " in said) == ("error" in one.tags), one.id
        assert "/tmp" not in said, one.id


def test_no_job_is_done_by_doing_nothing():
    for file in command.FOLDER.glob("*.jsonl"):
        for row in harness.read_jsonl(file):
            assert any(map(row.get, ("calls", "adds", "removes", "reply_has"))), row["id"]


def test_the_command_resumes_and_sets_the_peer_beside_tercel(monkeypatch, tmp_path, capsys):
    model = ScriptedBackend(lambda prompt: "I can't.")
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(command, "RUNS", tmp_path)
    monkeypatch.setattr(command, "open_backend", lambda spec: model)
    monkeypatch.setattr(servers, "find_program", lambda name: name)
    closed = Decision("answer", text="I closed it.")
    monkeypatch.setattr(command, "_start_peer", lambda *_: lambda messages, tools: closed)

    command.main(["desk", "--split", "tune"])
    asked = len(model.prompts)
    command.main(["desk", "--split", "tune", "--peer"])

    out = " ".join(capsys.readouterr().out.split())
    assert len(model.prompts) == asked
    assert out.count("tercel | 1 of 16 | 0 | 0 |") == 2
    assert "llama-server | 0 of 16 | 0 | 6 |" in out
    assert "On all jobs, tercel is" in out
