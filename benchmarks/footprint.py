"""What tercel costs a fresh process: the time of a second `tercel run`, and peak memory."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from time import perf_counter

from benchmarks import harness
from tercel import TercelError

_RUN = ("run", "Convert 26.2 miles to km", "--tools", "examples/demo_tools.py")


def run(python: str, **environment: str) -> tuple[float, int]:
    """The seconds and the peak resident bytes of one `tercel run`."""
    started = perf_counter()
    process = subprocess.Popen(
        [python, "-m", "tercel", *_RUN],
        cwd=harness.ROOT,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        text=True,
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or "42.16" not in printed:
        raise TercelError(f"the measured run failed, and printed {printed!r}.")
    return perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--also", action="append", default=[], help="another model")
    parser.add_argument("--peer", nargs=2, metavar=("PYTHON", "SPEC"), help="another release")
    parser.add_argument("--first-run", action="store_true", help="also from an empty cache")
    options = parser.parse_args(argv)
    sides = {spec: (sys.executable, spec) for spec in (options.model, *options.also)}
    if options.peer:
        sides["The other release"] = tuple(options.peer)
    with harness.only_models_cached():
        rounds = [
            [run(python, TERCEL_MODEL=spec) for python, spec in sides.values()]
            for _ in range((options.size or 3) + 1)
        ]
    # The first round fills the prefix cache.
    seconds = [statistics.median(s for s, _ in runs[1:]) for runs in zip(*rounds, strict=True)]
    peaks = [max(peak for _, peak in runs) for runs in zip(*rounds, strict=True)]
    rows = [
        [name, f"{time:.1f}", f"{time / seconds[-1]:.2f}", f"{peak / 1e9:.2f}"]
        for name, time, peak in zip(sides, seconds, peaks, strict=True)
    ]
    harness.print_table(("A second run", "Median s", "Share of the last row's", "Peak GB"), rows)
    if options.first_run:
        with harness.empty_cache() as empty:
            time, peak = run(sys.executable, TERCEL_MODEL=options.model, TERCEL_CACHE=empty)
        print(f"A first run, with its download and conversion: {time:.0f} s, {peak / 1e9:.2f} GB.")


if __name__ == "__main__":
    harness.run(main)
