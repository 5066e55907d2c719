"""`tercel learn`, and the marked decisions as cases."""

import json

import pytest

from tercel.storage import put_mark
from tests.routing.doubles import Wishful, Words

CASES = 'query,calls\nsum 1 and 2,"add(a=1, b=2)"\nhello,\n'
LEARN = ("learn", "--tools", "tools.py", "--out", "learned.json")


@pytest.fixture(autouse=True)
def model(tercel, script, folder, monkeypatch):
    monkeypatch.setattr("tercel.routing._router.default_encoder", Words)
    script(backend=Wishful("[add(a=1, b=2)]"))
    (folder / "cases.csv").write_text(CASES)


def mark(query, offered):
    put_mark({"id": query, "query": query, "calls": [], "offered": offered})


def test_it_reports_and_the_other_commands_take_its_file(tercel):
    learned = tercel(*LEARN, "cases.csv")
    ran = tercel("run", "add 1 and 2", "--tools", "tools.py", "--learned", "learned.json")

    assert "By cross-validation, on 2 cases" in learned.out
    assert "Too few cases:\n  add (1)" in learned.out
    assert (ran.code, ran.out.split()[-1]) == (0, "3")


def test_with_no_cases_it_takes_those_that_it_kept_and_any_marks_for_these_tools(tercel):
    tercel(*LEARN, "cases.csv")
    mark("thanks", ["add"])
    mark("of another program", ["launch"])

    assert tercel(*LEARN, "--marked", "--json").json["right"]["before"]["total"] == 3


def test_marks_are_evaluated_and_exported(tercel, folder):
    command = ("eval", "marked", "--tools", "tools.py")
    assert "has no marks" in tercel(*command).err
    mark("thanks", ["add"])

    assert tercel(*command, "--json").json["summary"]["right"]["total"] == 1
    assert tercel(*command, "--export", "out.jsonl").code == 0
    assert json.loads((folder / "out.jsonl").read_text())["query"] == "thanks"
    assert "there already" in tercel(*command, "--export", "out.jsonl").err


def test_it_does_not_write_over_the_cases(tercel, folder):
    done = tercel("learn", "cases.csv", "--tools", "tools.py", "--out", "cases.csv")

    assert "not a learned file" in done.err
    assert (folder / "cases.csv").read_text() == CASES
