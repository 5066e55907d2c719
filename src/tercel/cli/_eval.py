"""`tercel eval`, which measures a model on a user's cases, and `tercel learn`, which fits it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal

import typer
from typer.core import TyperGroup

from tercel import evals
from tercel._files import json_lines, write_whole
from tercel._settings import cache_dir
from tercel.backends import open_backend
from tercel.cli._app import FAILED, argument, flag, group, option
from tercel.cli._models import MODEL
from tercel.cli._options import TOOLS, DaemonOptions, RouterOptions, load_registry, why_not_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.evals import Calibration, Case, Outcome, Run, check_cost, digest, report
from tercel.routing import SIDE_EFFECT_BAR, Router
from tercel.tools import cut

_MAX_SHOWN = 10
_MAX_SHOWN_CHARS = 400
_ENCODING = option("NAME", "The encoding of CASES, such as cp1251.")
_CATEGORY_HELP = (
    f"Any of {', '.join(evals.BFCL_CATEGORIES)}. May be repeated; by default the first six."
)
_CATEGORIES = option("NAME", _CATEGORY_HELP, "--category", "-c")
_PARTS = {
    "tools": "which tool is meant",
    "values": "your words for values",
    "bar": "a higher bar for confidence",
    "examples": "your nearest cases, as examples",
}


@dataclass(frozen=True)
class Reporting:
    """The options of every `eval` command."""

    terminal: Terminal
    html: Path | None = option("FILE", "Write a report with charts and failures.")
    fail_under: str | None = option("SHARE", "Exit 1 if fewer are right: 90% or 0.9, for example.")

    def check(self, *others: Path | None) -> None:
        """Fail now for what would otherwise fail, or overwrite one of `others`, after the run."""
        self.least_share()
        taken = {os.path.realpath(path) for path in others if path}
        if self.html and (os.path.realpath(self.html) in taken or self.html.is_dir()):
            message = f"--html cannot replace {self.html}."
            raise TercelConfigError(message, hint="choose another name.")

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

    def show(
        self, path: Path, run: Run, against: Run | None = None, fit: Calibration | None = None
    ) -> None:
        """Show `run`, which is kept at `path`. Exits with 1 if it is under the target."""
        comparison = None if against is None else evals.compare(against, run)
        if self.html:
            page = evals.html_report(run, against=against, calibration=fit)
            write_whole(self.html, page.encode())
        # Cases that were never run are not right: a run that was cut short must not pass a gate.
        right, total = run.summary.right.count, max(run.cases, run.summary.cases)
        least, terminal = self.least_share(), self.terminal
        message = f"{right} of {total} cases are right, which is under {float(least * 100):g}%."
        error = ErrorInfo("E_BELOW_TARGET", message) if Fraction(right, total) < least else None
        if terminal.json:
            own = {key: getattr(run, key) for key in ("model", "settings", "summary", "failures")}
            more = {"run_file": path, "comparison": comparison, "calibration": fit, "error": error}
            terminal.print_json({"status": "error" if error else "evaluated", **own, **more})
        else:
            _show(terminal, run, report.tables(run.summary, comparison, fit))
            terminal.note(f"\nThe run is in {path}")
            if error:
                terminal.fail(error)
        raise typer.Exit(FAILED if error else 0)


@dataclass(frozen=True, kw_only=True)
class Running(Reporting):
    """Those of a command that runs a model."""

    router: RouterOptions
    out: Path | None = option("FILE", "Keep the run here, not in the cache.", "--out", "-o")
    resume: bool = flag("--resume", "Keep the outcomes that this command already has.")


@dataclass(frozen=True, kw_only=True)
class Evaluation(Running):
    """Those of a command that runs it on cases, as opposed to jobs."""

    remote: DaemonOptions
    size: int | None = option("N", "Run a sample of N cases; for BFCL, N a category.", min=1)
    seed: int = option("N", "Draw another sample.", default=0)
    against: str | None = option("SPEC", "Run this model too, and compare.")
    calibrate: bool = flag("--calibrate", "Withhold no call, and fit min_confidence.")
    wrong_call_cost: float = option(
        "COST",
        "For --calibrate: a right case scores 1, a refusal 0, a wrong call minus this.",
        default=1.0,
    )

    def run(self, cases: Sequence[Case], source: object, run_tools: bool = False) -> None:
        """Evaluate and show `cases`. Their `source` is part of the run's name in the cache."""
        options, cost = self.router, self.wrong_call_cost
        check_cost(cost)
        evaluate = partial(evals.evaluate, cases, resume=self.resume, run_tools=run_tools)

        def run_with(router: Any, model: str, out: Path | None) -> tuple[Path, Run]:
            out = out or _run_file(source, model, options, self.calibrate, self.seed)
            with _progress(self.terminal, len(cases)) as count:
                return out, evaluate(router, out=out, on_outcome=count)

        def run_here(router: Router, out: Path | None) -> tuple[Path, Run]:
            with router.backend:
                return run_with(router, router.backend.name, out)

        if self.remote.is_wanted:
            self.remote.check(options, against=self.against, calibrate=self.calibrate)
            daemon = evals.RemoteRouter(self.remote.connect(), options.instructions)
            return self.show(*run_with(daemon, f"daemon {daemon.model}", self.out))
        if self.calibrate and options.fallback is not None:
            raise TercelConfigError("--calibrate fits the threshold of a router with no fallback.")
        usual = SIDE_EFFECT_BAR if options.min_confidence is None else options.min_confidence
        chosen = replace(options, min_confidence=0) if self.calibrate else options
        unrecorded = replace(chosen, record=None)  # Or a replay would give the rival's decisions.
        rival = None if self.against is None else replace(unrecorded, model=self.against).open()
        path, run = run_here(chosen.open(), self.out)
        against = run_here(rival, path.with_suffix(f".against{path.suffix}"))[1] if rival else None
        fit = evals.calibrate(run, current=usual, wrong_call_cost=cost) if self.calibrate else None
        return self.show(path, run, against, fit)


def run_cases(
    how: Evaluation,
    file: Path = argument("CASES", "A JSON Lines or CSV file."),
    tools: list[Path] | None = TOOLS,
    encoding: str | None = _ENCODING,
    run_tools: bool = flag("--run-tools", "Run the right calls, and count those that fail."),
) -> None:
    """Evaluate your own cases."""
    how.check(file, how.out, *(tools or ()))
    cases = evals.load_cases(file, load_registry(tools) if tools else None, encoding=encoding)
    if how.size:
        cases = evals.sample(cases, how.size, seed=how.seed)
    for case in cases if run_tools else ():
        needed = {call["name"] for call in case.label.calls}
        for tool in case.tools:
            if tool.name in needed and (reason := why_not_runnable(tool)):
                raise TercelConfigError(reason, hint="leave out --run-tools.")
    source = [path.resolve() for path in (file, *(tools or ()))]
    how.run(cases, source, run_tools)


def run_marked(
    how: Evaluation,
    tools: list[Path] | None = TOOLS,
    export: Path | None = option("FILE", "Only write the cases to this new file."),
) -> None:
    """Evaluate the decisions that were marked in chat or on the web page."""
    how.check(evals.marks_file(), how.out, *(tools or ()))
    cases = evals.marked_cases(load_registry(tools))
    if export is None:
        how.run(evals.sample(cases, how.size, seed=how.seed), ["marked", tools])
    elif export.exists():
        raise TercelConfigError(f"{export} is there already.", hint="choose another name.")
    else:
        write_whole(export, json_lines(case.to_dict() for case in cases))
        how.terminal.note(f"{len(cases)} cases are in {export}.")


def run_jobs(
    how: Running,
    file: Path = argument("JOBS", "A JSON Lines file."),
    tools: Path = option("FILE", "The app, as a .py file.", "--tools", "-t", default=...),
    steps: int = option("N", "The most steps in a turn.", default=8, min=1),
) -> None:
    """Evaluate jobs of several steps. The tools really run, so give them data to spare."""
    how.check(file, how.out, tools)
    jobs = evals.load_jobs(file, tools)
    with open_backend(how.router.model) as model, _progress(how.terminal, len(jobs)) as count:
        path = how.out or _run_file(file.resolve(), tools.resolve(), model.name, how.router, steps)
        given: dict[str, Any] = how.router.given | {"model": model, "max_steps": steps}
        run = evals.evaluate_jobs(jobs, out=path, resume=how.resume, on_outcome=count, **given)
    how.show(path, run)


def run_bfcl(
    how: Evaluation,
    data: Path = option("PATH", "The bfcl-eval wheel, or a folder of its data.", default=...),
    category: list[str] | None = _CATEGORIES,
    split: Literal["tune", "report", "reserve", "all"] = typer.Option(
        "report", help="Which cases, by their tools."
    ),
) -> None:
    """Evaluate on the Berkeley Function Calling Leaderboard.

    Its data is the work of the Gorilla project at UC Berkeley, under the Apache License 2.0.
    """
    how.check(data, how.out)
    names = list(dict.fromkeys(category or evals.BFCL_CATEGORIES[:6]))
    drawn = (evals.load_bfcl(data, one, split=split, size=how.size, seed=how.seed) for one in names)
    how.run([case for cases in drawn for case in cases], [*names, split])


def show_run(how: Reporting, file: Path = argument("RUN", "A run file, finished or not.")) -> None:
    """Show a saved run."""
    how.check(file)
    how.show(file, evals.load_run(file))


def compare(
    how: Reporting,
    before: Path = argument("BEFORE", "A run file."),
    after: Path = argument("AFTER", "Another, on the same cases."),
) -> None:
    """Show a saved run, and how it differs from an earlier one."""
    how.check(before, after)
    how.show(after, evals.load_run(after), evals.load_run(before))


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


app = group(
    "Measure how often a model makes the right calls.\n\n"
    '"tercel eval CASES --tools FILE.py" is short for "tercel eval cases CASES --tools FILE.py".',
    {
        "cases": run_cases,
        "marked": run_marked,
        "jobs": run_jobs,
        "bfcl": run_bfcl,
        "report": show_run,
        "compare": compare,
    },
    cls=_CasesByDefault,
)


def learn(
    terminal: Terminal,
    file: Path | None = argument("CASES", "As for tercel eval. By default, those in --out.", None),
    tools: list[Path] | None = TOOLS,
    out: Path = option("FILE", "The file to write.", "--out", "-o", default=...),
    marked: bool = flag("--marked", "Add the decisions marked in chat or on the page."),
    draft: bool = flag("--draft", "Have the model write starter cases to --out."),
    encoding: str | None = _ENCODING,
    model: str | None = MODEL,
    instructions: str | None = option("TEXT", "Those that the router will have."),
) -> None:
    """Learn from your own cases, for --learned. It goes on from where it was."""
    registry, router = load_registry(tools), Router(model, instructions=instructions)
    if (draft and (file or marked)) or not (registry or file):
        raise TercelConfigError(
            "--draft takes no cases." if registry or file else "there are no tools.",
            hint="tercel learn CASES --tools FILE --out FILE, or --draft in the place of CASES.",
        )

    def show(done: int, total: int) -> None:
        terminal.status(f"{'Drafting' if draft else 'Learning'}: {done / total:.0%}")

    if draft:
        count = evals.draft_cases(registry, router, out=out, on_progress=show)
        text = f"The model wrote {count} cases to {out}. Correct them, then learn."
        terminal.report({"status": "ok", "cases": count, "error": None}, text)
        return
    cases = evals.load_cases(file, registry or None, encoding=encoding) if file else []
    if not file and (out.exists() or not marked):
        cases = evals.kept_cases(out, registry)
    if marked:  # A mark is newer than any other label of its request.
        both = (*cases, *evals.marked_cases(registry))
        cases = list({tuple(m.content for m in case.messages): case for case in both}.values())
    found = evals.learn(cases, router, out=out, on_progress=show)
    if terminal.json:
        terminal.print_json({"status": "ok", **asdict(found), "error": None})
    else:
        _show_learning(terminal, found, {case.id: case.query for case in cases})


def _show_learning(terminal: Terminal, found: evals.Learning, queries: dict[str, str]) -> None:
    def named(tool: str | None) -> str:
        return tool or "no call"

    terminal.print(f"By cross-validation, on {found.right.before.total} cases:")
    for name, change in (("Right", found.right), ("Wrong calls", found.wrong_calls)):
        gain = change.difference
        terminal.print(
            f"  {name}: {change.before.value:.0%}, and {change.after.value:.0%} with learning "
            f"({gain.low * 100:+.0f} to {gain.high * 100:+.0f} points, at 95%)"
        )
    words = (f"{w} is {v!r}" for w, own in sorted(found.words.items()) for v in own.values())
    sections = {
        "Learned": [_PARTS[part] for part in found.parts] or ["nothing, since nothing helped"],
        "Your words": list(words),
        "Still confused": [f"{named(a)} taken for {named(b)} ({n})" for a, b, n in found.confused],
        "Too few cases": [f"{named(tool)} ({count})" for tool, count in found.scarce],
        "Labels to check": [f"{i} {queries[i]!r} looks like {named(t)}" for i, t in found.suspects],
    }
    for title, items in sections.items():
        if items:
            terminal.print(f"{title}:" + "".join(f"\n  {item}" for item in items))
