"""A turn is interrupted at every point, by every kind of fault, and resumed: see the benchmark."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="each life is a fork")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PROGRAM = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import kills
    {}
    kills.main(sys.argv[2:])
"""


def summary(python, *arguments, setup=""):
    output = python(PROGRAM.format(setup), BENCHMARKS, *arguments).stdout
    found = re.search(r"(\d+) points, \d+ turns, (\d+) faults, (\d+) wrong", output)
    return (*map(int, found.groups()), output)


@pytest.mark.parametrize(
    ("way", "faults"),
    [
        ("workflow", "--every-point"),
        pytest.param("paused-run", "--every-fault", marks=pytest.mark.servers),
        pytest.param("workflow", "--every-fault", marks=pytest.mark.servers),
        pytest.param("durable", "--every-point", marks=pytest.mark.servers),
    ],
)
@pytest.mark.slow
def test_no_effect_happens_twice_and_the_history_shows_each(python, way, faults):
    points, struck, wrong, output = summary(python, way, faults)

    assert wrong == 0, output
    assert struck > points * 0.8 > 20


@pytest.mark.slow
def test_a_durable_run_outlives_some_kills(python):
    _, struck, wrong, output = summary(python, "durable", "--kills=4", "--jobs=2")

    assert (wrong, struck >= 4) == (0, True), output


@pytest.mark.slow
def test_the_check_fails_without_the_record(python):
    setup = "kills.Journal.write = lambda *_: None"

    assert "happened twice" in summary(python, "paused-run", "--kills=8", setup=setup)[-1]
