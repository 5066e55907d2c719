"""The end of `tercel eval`: a run's report, and whether it met its target."""

from __future__ import annotations

import os
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from tercel import evals
from tercel._files import write_whole
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.evals import Calibration, Comparison, Outcome, Run, tables
from tercel.tools import cut

_MAX_SHOWN = 10
_MAX_REQUEST_CHARS = 300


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


def show_report(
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
    def table(data: tables.Table, most: int | None = None) -> None:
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
    terminal.print(tables.title(run), "bold")
    table(tables.verdicts(run.summary))
    table(tables.shares("Right, by tag", run.summary.by_tag))
    table(tables.confusion(run.summary), _MAX_SHOWN)
    table(tables.measures(run.summary))
    if comparison:
        table(tables.changes(comparison))
        terminal.print("\n".join(["", *tables.comparison_notes(comparison)]))
        if comparison.broken:
            terminal.print(f"Broken: {', '.join(comparison.broken[:_MAX_SHOWN])}")
            rest(len(comparison.broken), _MAX_SHOWN)
    if calibration:
        table(tables.changes(calibration))
        terminal.print("\n".join(["", *tables.calibration_notes(calibration)]))


def _show_failure(terminal: Terminal, outcome: Outcome) -> None:
    terminal.print(f"{outcome.id}: {outcome.verdict.replace('_', ' ')}: {outcome.reason}", "yellow")
    for name, text in outcome.transcript or (
        ("request", cut(" ".join(outcome.query.split()), _MAX_REQUEST_CHARS)),
        ("expected", tables.calls_text(outcome.expected)),
        ("called", tables.calls_text(outcome.calls)),
    ):
        terminal.print(f"  {name:<9}" + text.replace("\n", f"\n{'':11}"))
    terminal.print()
