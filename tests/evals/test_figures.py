import random

import pytest

from tercel import TercelConfigError
from tercel.evals import calibrate, compare

RIGHT, WRONG, REFUSAL, ERROR = (
    {"verdict": verdict} for verdict in ("right", "wrong_call", "refusal", "error")
)


def test_shares_have_wilsons_interval(make_run):
    right = make_run([RIGHT] * 81 + [WRONG] * 182).summary.right

    assert (right.count, right.total) == (81, 263)
    assert (right.low, right.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_a_perfect_score_on_few_cases_still_has_a_wide_interval(make_run):
    summary = make_run([RIGHT] * 5).summary

    assert summary.right.low < 0.6 < summary.right.high == 1
    assert summary.wrong_calls.low == 0 < 0.4 < summary.wrong_calls.high


def test_verdicts_are_counted_overall_and_in_groups(make_run):
    rows = [RIGHT | {"tags": ("a",)}, WRONG | {"tags": ("a",)}, REFUSAL, ERROR, {"needs": ""}]

    summary = make_run(rows).summary

    parts = (summary.right, summary.wrong_calls, summary.refusals, summary.errors)
    assert [part.count for part in parts] == [2, 1, 1, 1]
    assert (summary.when_needed.value, summary.when_none_needed.value) == (0.25, 1)
    assert (summary.by_tool["f"].total, summary.by_tag["a"].value) == (4, 0.5)


def test_confusion_pairs_what_was_expected_with_what_was_called(make_run):
    rows = [
        WRONG,
        WRONG | {"needs": "h f", "called": "g h"},
        WRONG | {"needs": ""},
        WRONG | {"called": "f"},
        REFUSAL,
    ]

    confusion = [(one.expected, one.called, one.count) for one in make_run(rows).summary.confusion]

    assert confusion == [("f", "g", 2), (None, "g", 1), ("f", None, 1)]


def test_times_and_tokens_leave_out_decisions_that_failed(make_run):
    summary = make_run([{"ms": ms} for ms in range(100, 201)] + [ERROR] * 50).summary

    times = summary.latency_ms
    assert [times[name].value for name in ("mean", "p50", "p90")] == [150, 150, 190]
    assert 140 < times["mean"].low < 150 < times["mean"].high < 160
    assert summary.tokens["completion"].value == 8


def test_a_run_of_errors_alone_has_no_times(make_run):
    summary = make_run([ERROR]).summary

    assert (summary.latency_ms, summary.tokens, summary.calibration_error) == ({}, {}, None)


def test_calibration_error_is_the_mean_gap_between_confidence_and_accuracy(make_run):
    sure = [RIGHT | {"confidence": 1.0}] * 6 + [WRONG | {"confidence": 1.0}] * 4
    unsure = [RIGHT | {"confidence": 0.25}] * 15 + [WRONG | {"confidence": 0.25}] * 15

    summary = make_run([*sure, *unsure, RIGHT]).summary

    assert summary.calibration_error.value == pytest.approx((10 * 0.4 + 30 * 0.25) / 40)
    assert [(b.confidence, b.right.value) for b in summary.reliability] == [(0.25, 0.5), (1, 0.6)]


def test_a_comparison_tests_the_cases_that_changed(make_run):
    before = make_run([WRONG] * 9 + [RIGHT] * 21 + [RIGHT] * 3)
    after = make_run([{"ms": 50}] * 9 + [REFUSAL | {"ms": 50}] + [{"ms": 50}] * 20)

    result = compare(before, after)

    assert (result.cases, result.unpaired, len(result.fixed), result.broken) == (30, 3, 9, ("c9",))
    assert result.right.difference.value == pytest.approx(8 / 30)
    assert 0 < result.right.difference.low < 8 / 30 < result.right.difference.high
    assert result.right.p_value == pytest.approx(2 * (1 + 10) / 2**10)
    assert result.speedup.value == 2


def test_a_run_does_not_differ_from_itself(make_run):
    run = make_run([RIGHT, WRONG])

    right = compare(run, run).right

    assert (right.difference.value, right.p_value) == (0, 1)
    assert right.difference.low < 0 < right.difference.high


def test_runs_of_different_cases_cannot_be_compared(make_run):
    with pytest.raises(TercelConfigError, match="no case in common"):
        compare(make_run([RIGHT]), make_run([{"key": "other"}]))


def test_the_threshold_falls_between_wrong_calls_and_right_ones(make_run):
    doubtful = [WRONG | {"confidence": 0.3}] * 10 + [WRONG | {"needs": "", "confidence": 0.4}] * 10

    result = calibrate(make_run(doubtful + [RIGHT | {"confidence": 0.8}] * 20))

    assert result.min_confidence == 0.6
    assert (result.right.before.count, result.right.after.count) == (20, 30)
    assert (result.wrong_calls.after.count, result.refusals.after.count) == (0, 10)
    assert result.gain.low > 0


def test_a_dearer_wrong_call_raises_the_threshold(make_run):
    mixed = [RIGHT | {"confidence": 0.5}] * 12 + [WRONG | {"confidence": 0.5}] * 6
    run = make_run(mixed + [RIGHT | {"confidence": 0.9}] * 10)

    assert calibrate(run).min_confidence < 0.5 < calibrate(run, wrong_call_cost=5).min_confidence


def test_the_current_threshold_stays_unless_another_is_better(make_run):
    run = make_run([RIGHT | {"confidence": 0.9}, WRONG | {"confidence": 0.1}] * 10)

    result = calibrate(run, current=0.2)

    assert (result.min_confidence, result.gain.value) == (0.2, 0)


def test_confidence_that_is_only_noise_shows_no_gain_on_average(make_run):
    gains = []
    for seed in range(20):
        dice = random.Random(seed)
        rows = [dice.choice([RIGHT, WRONG]) | {"confidence": dice.random()} for _ in range(40)]
        gains.append(calibrate(make_run(rows), current=0.5).gain.value)

    # Scored on the cases that chose it, the threshold would gain about 0.09 here.
    assert sum(gains) / len(gains) < 0.05


@pytest.mark.parametrize(
    ("settings", "cause"), [({"min_confidence": 0.2}, "withheld"), ({}, "nothing to calibrate")]
)
def test_a_run_that_cannot_be_calibrated_says_why(make_run, settings, cause):
    with pytest.raises(TercelConfigError, match=cause):
        calibrate(make_run([RIGHT], **settings))
