"""The soak's command works, and its verdict can go either way."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak import Sample, judge


@pytest.mark.slow
def test_the_command_runs_every_errand_and_reports():
    command = [sys.executable, "-m", "benchmarks.soak", "--minutes", "0.02", "--rate", "20"]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert "Resident MiB" in done.stdout and "MiB a minute" in done.stdout, done.stderr
    # So short a run is all warm-up, and may well grow.
    assert done.returncode == ("Not flat" in done.stderr)


@pytest.mark.parametrize(
    ("sample", "grown"),
    [
        (lambda minute: (100 + 10 * min(minute, 2), 9 + minute % 2, 20), []),
        (lambda minute: (100 + minute / 4, 9, 20), ["memory"]),
        (lambda minute: (100, 9 + minute, 20 + minute), ["threads", "open files"]),
    ],
)
def test_only_growth_after_the_warm_up_counts(sample, grown):
    assert judge([Sample(minute, *sample(minute)) for minute in range(11)])[1] == grown
