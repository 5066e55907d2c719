"""Run jobs of several steps on working apps, and count those that are done."""

from __future__ import annotations

import argparse
import hashlib
import secrets
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from benchmarks import harness
from benchmarks.baseline import ServerPeer
from benchmarks.jobs import calendar, desk, git, guesthouse, memory, servers
from benchmarks.jobs.peer import Decide, PlainLoop
from benchmarks.remembered import RememberedBackend
from tercel._machine import usable_cpus
from tercel.backends import open_backend
from tercel.evals import Job, Outcome, Run, evaluate_jobs, load_jobs
from tercel.evals._evaluate import complete
from tercel.evals._jobs import attempts
from tercel.evals._statistics import ratio_of_means
from tercel.models import fetch_model
from tests.backends.servers import llama_server

FOLDER = Path(__file__).parent
RUNS = FOLDER.parent / "runs"
MAX_STEPS = 8
APPS = {
    "git": git.open_app,
    "desk": desk.open_app,
    "files": partial(servers.open_files, servers.FEW_TOOLS),
    "calendar": calendar.open_app,
    "guesthouse": guesthouse.open_app,
    "memory": memory.open_app,
    "mcp-files": servers.open_files,
    "mcp-git": servers.open_repository,
}

_PEER = "llama-server"
_PEER_CONTEXT_TOKENS = 8192


def run_plainly(
    jobs: Sequence[Job],
    decider: Callable[[], Decide],
    *,
    out: Path | None = None,
    resume: bool = False,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
) -> Run:
    """`evaluate_jobs`, with the plain loop in the place of the agent."""
    pending = attempts(jobs, lambda app: PlainLoop(decider(), MAX_STEPS, app))
    return complete(Run(_PEER, ()), pending, decider, out, resume, on_outcome)


def _start_peer(model: str, stack: ExitStack) -> Decide:
    home, key = Path(stack.enter_context(tempfile.TemporaryDirectory())), secrets.token_hex()
    program, threads = servers.find_program(_PEER), len(usable_cpus())
    server = llama_server(program, fetch_model(model), home, key, threads, _PEER_CONTEXT_TOKENS)
    return ServerPeer(stack.enter_context(server), key).decide


def _folder(options: argparse.Namespace) -> Path:
    """Named for the model and the source, so that a change to either starts afresh."""
    source = hashlib.sha256(options.model.encode())
    for file in sorted([*(harness.ROOT / "src/tercel").rglob("*"), *FOLDER.glob("*.py")]):
        if file.suffix in (".py", ".json", ".toml"):
            source.update(file.read_bytes())
    return (
        RUNS / f"jobs-{options.name or source.hexdigest()[:8]}{'-remembered' * options.remembered}"
    )


def _progress(side: str, total: int, shows_faults: bool) -> Callable[[Outcome], None]:
    numbers = iter(range(1, total + 1))

    def show(outcome: Outcome) -> None:
        seconds, verdict = outcome.usage.latency_ms / 1000, outcome.verdict.replace("_", " ")
        harness.note(f"{side} {next(numbers)}/{total} {outcome.id}: {verdict}, {seconds:.1f} s")
        if shows_faults and not outcome.is_right:
            for name, text in (*outcome.transcript, ("fault", outcome.reason)):
                harness.note(f"    {name:<9}{' '.join(text.split())}")

    return show


def report(runs: Mapping[tuple[str, str], Sequence[Outcome]], is_timed: bool) -> None:
    """`runs` has the outcomes of each app and side."""
    sides = dict.fromkeys(side for _, side in runs)
    whole = {side: [one for key in runs if key[1] == side for one in runs[key]] for side in sides}
    totals = {("all", side): whole[side] for side in sides if len(runs) > len(sides)}
    rows = []
    for (app, side), outcomes in {**runs, **totals}.items():
        flags = [flag for one in outcomes for flag in one.flags]
        counts = (str(flags.count(flag)) for flag in ("unasked", "false_claim", "asked"))
        done = f"{sum(one.is_right for one in outcomes)} of {len(outcomes)}"
        seconds = statistics.fmean(one.usage.latency_ms / 1000 for one in outcomes)
        rows.append([app, side, done, *counts, f"{seconds:.1f}" if is_timed else ""])
    harness.print_table(
        ("", "", "Done", "Unasked effects", "False claims", "Asked", "Mean s"), rows
    )
    for side in sides:
        if outcomes := runs.get(("memory", side)):
            lost = sum("removed, unasked" in o.reason or "not added" in o.reason for o in outcomes)
            print(f"{side} lost a fact, or did not store it whole, in {lost} of {len(outcomes)}.")
    if _PEER in whole:
        pairs = list(zip(whole[_PEER], whole["tercel"], strict=True))
        # Giving up is quick, so failed jobs alone could make a side look fast.
        both = [pair for pair in pairs if all(one.is_right for one in pair)]
        for name, chosen in (("all jobs", pairs), (f"the {len(both)} that both did", both)):
            if chosen:
                ratio = ratio_of_means(
                    [(a.usage.latency_ms, b.usage.latency_ms) for a, b in chosen]
                )
                interval = f"{ratio.low:.2f} to {ratio.high:.2f}"
                print(f"On {name}, tercel is {ratio.value:.2f} times as fast ({interval}).")


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    harness.add_split(parser)
    parser.add_argument("apps", nargs="*", metavar="APP", help=f"any of {', '.join(APPS)}")
    parser.add_argument("--only", nargs="+", metavar="ID", help="run these jobs, and save nothing")
    parser.add_argument("--name", help="the folder of runs to go on with, whatever has changed")
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--remembered", action="store_true", help="reuse the model's replies")
    timing.add_argument("--peer", action="store_true", help="run a plain loop on llama-server too")
    options = parser.parse_args(argv)

    files = {app: FOLDER / f"{app}.{options.split}.jsonl" for app in options.apps or APPS}
    if absent := [app for app in options.apps if not files[app].exists()]:
        parser.error(f"{absent[0]} has no jobs in the {options.split} split")
    rows = {app: harness.read_jsonl(file) for app, file in files.items() if file.exists()}
    ids = {row["id"] for listed in rows.values() for row in listed}
    if unknown := set(options.only or ()) - ids:
        parser.error(f"there is no job {min(unknown)} in the {options.split} split")
    wanted = set(options.only or ids)
    chosen = {
        app: [row for row in rows[app] if row["id"] in wanted][: options.size] for app in rows
    }
    jobs = {app: load_jobs(listed, APPS[app]) for app, listed in chosen.items() if listed}

    folder, runs = None if options.only or options.size else _folder(options), {}
    with ExitStack() as stack:
        if options.peer:
            servers.find_program(_PEER)
            stack.enter_context(harness.only_models_cached())
        model = (RememberedBackend if options.remembered else open_backend)(options.model)
        sides = {
            "tercel": partial(evaluate_jobs, model=stack.enter_context(model), max_steps=MAX_STEPS)
        }
        if options.peer:
            decider = cache(partial(_start_peer, options.model, stack))
            sides[_PEER] = partial(run_plainly, decider=decider)
        for app, listed in jobs.items():
            for side, run in sides.items():
                out = folder and folder / f"{app}.{options.split}.{side}.jsonl"
                show = _progress(side, len(listed), options.split == "tune")
                runs[app, side] = run(listed, out=out, resume=bool(out), on_outcome=show).outcomes
    report(runs, is_timed=not options.remembered)
    if folder:
        harness.note(f"The runs are in {folder}")


if __name__ == "__main__":
    harness.run(main)
