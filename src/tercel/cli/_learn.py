"""`tercel learn`: from a user's own cases to a file that the router takes advice from."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tercel import evals
from tercel.cli._command import JsonFlag
from tercel.cli._options import Encoding, ModelSpec, ToolFiles, load_registry
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.routing import Router

_PARTS = {
    "tools": "which tool is meant",
    "values": "your words for values",
    "bar": "a higher bar for confidence",
}


def learn(
    *,
    terminal: Terminal,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="CASES", help="As for tercel eval. By default, those in --out."),
    ] = None,
    tools: ToolFiles = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The file to write.")],
    marked: Annotated[
        bool, typer.Option("--marked", help="Add the decisions marked in chat or on the page.")
    ] = False,
    draft: Annotated[
        bool, typer.Option("--draft", help="Have the model write starter cases to --out.")
    ] = False,
    encoding: Encoding = None,
    model: ModelSpec = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Those that the router will have.")
    ] = None,
    as_json: JsonFlag = False,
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
        if as_json:
            terminal.print_json({"status": "ok", "cases": count, "error": None})
        else:
            terminal.print(f"The model wrote {count} cases to {out}. Correct them, then learn.")
        return
    cases = evals.load_cases(file, registry or None, encoding=encoding) if file else []
    if not file and (out.exists() or not marked):
        cases = evals.kept_cases(out, registry)
    if marked:  # A mark is newer than any other label of its request.
        both = (*cases, *evals.marked_cases(registry))
        cases = list({tuple(m.content for m in case.messages): case for case in both}.values())
    found = evals.learn(cases, router, out=out, on_progress=show)
    if as_json:
        terminal.print_json({"status": "ok", **asdict(found), "error": None})
    else:
        _report(terminal, found, {case.id: case.query for case in cases})


def _report(terminal: Terminal, found: evals.Learning, queries: dict[str, str]) -> None:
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
