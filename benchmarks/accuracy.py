"""How often tercel and the baseline are right. Interrupt it at will: it goes on where it was."""

from __future__ import annotations

import argparse
import hashlib
import itertools
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tercel
from benchmarks import datasets, harness, verdicts
from benchmarks.baseline import BASELINE_MODEL, baseline_for, publishers_prompt
from benchmarks.slots import with_slots
from tercel import Router
from tercel.backends import open_backend
from tercel.evals import Case, Outcome, evaluate, load_run, sample
from tercel.evals._case import digest
from tercel.evals._statistics import calibration_error, share

RUNS = Path(__file__).parent / "runs"
SIZES = {
    "everyday": 72,
    "restraint": 96,
    **dict.fromkeys(datasets.CALL_CATEGORIES, 25),
    "irrelevance": 40,
    "live_simple": 40,
    "tools_5": 20,
    "tools_500": 20,
}
_DECIDING = ("backends", "evals", "models", "routing", "tools")
_HEADER = ("", "tercel", "Wrong calls", "ECE", "Mean s", "Baseline", "Wrong calls")


@dataclass(frozen=True)
class Result:
    """What is known of one row. A side may have fewer verdicts than there are cases."""

    outcomes: Sequence[Outcome]
    baseline: Sequence[str]


def cases_for(row: str, options: argparse.Namespace) -> list[Case]:
    size = options.size or SIZES[row]
    if row in ("everyday", "restraint"):
        everything = getattr(datasets, row)(options.split)
        drawn = {case.id for case in sample(everything, size, seed=options.seed)}
        return [case for case in everything if case.id in drawn]  # Tool sets stay together.
    data = harness.require_data(options.data)
    if row.startswith("tools_"):
        tools = int(row.removeprefix("tools_"))
        cases = datasets.among_many(data, options.split, SIZES[row], options.seed, tools=tools)
        return cases[:size]
    return datasets.bfcl(data, row, options.split, options.seed)[:size]


def run_tercel(row: str, cases: Sequence[Case], router: Router, path: Path) -> None:
    count = itertools.count(1)

    def show(outcome: Outcome) -> None:
        harness.note(f"tercel {row} {next(count)}/{len(cases)}: {outcome.verdict}")

    evaluate(cases, router, out=path, resume=True, on_outcome=show)


def run_baseline(row: str, cases: Sequence[Case], kept: verdicts.Verdicts, slots: int) -> None:
    due = [case for case in cases if not kept.get(case)]
    pool = ThreadPoolExecutor(slots)
    try:
        for number, record in enumerate(pool.map(kept.run, due), len(cases) - len(due) + 1):
            harness.note(f"baseline {row} {number}/{len(cases)}: {record.verdict}")
    finally:
        pool.shutdown(cancel_futures=True)


def report(results: Mapping[str, Result]) -> None:
    groups = {row: [row] for row in results}
    if all(row in results for row in datasets.CALL_CATEGORIES):
        groups["the four kinds of call"] = list(datasets.CALL_CATEGORIES)
    if len(distinct := [row for row in results if not row.startswith("tools_")]) > 1:
        groups["all but tools_*"] = distinct
    rows = [_row(name, [results[row] for row in group]) for name, group in groups.items()]
    harness.print_table(_HEADER, rows)


def _row(name: str, results: Sequence[Result]) -> list[str]:
    outcomes = [outcome for result in results for outcome in result.outcomes]
    rated = [(one.confidence, one.is_right) for one in outcomes if one.confidence is not None]
    times_ms = [one.usage.latency_ms for one in outcomes if one.kind]
    return [
        name,
        *_counts([outcome.verdict for outcome in outcomes]),
        f"{calibration_error(rated).value:.3f} of {len(rated)}" if rated else "",
        f"{statistics.fmean(times_ms) / 1000:.2f}" if times_ms else "",
        *_counts([verdict for result in results for verdict in result.baseline]),
    ]


def _counts(found: Sequence[str]) -> tuple[str, str]:
    if not found:
        return "", ""
    right, wrong = (share(found.count(kind), len(found)) for kind in ("right", "wrong_call"))
    return (
        f"{right.count}/{right.total} {harness.percent(right)}",
        f"{wrong.count} ({wrong.value:.0%})",
    )


def _router_digest() -> str:
    """Names the source that decides and scores, so that a change to it starts a new run."""
    package = Path(tercel.__file__).parent
    found = [*package.glob("*.py"), *(f for part in _DECIDING for f in (package / part).rglob("*"))]
    files = sorted(f for f in found if f.is_file() and "__pycache__" not in f.parts)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def _saved(path: Path, cases: Sequence[Case]) -> list[Outcome]:
    saved = load_run(path).outcomes if path.exists() else ()
    keys = {case.id: case.key for case in cases}
    return [one for one in saved if one.id in keys and one.key.startswith(keys[one.id])]


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    harness.add_bfcl(parser)
    harness.add_split(parser)
    parser.add_argument("--baseline", default=BASELINE_MODEL, help="the baseline's model")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(SIZES)}")
    parser.add_argument(
        "--side",
        choices=("both", "tercel", "baseline", "none"),
        default="both",
        help="who runs; what is saved of the other is shown all the same",
    )
    parser.add_argument(
        "--name", help="the folder in runs/, by default named for the router's code"
    )
    parser.add_argument(
        "--slots", type=int, default=1, help="with --side baseline, requests to run together"
    )
    options = parser.parse_args(argv)
    if options.slots > 1 and options.side != "baseline":
        parser.error("--slots needs --side baseline")
    if unknown := set(options.rows) - set(SIZES):
        parser.error(f"there is no row {min(unknown)}")
    folder = RUNS / (options.name or f"router-{_router_digest()}.model-{digest(options.model)[:6]}")
    rows = {row: cases_for(row, options) for row in options.rows or SIZES}
    harness.note(f"tercel's outcomes are in {folder}")

    results = {}
    spec, slots = options.baseline, options.slots
    engine = with_slots(spec, slots) if slots > 1 else open_backend(spec)
    with harness.only_models_cached(), engine as backend:
        router = Router(open_backend(options.model))
        file = verdicts.path_for(spec, publishers_prompt())
        kept = verdicts.Verdicts(file, baseline_for(spec, backend))
        for row, cases in rows.items():
            path = folder / f"{row}.{options.split}.seed-{options.seed}.jsonl"
            # Resuming a small sample would drop the rest of a larger one from the file.
            if options.side in ("both", "tercel") and len(_saved(path, cases)) < len(cases):
                run_tercel(row, cases, router, path)
            # 500 tools are many times more than the baseline's context window holds.
            theirs = [] if row == "tools_500" else cases
            if options.side in ("both", "baseline"):
                run_baseline(row, theirs, kept, slots)
            known = [record.verdict for case in theirs if (record := kept.get(case))]
            results[row] = Result(_saved(path, cases), known)
    print(f"{options.model}, the {options.split} half, seed {options.seed}\n")
    report(results)


if __name__ == "__main__":
    harness.run(main)
