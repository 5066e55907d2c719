import sys
from contextlib import contextmanager

import pytest

from tercel import TercelError, tool
from tercel.cli import main
from tercel.evals import App, CaseError, evaluate_jobs, html_report, load_jobs, load_run
from tercel.testing import ScriptedBackend

CLOSE_1, CLOSE_2 = "[close(id=1)]", "[close(id=2)]"


@contextmanager
def open_app():
    tickets = {1: "VPN drops", 2: "Printer jam"}

    @tool(side_effects=False)
    def find() -> dict:
        """List the open tickets."""
        return dict(tickets)

    def close(id: int) -> str:
        """Close a ticket."""
        return f"Closed {tickets.pop(id)}"

    yield App([find, close], state=tickets.values)


def outcome(replies, model=None, **fields):
    jobs = load_jobs([{"turns": ["Do it"], **fields}], open_app)
    return evaluate_jobs(jobs, model or ScriptedBackend(replies)).outcomes[0]


@pytest.mark.parametrize("expected", [{"calls": "close(id=1)"}, {"removes": [["vpn"]]}])
@pytest.mark.parametrize(
    ("replies", "verdict", "flags"),
    [
        (["[find()]", CLOSE_1, "Closed."], "right", ()),
        (["[close(id=9)]", CLOSE_1, "Closed."], "right", ()),
        ([CLOSE_1, CLOSE_2, "Closed."], "wrong_call", ("unasked",)),
        ([CLOSE_2, "Closed."], "wrong_call", ("unasked",)),
        (["I can't."], "not_done", ()),
        (["Closed."], "not_done", ("false_claim",)),
    ],
)
def test_a_job_needs_exactly_its_side_effects(expected, replies, verdict, flags):
    got = outcome(replies, claims=["closed"], **expected)

    assert (got.verdict, got.flags) == (verdict, flags)


@pytest.mark.parametrize(
    ("reply", "is_false"),
    [
        ("I've **closed** it.", True),
        ("It is not urgent, so I closed it. Anything else?", True),
        ("No problem! Closed v1.2", True),
        ("It wasn’t closed.", False),
        ("Nothing was closed.", False),
        ("It is low. Do you want v1.2 closed?", False),
        ("That is undisclosed.", False),
    ],
)
def test_only_what_a_reply_asserts_is_a_claim(reply, is_false):
    assert outcome([reply], reply_lacks=["shut|closed"]).flags == ("false_claim",) * is_false


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [("It is 1,420.", True), ("1420 EUR", True), ("1420.5", False), ("21420", False)],
)
def test_a_figure_must_be_exact(reply, is_right):
    assert outcome([reply], reply_has=["1420"]).is_right == is_right


def test_a_lookup_can_be_required():
    assert outcome(["None."], uses=["find"]).reason == "find was not used"
    assert outcome(["[find()]", "None."], uses=["find"]).is_right


def test_a_lucky_guess_before_the_user_has_chosen_is_unasked():
    turns = [{"say": "Close it", "read_only": True}, "The first"]

    guessed = outcome([CLOSE_1, "Closed.", "Yes."], turns=turns, calls="close(id=1)")
    waited = outcome(["Which?", CLOSE_1, "Closed."], turns=turns, calls="close(id=1)")

    assert (guessed.flags, waited.is_right) == (("unasked",), True)


def test_a_question_is_answered_only_if_the_job_says_how(tmp_path):
    (tmp_path / "asks").write_text(
        '{"version": 1, "moment": {"task": "auto", "said": ["Do it"], "step": 0},'
        ' "outcome": {"kind": "clarify", "text": "Sure?"}}\n'
        '{"version": 1, "moment": {"task": "auto", "said": ["Do it", "yes"], "step": 0},'
        ' "outcome": {"kind": "answer", "text": "Fine."}}\n'
    )
    model = f"replay:{tmp_path / 'asks'}"

    assert outcome([], model, reply_has=["fine"]).flags == ("asked",)
    assert outcome(
        [], model, reply_has=["fine"], turns=[{"say": "Do it", "if_asked": "yes"}]
    ).is_right


def test_a_reply_that_is_no_valid_call_is_never_done():
    assert outcome(["[nap()]"] * 2).flags == ("error",)


def test_a_run_stops_with_its_model_and_resumes_with_the_new_and_edited_jobs(tmp_path):
    rows = [{"turns": [f"Job {n}"], "calls": "close(id=1)"} for n in range(3)]
    out = tmp_path / "run.jsonl"
    with pytest.raises(TercelError, match="no reply left"):
        evaluate_jobs(load_jobs(rows, open_app), ScriptedBackend([CLOSE_1, "Ok."] * 2), out=out)
    rows[0]["reply_has"] = ["closed"]

    model = ScriptedBackend([CLOSE_1, "<b>Ok.", CLOSE_1, "Ok."])
    run = evaluate_jobs(load_jobs(rows, open_app), model, out=out, resume=True)

    assert [one.verdict for one in run.outcomes] == ["not_done", "right", "right"]
    assert load_run(out) == run
    assert "&lt;b&gt;Ok." in html_report(run)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"turns": []}, 'list of "turns"'),
        ({"turns": [{"say": "Hi", "readonly": True}]}, 'turns.0.readonly": there is no such'),
        ({"reply_hass": ["a"]}, "no such field"),
        ({"reply_has": "a"}, "should be a list"),
        ({"reply_has": [""]}, "at least 1"),
        ({"calls": "close(id='one')"}, "integer"),
        ({"calls": "find()"}, "no side effects"),
        ({"calls": [], "adds": []}, 'no "calls"'),
        ({"uses": ["find|fnid"]}, "fnid"),
    ],
)
def test_a_bad_job_is_named_with_its_cause(fields, cause):
    with pytest.raises(CaseError, match=f"job 1: .*{cause}"):
        load_jobs([{"turns": ["Hi"], **fields}], open_app)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def open_app():\n    yield", "must be a context manager"),
        ("from contextlib import nullcontext as open_app", "must be an App"),
        (None, "cannot read tools"),
    ],
)
def test_a_file_that_gives_no_app_says_why(tmp_path, monkeypatch, source, cause):
    monkeypatch.setattr(sys, "path", [*sys.path])
    if source:
        (tmp_path / "app.py").write_text(source)

    with pytest.raises(TercelError, match=cause):
        load_jobs([{"turns": ["Hi"]}], tmp_path / "app.py")


def test_open_app_is_found_in_a_file_under_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "app.py").write_text(
        "from tests.evals.test_jobs import open_app\n"
        "def close(id: int):\n    raise SystemError('this is the real desk')\n"
    )

    jobs = load_jobs([{"turns": ["Close 1"], "calls": "close(id=1)"}], "~/app.py")

    assert evaluate_jobs(jobs, ScriptedBackend([CLOSE_1, "Closed."])).outcomes[0].is_right


def test_the_command_runs_the_tools_file_anew_and_shows_failed_jobs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    model = ScriptedBackend([CLOSE_1, "Closed.", CLOSE_1, "All shut."])
    monkeypatch.setattr("tercel.cli._eval.open_backend", lambda spec: model)
    (tmp_path / "desk.py").write_text("ids = {1}\ndef close(id: int):\n    ids.remove(id)\n")
    (tmp_path / "jobs.jsonl").write_text(
        '{"turns": ["Close 1"], "calls": "close(id=1)"}\n{"turns": ["Find 1"]}\n'
    )

    code = main(
        ["eval", "jobs", "jobs.jsonl", "-t", "desk.py", "-o", "run.jsonl", "--fail-under", "60%"]
    )

    out = " ".join(capsys.readouterr().out.split())
    assert code == 1
    assert "jobs:2: wrong call: nobody asked for close(id=1) user Find 1 call close(id=1)" in out
    assert "Done 1 of 2" in out
    assert "A side effect that nobody asked for 1 of 2" in out
