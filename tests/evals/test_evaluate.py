import json
from dataclasses import replace

import pytest

from tercel import BackendError, Limits, Router, TercelConfigError
from tercel.evals import as_cases, evaluate, load_run
from tercel.testing import ScriptedBackend


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def timers(tools, *minutes):
    rows = [{"query": f"{n} minutes", "calls": [call("set_timer", minutes=n)]} for n in minutes]
    return as_cases(rows, tools)


def says(*minutes):
    return ScriptedBackend([f"[set_timer(minutes={n})]" for n in minutes])


def verdicts(run):
    return [outcome.verdict for outcome in run.outcomes]


def test_each_case_gets_its_verdict(tools):
    model = ScriptedBackend(["[set_timer(minutes=1)]", "[set_timer(minutes=9)]", "No.", "[nap()]"])

    run = evaluate(timers(tools, 1, 2, 3, 4), Router(model, max_repairs=0))

    assert verdicts(run) == ["right", "wrong_call", "refusal", "error"]
    assert run.failures[0].calls == (call("set_timer", minutes=9),)
    assert run.failures[2].reason.startswith("E_UNKNOWN_TOOL")


def test_a_case_that_is_too_large_does_not_stop_the_run(tools):
    router = Router(says(1), limits=Limits(max_request_bytes=10))

    assert verdicts(evaluate(timers(tools, 12345, 1), router)) == ["error", "right"]


@pytest.mark.parametrize("run_tools", [False, True])
def test_tools_run_only_when_asked_and_only_for_right_calls(tools, tmp_path, run_tools):
    wanted, stray = str(tmp_path / "wanted"), str(tmp_path / "stray")
    cases = as_cases([{"query": "Save", "calls": [call("save_note", path=wanted)]}] * 2, tools)
    model = ScriptedBackend([f"[save_note(path={path!r})]" for path in (wanted, stray)])

    run = evaluate(cases, model, run_tools=run_tools)

    assert [path.name for path in tmp_path.iterdir()] == (["wanted"] if run_tools else [])
    assert run.outcomes[0].results == (("saved",) if run_tools else ())


def test_a_tool_that_fails_makes_its_case_an_error(tools):
    (outcome,) = evaluate(timers(tools, 999), says(999), run_tools=True).outcomes

    assert outcome.verdict == "error"
    assert "that is too long" in outcome.reason


def test_a_run_comes_back_from_its_file_unchanged(tools, tmp_path):
    history = [{"role": "user", "content": "Привет \ud83d\u2028"}]
    cases = as_cases([{"query": "Hi", "history": history, "tags": ["a"]}], tools)
    out = tmp_path / "new" / "run.jsonl"

    run = evaluate(cases, says(1), out=out)

    assert load_run(out) == run
    assert list(out.parent.iterdir()) == [out]


def test_a_run_that_was_stopped_goes_on_where_it_was(tools, tmp_path):
    cases, out = timers(tools, 1, 2, 3, 4), tmp_path / "run.jsonl"
    with pytest.raises(BackendError):
        evaluate(cases, says(1, 9), out=out)
    with out.open("ab") as file:
        file.write(b'{"id": "3", "query": "\xe2\x82')
    seen = []

    run = evaluate(cases, says(3, 4), out=out, resume=True, on_outcome=seen.append)

    assert verdicts(run) == ["right", "wrong_call", "right", "right"]
    assert tuple(seen) == run.outcomes == load_run(out).outcomes


def test_resuming_runs_only_the_new_cases_wherever_they_stand(tools, tmp_path):
    out = tmp_path / "run.jsonl"
    evaluate(timers(tools, 1, 2, 3), says(1, 2, 3), out=out)

    run = evaluate(timers(tools, 7, 2, 1, 1), says(7, 9), out=out, resume=True)

    assert verdicts(run) == ["right", "right", "right", "wrong_call"]
    assert [outcome.id for outcome in run.outcomes] == ["1", "2", "3", "4"]


def test_resuming_runs_a_case_again_if_a_tool_was_reworded(tools, tmp_path):
    out = tmp_path / "run.jsonl"
    evaluate(timers(tools, 1), says(9), out=out)
    reworded = [replace(tool, description="Better.") for tool in tools]

    assert verdicts(evaluate(timers(reworded, 1), says(1), out=out, resume=True)) == ["right"]


@pytest.mark.parametrize("setting", [{"instructions": "Be brief."}, {"min_confidence": 0.99}])
def test_a_run_is_not_resumed_under_other_settings(tools, tmp_path, setting):
    out = tmp_path / "run.jsonl"
    run = evaluate(timers(tools, 1), says(1), out=out)

    with pytest.raises(TercelConfigError, match=f"was run with {next(iter(setting))}"):
        evaluate(timers(tools, 1), Router(says(), **setting), out=out, resume=True)

    assert load_run(out) == run


def test_without_resume_a_run_starts_again(tools, tmp_path):
    out = tmp_path / "run.jsonl"
    evaluate(timers(tools, 1), says(9), out=out)

    evaluate(timers(tools, 1), says(1), out=out)

    assert verdicts(load_run(out)) == ["right"]


def test_a_file_that_is_no_run_is_never_replaced(tools, tmp_path):
    out = tmp_path / "cases.jsonl"
    out.write_text('{"query": "Hi"}\n')

    with pytest.raises(TercelConfigError, match="will not be replaced"):
        evaluate(timers(tools, 1), says(1), out=out)

    assert out.read_text() == '{"query": "Hi"}\n'


def test_two_evaluations_cannot_write_one_file(tools, tmp_path):
    out = tmp_path / "run.jsonl"

    with pytest.raises(TercelConfigError, match="another evaluation"):
        evaluate(
            timers(tools, 1),
            says(1),
            out=out,
            on_outcome=lambda _: evaluate(timers(tools, 1), says(1), out=out),
        )


@pytest.mark.parametrize(
    ("line", "change", "cause"),
    [
        (0, {"version": 2}, "of version 2"),
        (0, {"format": "other"}, "not a run file"),
        (0, {"cases": None}, "header is damaged"),
        (1, {"verdict": "fine"}, "line 2: this is not an outcome"),
        (1, {"calls": [{}]}, "line 2: this is not an outcome"),
    ],
)
def test_a_run_file_that_cannot_be_read_says_why(tools, tmp_path, line, change, cause):
    out = tmp_path / "run.jsonl"
    evaluate(timers(tools, 1), says(1), out=out)
    records = [json.loads(text) for text in out.read_text().splitlines()]
    records[line] |= change
    out.write_text("".join(f"{json.dumps(record)}\n" for record in records))

    with pytest.raises(TercelConfigError, match=cause):
        load_run(out)
