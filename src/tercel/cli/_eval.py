"""`tercel eval`: how often a model makes the right calls."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from tercel import evals
from tercel._settings import cache_dir
from tercel.backends import open_backend
from tercel.cli._command import JsonFlag, add_command
from tercel.cli._daemon import DaemonOptions
from tercel.cli._eval_report import ReportOptions, show_report
from tercel.cli._options import RouterOptions, ToolFiles, load_registry, why_not_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.evals import Case, Outcome, Run, check_cost, digest
from tercel.routing import SIDE_EFFECT_BAR, Router

if TYPE_CHECKING:
    from tercel.evals import RemoteRouter


@dataclass(frozen=True)
class SaveOptions:
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Keep the run here, not in the cache."),
    ] = None
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the outcomes that this command already has.")
    ] = False


@dataclass(frozen=True)
class RunOptions(SaveOptions):
    size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Run a sample of N cases; for BFCL, N a category."),
    ] = None
    seed: Annotated[int, typer.Option(metavar="N", help="Draw another sample.")] = 0
    against: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Run this model too, and compare.")
    ] = None
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Withhold no call, and fit min_confidence.")
    ] = False
    wrong_call_cost: Annotated[
        float,
        typer.Option(
            metavar="COST",
            help="For --calibrate: a right case scores 1, a refusal 0, a wrong call minus this.",
        ),
    ] = 1.0


def run_cases(
    *,
    terminal: Terminal,
    file: Annotated[Path, typer.Argument(metavar="CASES", help="A JSON Lines or CSV file.")],
    tools: ToolFiles = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoding of CASES, such as cp1251.")
    ] = None,
    run_tools: Annotated[
        bool, typer.Option("--run-tools", help="Run the right calls, and count those that fail.")
    ] = False,
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    reporting: ReportOptions,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate your own cases."""
    reporting.check(file, running.out, *(tools or ()))
    cases = evals.load_cases(file, load_registry(tools) if tools else None, encoding=encoding)
    if running.size:
        cases = evals.sample(cases, running.size, seed=running.seed)
    if run_tools:
        _require_runnable(cases)
    source = [str(path.resolve()) for path in (file, *(tools or ()))]
    _evaluate(terminal, cases, source, options, remote, running, reporting, run_tools)


def run_jobs(
    *,
    terminal: Terminal,
    file: Annotated[Path, typer.Argument(metavar="JOBS", help="A JSON Lines file.")],
    tools: Annotated[
        Path, typer.Option("--tools", "-t", metavar="FILE", help="The app, as a .py file.")
    ],
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="The most steps in a turn.")] = 8,
    options: RouterOptions,
    saving: SaveOptions,
    reporting: ReportOptions,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate jobs of several steps. The tools really run, so give them data to spare."""
    reporting.check(file, saving.out, tools)
    jobs = evals.load_jobs(file, tools)
    with open_backend(options.model) as model, _Progress(terminal, len(jobs)) as progress:
        name = digest([str(file.resolve()), str(tools.resolve()), model.name, repr(options), steps])
        path = saving.out or _runs_folder() / f"{name}.jsonl"
        settings = vars(options) | {"model": model, "max_steps": steps, "resume": saving.resume}
        run = evals.evaluate_jobs(jobs, out=path, on_outcome=progress.add, **settings)
    show_report(terminal, reporting, path, run)


def run_bfcl(
    *,
    terminal: Terminal,
    data: Annotated[
        Path, typer.Option(metavar="PATH", help="The bfcl-eval wheel, or a folder of its data.")
    ],
    category: Annotated[
        list[str] | None,
        typer.Option(
            "--category",
            "-c",
            metavar="NAME",
            help=f"Any of {', '.join(evals.BFCL_CATEGORIES)}. "
            "May be repeated; by default the first six.",
        ),
    ] = None,
    split: Annotated[
        Literal["tune", "report", "reserve", "all"], typer.Option(help="Which cases, by their id.")
    ] = "report",
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    reporting: ReportOptions,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate on the Berkeley Function Calling Leaderboard.

    Its data is the work of the Gorilla project at UC Berkeley, under the Apache License 2.0.
    """
    reporting.check(data, running.out)
    names = list(dict.fromkeys(category or evals.BFCL_CATEGORIES[:6]))
    cases = [
        case
        for name in names
        for case in evals.load_bfcl(data, name, split=split, size=running.size, seed=running.seed)
    ]
    _evaluate(terminal, cases, [*names, split], options, remote, running, reporting)


def report(
    *,
    terminal: Terminal,
    file: Annotated[Path, typer.Argument(metavar="RUN", help="A run file, finished or not.")],
    reporting: ReportOptions,
    as_json: JsonFlag = False,
) -> None:
    """Show a saved run."""
    reporting.check(file)
    show_report(terminal, reporting, file, evals.load_run(file))


def compare(
    *,
    terminal: Terminal,
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A run file.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="Another, on the same cases.")],
    reporting: ReportOptions,
    as_json: JsonFlag = False,
) -> None:
    """Show a saved run, and how it differs from an earlier one."""
    reporting.check(before, after)
    show_report(terminal, reporting, after, evals.load_run(after), against=evals.load_run(before))


def _require_runnable(cases: Sequence[Case]) -> None:
    for case in cases:
        needed = {call["name"] for call in case.label.calls}
        for tool in case.tools:
            if tool.name in needed and (reason := why_not_runnable(tool)):
                raise TercelConfigError(reason, hint="leave out --run-tools.")


def _evaluate(
    terminal: Terminal,
    cases: Sequence[Case],
    source: list[str],
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    reporting: ReportOptions,
    run_tools: bool = False,
) -> None:
    check_cost(running.wrong_call_cost)

    def run_with(router: Router | RemoteRouter, out: Path | None) -> tuple[Path, Run]:
        model = router.backend.name if isinstance(router, Router) else f"daemon {router.model}"
        name = digest([source, model, repr(options), running.calibrate, running.seed])
        path = out or _runs_folder() / f"{name}.jsonl"
        engine = router.backend if isinstance(router, Router) else nullcontext()
        with _Progress(terminal, len(cases)) as progress, engine:
            return path, evals.evaluate(
                cases,
                router,
                out=path,
                resume=running.resume,
                run_tools=run_tools,
                on_outcome=progress.add,
            )

    if remote.is_wanted:
        from tercel.evals import RemoteRouter

        remote.check(options, against=running.against, calibrate=running.calibrate)
        with remote.connect() as client:
            path, run = run_with(RemoteRouter(client, options.instructions), running.out)
        show_report(terminal, reporting, path, run)
        return
    if running.calibrate and options.fallback is not None:
        raise TercelConfigError("--calibrate fits the threshold of a router with no fallback.")
    usual = SIDE_EFFECT_BAR if options.min_confidence is None else options.min_confidence
    chosen = replace(options, min_confidence=0) if running.calibrate else options
    router = chosen.router()
    rival = None if running.against is None else replace(chosen, model=running.against).router()
    path, run = run_with(router, running.out)
    against = calibration = None
    if rival:
        _, against = run_with(rival, path.with_suffix(f".against{path.suffix}"))
    if running.calibrate:
        cost = running.wrong_call_cost
        calibration = evals.calibrate(run, current=usual, wrong_call_cost=cost)
    show_report(terminal, reporting, path, run, against, calibration)


def _runs_folder() -> Path:
    folder = cache_dir() / "evals"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(folder.stat().st_mode & 0o700)
    if not os.access(folder, os.W_OK):
        raise TercelConfigError(
            f"the run cannot be kept in {folder}, which cannot be written to.",
            hint="add --out FILE, or set TERCEL_CACHE.",
        )
    return folder


class _Progress:
    """Shows how far a run is, and how to go on if it stops part-way."""

    def __init__(self, terminal: Terminal, total: int) -> None:
        self._terminal = terminal
        self._total = total
        self._done = self._right = 0
        self._spent_ms = 0.0
        self._shown_at = -1.0

    def add(self, outcome: Outcome) -> None:
        self._done += 1
        self._right += outcome.is_right
        self._spent_ms += outcome.usage.latency_ms
        if self._done < self._total and time.monotonic() - self._shown_at >= 1:
            self._shown_at = time.monotonic()
            seconds = self._spent_ms / 1000 / self._done * (self._total - self._done)
            left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
            self._terminal.status(
                f"{self._done} of {self._total} cases, {self._right} right, about {left} left"
            )

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure and self._done:
            self._terminal.note(
                f"{self._done} of {self._total} cases are saved; add --resume to go on from there."
            )


class _CasesByDefault(TyperGroup):
    """Reads `tercel eval FILE` as `tercel eval cases FILE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = bool(args) and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if is_named else ["cases", *args])


app = typer.Typer(
    cls=_CasesByDefault,
    help="Measure how often a model makes the right calls.\n\n"
    '"tercel eval CASES --tools FILE.py" is short for "tercel eval cases CASES --tools FILE.py".',
    rich_markup_mode=None,
)
add_command(app, "cases", run_cases)
add_command(app, "jobs", run_jobs)
add_command(app, "bfcl", run_bfcl)
add_command(app, "report", report)
add_command(app, "compare", compare)
