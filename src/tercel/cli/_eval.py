"""`tercel eval`: how often a model makes the right calls."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from tercel import evals
from tercel._settings import cache_dir
from tercel.cli._command import JsonFlag, add_command
from tercel.cli._daemon import DaemonOptions
from tercel.cli._options import RouterOptions, ToolFiles, load_registry, why_not_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.evals import Calibration, Case, Comparison, Outcome, Run, _tables
from tercel.evals._calibrate import check_cost
from tercel.evals._case import digest
from tercel.evals._run import write_whole
from tercel.routing import Router
from tercel.tools._render import cut

if TYPE_CHECKING:
    from tercel.evals._remote import RemoteRouter

_MAX_SHOWN = 10
_MAX_REQUEST_CHARS = 300


@dataclass(frozen=True)
class RunOptions:
    size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Run a sample of N cases; for BFCL, N a category."),
    ] = None
    seed: Annotated[int, typer.Option(metavar="N", help="Draw another sample.")] = 0
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Keep the run here, not in the cache."),
    ] = None
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the outcomes that this command already has.")
    ] = False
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


@dataclass(frozen=True)
class ReportOptions:
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report with charts and failures.")
    ] = None
    fail_under: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Exit 1 if fewer are right: 90% or 0.9, for example."),
    ] = None

    def check(self, *others: Path | None) -> None:
        """Fail now for what would otherwise fail, or overwrite one of `others`, after the run."""
        self.least_share()
        if self.html is None:
            return
        taken = {os.path.realpath(path) for path in others if path}
        if os.path.realpath(self.html) in taken or self.html.is_dir():
            raise TercelConfigError(
                f"--html cannot replace {self.html}.", hint="choose another name."
            )

    def least_share(self) -> Fraction:
        text = "0" if self.fail_under is None else self.fail_under.strip()
        try:
            # Exact, so that 57 of 100 is not under 57%.
            share = Fraction(str(float(text.removesuffix("%"))))
        except ValueError:
            share = Fraction(-1)
        if text.endswith("%") or share > 1:
            share /= 100
        if not 0 <= share <= 1:
            raise TercelConfigError(f"--fail-under must be like 90% or 0.9, not {text!r}.")
        return share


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
        cases = evals.sample(cases, running.size, running.seed)
    if run_tools:
        _require_runnable(cases)
    source = [str(path.resolve()) for path in (file, *(tools or ()))]
    _evaluate(terminal, cases, source, options, remote, running, reporting, run_tools)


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
        for case in evals.load_bfcl(data, name, split, running.size, running.seed)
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
    _finish(terminal, reporting, file, evals.load_run(file))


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
    _finish(terminal, reporting, after, evals.load_run(after), against=evals.load_run(before))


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
    overrides = {"min_confidence": 0} if running.calibrate else {}

    def run_with(router: Router | RemoteRouter, out: Path | None) -> tuple[Path, Run]:
        model = router.backend.name if isinstance(router, Router) else f"daemon {router.model}"
        name = digest([source, model, repr(options), overrides, running.seed])
        path = out or cache_dir() / "evals" / f"{name}.jsonl"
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
        from tercel.evals._remote import RemoteRouter

        remote.check(options, against=running.against, calibrate=running.calibrate)
        with remote.connect() as client:
            path, run = run_with(RemoteRouter(client, options.instructions), running.out)
        _finish(terminal, reporting, path, run)
        return
    usual = options.router()._settings
    if running.calibrate and usual.fallback:
        raise TercelConfigError("--calibrate fits the threshold of a router with no fallback.")
    router = Router(**{**options._keywords(), **overrides})
    rival = None
    if running.against is not None:
        rival = Router(**{**replace(options, model=running.against)._keywords(), **overrides})
    path, run = run_with(router, running.out)
    against = calibration = None
    if rival:
        _, against = run_with(rival, path.with_suffix(f".against{path.suffix}"))
    if running.calibrate:
        cost = running.wrong_call_cost
        calibration = evals.calibrate(run, current=usual.min_confidence, wrong_call_cost=cost)
    _finish(terminal, reporting, path, run, against, calibration)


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


def _finish(
    terminal: Terminal,
    reporting: ReportOptions,
    path: Path,
    run: Run,
    against: Run | None = None,
    calibration: Calibration | None = None,
) -> None:
    if not run.outcomes:
        raise TercelConfigError(f"{path} has no outcomes yet.")
    comparison = None if against is None else evals.compare(against, run)
    if reporting.html:
        page = evals.html_report(run, against=against, calibration=calibration)
        write_whole(reporting.html, page.encode())
    error = _shortfall(run, reporting.least_share())
    if terminal.json:
        terminal.print_json(
            {
                "status": "error" if error else "evaluated",
                "model": run.model,
                "settings": run.settings,
                "run_file": path,
                "summary": run.summary,
                "failures": run.failures,
                "comparison": comparison,
                "calibration": calibration,
                "error": error,
            }
        )
    else:
        _show(terminal, run, comparison, calibration)
        terminal.note(f"\nThe run is in {path}")
        if error:
            terminal.fail(error)
    if error:
        raise typer.Exit(1)


def _shortfall(run: Run, least: Fraction) -> ErrorInfo | None:
    """Cases that were never run are not right: a run that was cut short must not pass a gate."""
    right, total = run.summary.right.count, max(run.cases, run.summary.cases)
    if Fraction(right, total) >= least:
        return None
    message = f"{right} of {total} cases are right, which is under {float(least * 100):g}%."
    return ErrorInfo("E_BELOW_TARGET", message)


def _show(
    terminal: Terminal, run: Run, comparison: Comparison | None, calibration: Calibration | None
) -> None:
    def table(data: _tables.Table, most: int | None = None) -> None:
        if data.rows:
            terminal.print()
            terminal.print_table(data.header, data.rows[:most])
            rest(len(data.rows), most)

    def rest(count: int, most: int | None) -> None:
        if most and count > most:
            terminal.print(f"and {count - most} more, which --html and --json list", "dim")

    for outcome in run.failures[:_MAX_SHOWN]:
        _show_failure(terminal, outcome)
    rest(len(run.failures), _MAX_SHOWN)
    if len(run.failures) > _MAX_SHOWN:
        terminal.print()
    terminal.print(_tables.title(run), "bold")
    table(_tables.verdicts(run.summary))
    table(_tables.shares("Right, by tag", run.summary.by_tag))
    table(_tables.confusion(run.summary), _MAX_SHOWN)
    table(_tables.measures(run.summary))
    if comparison:
        table(_tables.changes(comparison))
        terminal.print("\n".join(["", *_tables.comparison_notes(comparison)]))
        if comparison.broken:
            terminal.print(f"Broken: {', '.join(comparison.broken[:_MAX_SHOWN])}")
            rest(len(comparison.broken), _MAX_SHOWN)
    if calibration:
        table(_tables.changes(calibration))
        terminal.print("\n".join(["", *_tables.calibration_notes(calibration)]))


def _show_failure(terminal: Terminal, outcome: Outcome) -> None:
    terminal.print(f"{outcome.id}: {outcome.verdict.replace('_', ' ')}: {outcome.reason}", "yellow")
    for name, text in (
        ("request", cut(" ".join(outcome.query.split()), _MAX_REQUEST_CHARS)),
        ("expected", _tables.calls_text(outcome.expected)),
        ("called", _tables.calls_text(outcome.calls)),
    ):
        terminal.print(f"  {name:<9}" + text.replace("\n", f"\n{'':11}"))
    terminal.print()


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
add_command(app, "bfcl", run_bfcl)
add_command(app, "report", report)
add_command(app, "compare", compare)
