import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tercel import Router
from tercel.cli import main
from tercel.evals import load_run
from tercel.testing import ScriptedBackend

GOOD = [
    '[get_weather(city="Zürich")]',
    '[set_timer(minutes=10, label="pâtes")]',
    "Hello!",
    '[set_timer(minutes=5), get_weather(city="Oslo")]',
]
MIXED = [GOOD[0], "[set_timer(minutes=100)]", *GOOD[2:]]
CASES = "cases.csv --tools tools.py"


@pytest.fixture
def run(samples, tmp_path, monkeypatch, capsys):
    """Run `tercel eval` among the samples. `replies` script the model, and `rival` that one."""
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))

    def run(words, replies=(), rival=()):
        models = {None: ScriptedBackend(replies), "rival": ScriptedBackend(rival)}
        monkeypatch.setattr("tercel.routing._router.open_backend", models.__getitem__)
        code = main(["eval", *words.split()])
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in words else None
        return SimpleNamespace(code=code, out=out, err=err, json=data, asked=models[None].prompts)

    return run


def test_figures_and_failures_go_to_stdout_and_progress_to_stderr(run):
    done = run(CASES, MIXED)

    assert done.code == 0
    assert "t1: wrong call: set_timer: minutes is 100, and should be 10" in done.out
    assert "Right 3 of 4 75.0% 30.1% to 95.4%" in " ".join(done.out.split())
    assert "1 of 4 cases, 1 right" in done.err


def test_json_holds_the_summary_the_failures_and_the_run_file(run):
    data = run(f"--json {CASES}", MIXED).json

    assert (data["status"], data["summary"]["right"]["value"]) == ("evaluated", 0.75)
    assert [failure["id"] for failure in data["failures"]] == ["t1"]
    assert len(load_run(data["run_file"]).outcomes) == 4


@pytest.mark.parametrize(
    ("least", "code"), [("75%", 0), ("0.75", 0), ("75", 0), ("1%", 0), ("75.1%", 1), ("1", 1)]
)
def test_fail_under_sets_the_exit_code(run, least, code):
    done = run(f"{CASES} --fail-under {least}", MIXED)

    assert done.code == code
    assert ("E_BELOW_TARGET" in done.err) == bool(code)


def test_an_interrupted_run_resumes_without_a_file_being_named(run):
    script = iter(GOOD[:2])

    def reply(_prompt):
        for text in script:
            return text
        raise KeyboardInterrupt

    stopped = run(CASES, reply)
    resumed = run(f"{CASES} --resume --json", GOOD[2:])

    assert stopped.code == 130
    assert "2 of 4 cases are saved; add --resume" in stopped.err
    assert resumed.json["summary"]["right"]["count"] == 4


def test_a_run_that_was_cut_short_is_shown_as_such_and_passes_no_gate(run):
    assert run(f"{CASES} --out run.jsonl", GOOD[:2]).code == 1

    done = run("report run.jsonl --fail-under 90%")

    assert "2 of 4 cases" in done.out
    assert done.code == 1


def test_two_models_are_compared_and_both_runs_are_kept(run):
    live = run(f"{CASES} --against rival --out run.jsonl --json", GOOD, rival=MIXED)
    saved = run("compare run.against.jsonl run.jsonl --json")

    assert live.json["comparison"]["fixed"] == ["t1"]
    assert saved.json["comparison"] == live.json["comparison"]


def test_the_recording_holds_the_model_and_not_the_one_it_is_compared_with(run):
    run(f"{CASES} --against rival --record replies.jsonl", GOOD, rival=MIXED)

    lines = Path("replies.jsonl").read_text(encoding="utf-8").splitlines()

    assert [json.loads(line)["outcome"]["replies"] for line in lines] == [[one] for one in GOOD]


def test_runs_with_reworded_tools_are_compared(run):
    run(f"{CASES} --out before.jsonl", GOOD)
    tools = Path("tools.py")
    tools.write_text(tools.read_text().replace("a countdown", "a timer"))
    run("cases.jsonl --tools tools.py --out after.jsonl", MIXED)

    done = run("compare before.jsonl after.jsonl --html report.html")

    assert "1 broken: t1" in done.out
    assert "do not show that one is right more often" in done.out
    assert "Ten minutes" in Path("report.html").read_text(encoding="utf-8")
    assert {Path(name).stat().st_mode & 0o777 for name in ("report.html", "after.jsonl")} == {0o600}


def test_calibrate_withholds_nothing_and_fits_the_threshold(run, monkeypatch):
    decide, odds = Router.decide, iter([0.9, 0.5, 0.9, 0.9])
    monkeypatch.setattr(
        Router, "decide", lambda *a, **k: replace(decide(*a, **k), confidence=next(odds))
    )

    data = run(f"{CASES} --calibrate --min-confidence 0.3 --json", MIXED).json
    shown = run(f"{CASES} --calibrate --min-confidence 0.3 --resume")

    assert data["settings"]["min_confidence"] == 0
    assert (data["calibration"]["current"], data["calibration"]["min_confidence"]) == (0.3, 0.7)
    assert "no clear gain: keep 0.3" in shown.out


def test_bfcl_is_sampled_and_reported_by_category(run, bfcl_folder):
    words = f"bfcl --data {bfcl_folder} -c irrelevance -c live_simple --split all --size 3 --json"

    by_tag = run(words, ["No."] * 6).json["summary"]["by_tag"]

    assert {tag: (one["count"], one["total"]) for tag, one in by_tag.items()} == {
        "irrelevance": (3, 3),
        "live_simple": (0, 3),
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "CASES"),
        ("cases.csv", "have no tools"),
        ("missing.csv --tools tools.py", "cannot read cases"),
        ("tools.py --tools tools.py", "no row that names the columns"),
        (f"{CASES} --encoding klingon", "klingon"),
        (f"{CASES} --fail-under most", "--fail-under"),
        (f"{CASES} --fail-under nan", "--fail-under"),
        (f"{CASES} --fail-under 101", "--fail-under"),
        (f"{CASES} --out cases.csv", "will not be replaced"),
        (f"{CASES} --out .", "will not be replaced"),
        (f"{CASES} --out tools.py/run.jsonl", "cannot write"),
        (f"{CASES} --html tools.py", "cannot replace"),
        (f"{CASES} --calibrate --wrong-call-cost -1", "cost"),
        (f"{CASES} --calibrate --fallback rival", "no fallback"),
        ("cases.jsonl --tools schemas.json --run-tools", "only a schema"),
        ("report cases.jsonl", "not a run file"),
        ("bfcl --data .", "pip download"),
    ],
)
def test_a_mistake_is_reported_before_the_model_is_asked(run, tools, words, cause):
    Path("schemas.json").write_text(json.dumps([tool.to_dict() for tool in tools]))

    done = run(words, GOOD)

    assert (done.code, done.out, done.asked) == (2, "", [])
    assert cause in done.err
