import os

import pytest

from benchmarks import accuracy, baseline, datasets, harness, learning, speed, verdicts
from tercel import Decision
from tercel.testing import ScriptedBackend
from tests.routing.doubles import Wishful


@pytest.fixture
def model(monkeypatch, tmp_path):
    """A model that never calls, behind both commands, with their files in a scratch folder."""
    backend = ScriptedBackend(lambda prompt: "No.")
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(accuracy, "RUNS", tmp_path / "runs")
    monkeypatch.setattr(verdicts, "path_for", lambda spec, prompt: tmp_path / "verdicts.csv")
    for module in (accuracy, speed):
        monkeypatch.setattr(module, "open_backend", lambda spec: backend)
    for module in (accuracy, baseline):
        monkeypatch.setattr(module, "publishers_prompt", lambda: "Tools: {{ tools }}")
    return backend


def test_the_sides_warm_up_untimed_and_then_take_turns():
    warm_up, *cases = datasets.everyday("tune", ("home",))[:5]
    log = []

    def side(name):
        def decide(case):
            log.append(name.lower() if case is warm_up else name)
            return Decision("answer")

        return speed.Side(decide)

    timings = speed.race({name: side(name) for name in "AB"}, cases, warm_up, 2)

    assert "".join(log) == "abAABBBBAA"
    assert [len(side) for side in timings.values()] == [4, 4]


def test_speed_reports_both_sides(model, capsys):
    speed.main(["--split", "tune", "--size", "3"])

    out = capsys.readouterr().out
    assert out.count("0 of 3") == 2
    assert "Times as fast" in out


def test_accuracy_asks_the_model_once_for_each_side_and_case(model, capsys):
    command = ["everyday", "--split", "tune", "--name", "test", "--size"]

    accuracy.main([*command, "6", "--side", "baseline"])
    accuracy.main([*command, "9"])
    accuracy.main([*command, "3"])
    capsys.readouterr()
    accuracy.main([*command, "9"])

    assert len(model.prompts) == 2 * 9
    assert capsys.readouterr().out.count("/9 ") == 2


def test_a_benchmark_sees_the_models_and_nothing_else_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path))
    for name in ("models", "prefixes"):
        (tmp_path / name / "kept").mkdir(parents=True)

    with harness.only_models_cached():
        seen = [path.parent.name for path in harness.cache_dir().glob("*/kept")]

    assert seen == ["models"]
    assert os.environ["TERCEL_CACHE"] == str(tmp_path)
    assert len(list(tmp_path.glob("*/kept"))) == 2


def test_learning_reports_both_sides_and_its_time(monkeypatch, capsys):
    monkeypatch.setattr(learning, "open_backend", lambda spec: Wishful("[]"))

    learning.main(["--each", "1", "--size", "4"])

    out = capsys.readouterr().out
    assert "Learning from 10 cases" in out
    assert out.count(" of 4 ") == 2
