"""`tercel eval`: how often a model makes the right calls."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from tercel import evals
from tercel._files import write_whole
from tercel._settings import cache_dir
from tercel.backends import open_backend
from tercel.cli._command import JsonFlag, add_command
from tercel.cli._daemon import DaemonOptions
from tercel.cli._options import Encoding, RouterOptions, ToolFiles, load_registry, why_not_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.evals import Calibration, Case, Outcome, Run, check_cost, digest, report
from tercel.routing import SIDE_EFFECT_BAR, Router
from tercel.tools import cut

if TYPE_CHECKING:
    from tercel.evals import RemoteRouter

_MAX_SHOWN = 10
_MAX_SHOWN_CHARS = 400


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


@dataclass(frozen=True)
class SaveOptions(ReportOptions):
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
    encoding: Encoding = None,
    run_tools: Annotated[
        bool, typer.Option("--run-tools", help="Run the right calls, and count those that fail.")
    ] = False,
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate your own cases."""
    running.check(file, running.out, *(tools or ()))
    cases = evals.load_cases(file, load_registry(tools) if tools else None, encoding=encoding)
    if running.size:
        cases = evals.sample(cases, running.size, seed=running.seed)
    for case in cases if run_tools else ():
        needed = {call["name"] for call in case.label.calls}
        for tool in case.tools:
            if tool.name in needed and (reason := why_not_runnable(tool)):
                raise TercelConfigError(reason, hint="leave out --run-tools.")
    source = [path.resolve() for path in (file, *(tools or ()))]
    _evaluate(terminal, cases, source, options, remote, running, run_tools)


def run_marked(
    *,
    terminal: Terminal,
    tools: ToolFiles = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only write the cases to this new file.")
    ] = None,
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate the decisions that were marked in chat or on the web page."""
    running.check(evals.marks_file(), running.out, *(tools or ()))
    cases = evals.marked_cases(load_registry(tools))
    if export is None:
        cases = evals.sample(cases, running.size, seed=running.seed)
        _evaluate(terminal, cases, ["marked", tools], options, remote, running)
        return
    if export.exists():
        raise TercelConfigError(f"{export} is there already.", hint="choose another name.")
    lines = (json.dumps(case.to_dict(), ensure_ascii=False) + "\n" for case in cases)
    write_whole(export, "".join(lines).encode(errors="backslashreplace"))
    terminal.note(f"{len(cases)} cases are in {export}.")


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
    as_json: JsonFlag = False,
) -> None:
    """Evaluate jobs of several steps. The tools really run, so give them data to spare."""
    saving.check(file, saving.out, tools)
    jobs = evals.load_jobs(file, tools)
    with open_backend(options.model) as model, _progress(terminal, len(jobs)) as count:
        path = saving.out or _run_file(file.resolve(), tools.resolve(), model.name, options, steps)
        given: dict[str, Any] = options.given | {"model": model, "max_steps": steps}
        run = evals.evaluate_jobs(jobs, out=path, resume=saving.resume, on_outcome=count, **given)
    _finish(terminal, saving, path, run)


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
        Literal["tune", "report", "reserve", "all"],
        typer.Option(help="Which cases, by their tools."),
    ] = "report",
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate on the Berkeley Function Calling Leaderboard.

    Its data is the work of the Gorilla project at UC Berkeley, under the Apache License 2.0.
    """
    running.check(data, running.out)
    names = list(dict.fromkeys(category or evals.BFCL_CATEGORIES[:6]))
    cases = [
        case
        for name in names
        for case in evals.load_bfcl(data, name, split=split, size=running.size, seed=running.seed)
    ]
    _evaluate(terminal, cases, [*names, split], options, remote, running)


def show_run(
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


def _evaluate(
    terminal: Terminal,
    cases: Sequence[Case],
    source: object,
    options: RouterOptions,
    remote: DaemonOptions,
    running: RunOptions,
    run_tools: bool = False,
) -> None:
    check_cost(running.wrong_call_cost)

    def run_with(router: Router | RemoteRouter, out: Path | None) -> tuple[Path, Run]:
        model = router.backend.name if isinstance(router, Router) else f"daemon {router.model}"
        out = out or _run_file(source, model, options, running.calibrate, running.seed)
        engine = router.backend if isinstance(router, Router) else nullcontext()
        with _progress(terminal, len(cases)) as count, engine:
            return out, evals.evaluate(
                cases, router, out=out, resume=running.resume, run_tools=run_tools, on_outcome=count
            )

    if remote.is_wanted:
        from tercel.evals import RemoteRouter

        remote.check(options, against=running.against, calibrate=running.calibrate)
        with remote.connect() as client:
            path, run = run_with(RemoteRouter(client, options.instructions), running.out)
        return _finish(terminal, running, path, run)
    if running.calibrate and options.fallback is not None:
        raise TercelConfigError("--calibrate fits the threshold of a router with no fallback.")
    usual = SIDE_EFFECT_BAR if options.min_confidence is None else options.min_confidence
    chosen = replace(options, min_confidence=0) if running.calibrate else options
    router = chosen.router()
    rival = None if running.against is None else replace(chosen, model=running.against).router()
    path, run = run_with(router, running.out)
    against = run_with(rival, path.with_suffix(f".against{path.suffix}"))[1] if rival else None
    cost = running.wrong_call_cost
    fit = evals.calibrate(run, current=usual, wrong_call_cost=cost) if running.calibrate else None
    return _finish(terminal, running, path, run, against, fit)


def _run_file(*command: object) -> Path:
    """The place in the cache that the same command finds again."""
    folder = cache_dir() / "evals"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(folder.stat().st_mode & 0o700)
    if not os.access(folder, os.W_OK):
        raise TercelConfigError(
            f"the run cannot be kept in {folder}, which cannot be written to.",
            hint="add --out FILE, or set TERCEL_CACHE.",
        )
    return folder / f"{digest(repr(command))}.jsonl"


@contextmanager
def _progress(terminal: Terminal, total: int) -> Iterator[Callable[[Outcome], None]]:
    """Shows how far a run is, and how to go on if it stops part-way."""
    done, right, spent_ms, shown_at = 0, 0, 0.0, -1.0

    def count(outcome: Outcome) -> None:
        nonlocal done, right, spent_ms, shown_at
        done, right = done + 1, right + outcome.is_right
        spent_ms += outcome.usage.latency_ms
        if done < total and time.monotonic() - shown_at >= 1:
            shown_at, seconds = time.monotonic(), spent_ms / 1000 / done * (total - done)
            left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
            terminal.status(f"{done} of {total} cases, {right} right, about {left} left")

    try:
        yield count
    except BaseException:
        if done:
            terminal.note(f"{done} of {total} cases are saved; add --resume to go on from there.")
        raise


def _finish(
    terminal: Terminal,
    reporting: ReportOptions,
    path: Path,
    run: Run,
    against: Run | None = None,
    calibration: Calibration | None = None,
) -> None:
    """Show `run`, which is kept at `path`. Exits with 1 if it is under the target."""
    if not run.outcomes:
        raise TercelConfigError(f"{path} has no outcomes yet.")
    comparison = None if against is None else evals.compare(against, run)
    if reporting.html:
        page = evals.html_report(run, against=against, calibration=calibration)
        write_whole(reporting.html, page.encode())
    # Cases that were never run are not right: a run that was cut short must not pass a gate.
    right, total = run.summary.right.count, max(run.cases, run.summary.cases)
    least = reporting.least_share()
    message = f"{right} of {total} cases are right, which is under {float(least * 100):g}%."
    error = ErrorInfo("E_BELOW_TARGET", message) if Fraction(right, total) < least else None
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
        _show(terminal, run, report.tables(run.summary, comparison, calibration))
        terminal.note(f"\nThe run is in {path}")
        if error:
            terminal.fail(error)
    if error:
        raise typer.Exit(1)


def _show(terminal: Terminal, run: Run, tables: dict[str, report.Table]) -> None:
    def tell_of_rest(items: Sequence[object]) -> None:
        if (rest := len(items) - _MAX_SHOWN) > 0:
            terminal.print(f"and {rest} more, which --html and --json list", "dim")

    for one in run.failures[:_MAX_SHOWN]:
        terminal.print(f"{one.id}: {one.verdict.replace('_', ' ')}: {one.reason}", "yellow")
        for name, text in one.transcript or (
            ("request", " ".join(one.query.split())),
            ("expected", report.calls_text(one.expected)),
            ("called", report.calls_text(one.calls)),
        ):
            shown = cut(text, _MAX_SHOWN_CHARS).replace("\n", f"\n{'':11}")
            terminal.print(f"  {name:<9}{shown}")
        terminal.print()
    tell_of_rest(run.failures)
    terminal.print(report.title(run), "bold")
    for name, table in tables.items():
        terminal.print()
        terminal.print_table(table.header, table.rows[: None if name == "Tags" else _MAX_SHOWN])
        tell_of_rest(() if name == "Tags" else table.rows)
        for note in table.notes:
            terminal.print(cut(note, _MAX_SHOWN_CHARS))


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
add_command(app, "marked", run_marked)
add_command(app, "jobs", run_jobs)
add_command(app, "bfcl", run_bfcl)
add_command(app, "report", show_run)
add_command(app, "compare", compare)
