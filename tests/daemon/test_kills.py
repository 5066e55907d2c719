"""A daemon's turn is interrupted at every point, and resumed: see `benchmarks/kills.py`."""

import os

import pytest

from tests.workflow.test_kills import summary

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="each life is a fork")


@pytest.mark.servers
@pytest.mark.parametrize("way", ["daemon-sqlite", "daemon-postgres"])
def test_no_effect_happens_twice_and_the_history_shows_each(python, postgres_url, way):
    points, struck, wrong, output = summary(
        python, way, "--every-fault", "--postgres", postgres_url
    )

    assert wrong == 0, output
    assert struck > points * 3 > 60


@pytest.mark.slow
def test_a_turn_outlives_some_kills(python):
    _, struck, wrong, output = summary(python, "daemon-sqlite", "--kills=8", "--jobs=2")

    assert (wrong, struck >= 8) == (0, True), output


@pytest.mark.slow
def test_the_check_fails_without_the_record(python):
    setup = "kills.Turns.save = lambda *_: None"

    assert "happened twice" in summary(python, "daemon-sqlite", "--kills=8", setup=setup)[-1]
