"""A full disk and Ctrl-C lose no outcome, and a large run costs no more for each case."""

import os
import re
from dataclasses import replace

import pytest

from tercel import BackendError, TercelConfigError, TercelError, Tool
from tercel.cli import main
from tercel.evals import as_cases, compare, evaluate, load_run
from tercel.evals._evaluate import blanks
from tercel.evals._statistics import paired_p_value
from tercel.testing import ScriptedBackend
from tests.faults import assert_linear, ctrl_c, disk_full_at  # noqa: F401


def timers(tools, count):
    calls = [{"name": "set_timer", "arguments": {"minutes": n}} for n in range(count)]
    return as_cases([{"query": f"Timer {n}", "calls": c} for n, c in enumerate(calls)], tools)


def model(before=lambda number: None):
    def reply(prompt):
        number = int(re.findall(r"Timer (\d+)", prompt)[-1])
        before(number)
        return f"[set_timer(minutes={number})]"

    return ScriptedBackend(reply)


def assert_resumes_from(first, cases, out):
    asked = []
    run = evaluate(cases, model(asked.append), out=out, resume=True)

    assert asked == list(range(first, len(cases)))
    assert (run.failures, load_run(out)) == ((), run)
    assert list(out.parent.iterdir()) == [out]


def test_a_run_that_fills_the_disk_keeps_its_outcomes_and_resumes(tools, tmp_path):
    cases, out, seen = timers(tools, 8), tmp_path / "run.jsonl", []
    evaluate(cases[:3], model(), out=out)
    room = out.stat().st_size + 200

    with pytest.raises(TercelError, match="free some space") as caught, disk_full_at(room):
        evaluate(cases, model(), out=out, on_outcome=seen.append)
    torn = out.read_bytes()
    with pytest.raises(TercelError, match="free some space"), disk_full_at(room):
        evaluate(cases, model(), out=out, resume=True)

    assert caught.value.code == "E_STORAGE"
    assert not isinstance(caught.value, TercelConfigError)
    assert (len(torn), torn.endswith(b"\n"), out.read_bytes()) == (room, False, torn)
    assert load_run(out).outcomes == tuple(seen)
    assert_resumes_from(3, cases, out)


def test_ctrl_c_keeps_the_outcomes_and_the_run_resumes(tools, tmp_path, ctrl_c):  # noqa: F811
    cases, out = timers(tools, 5), tmp_path / "run.jsonl"

    with pytest.raises(KeyboardInterrupt):
        evaluate(cases, model(lambda number: number == 2 and ctrl_c()), out=out)

    assert_resumes_from(2, cases, out)


def test_a_start_that_fails_spares_the_run_that_is_there(tools, tmp_path):
    cases, out = timers(tools, 2), tmp_path / "run.jsonl"
    run = evaluate(cases, model(), out=out)

    with pytest.raises(BackendError):
        evaluate(cases, ScriptedBackend([]), out=out)

    assert load_run(out) == run


class TestReport:
    @pytest.fixture
    def page(self, make_run, tmp_path):
        make_run([{}, {"verdict": "refusal"}]).save(tmp_path / "run.jsonl")
        (page := tmp_path / "report.html").write_text("old")
        return page

    def report(self, page):
        code = main(["eval", "report", str(page.with_name("run.jsonl")), "--html", str(page)])
        assert {path.name for path in page.parent.iterdir()} == {"run.jsonl", "report.html"}
        return code

    def test_a_full_disk_spares_the_old_one(self, page, capsys):
        with disk_full_at(1000):
            code = self.report(page)

        assert (code, page.read_text()) == (1, "old")
        assert "E_STORAGE" in capsys.readouterr().err

    def test_ctrl_c_spares_the_old_one(self, page, monkeypatch, ctrl_c):  # noqa: F811
        monkeypatch.setattr(os, "fsync", lambda _: ctrl_c())

        assert (self.report(page), page.read_text()) == (130, "old")

    @pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
    def test_a_private_one_stays_private(self, page):
        page.chmod(0o644)

        assert self.report(page) == 0
        assert (page.stat().st_mode & 0o777, "<html" in page.read_text()) == (0o600, True)


def test_the_work_is_in_step_with_the_number_of_cases(tools, tmp_path):
    assert_linear(lambda size: evaluate(timers(tools, size), model(), out=tmp_path / "run"), 5)


def test_shared_tools_are_not_read_again_for_each_case():
    def job(size):
        tools = [Tool(f"f{n}") for n in range(size)]
        list(blanks(as_cases([{"query": f"{n}"} for n in range(size)], tools)))

    assert_linear(job, 20)


def test_the_figures_are_in_step_with_the_number_of_cases(make_run, monkeypatch):
    monkeypatch.setattr("tercel.evals._statistics._RESAMPLES", 10)

    def job(size):
        run = make_run([{"verdict": "refusal", "tags": (f"t{n}",)} for n in range(size)])
        right = replace(run, outcomes=tuple(replace(one, verdict="right") for one in run.outcomes))
        assert len(compare(run, right).fixed) == size
        assert len(run.summary.by_tag) == size

    assert_linear(job, 20)


def test_the_p_value_of_a_large_run_is_exact():
    assert paired_p_value(5000, 5000) == 1
    assert paired_p_value(5098, 4902) == pytest.approx(0.0512, abs=1e-4)
