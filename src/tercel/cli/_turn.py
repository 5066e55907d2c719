"""Showing one run of the agent as it happens."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing

from tercel.agent import AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished
from tercel.cli._terminal import Terminal
from tercel.messages import TextDelta
from tercel.routing import Explanation
from tercel.routing._syntax import format_call
from tercel.tools import render_result
from tercel.wire import unsaid

_PREVIEW_CHARS = 200


def show_explanations(
    terminal: Terminal, explanations: Iterable[Explanation | None], confidence: float | None
) -> None:
    for explanation in filter(None, explanations):
        terminal.note(str(explanation))
    terminal.note(f"confidence: {'unknown' if confidence is None else f'{confidence:.2f}'}")


def show_turn(
    terminal: Terminal,
    events: Generator[AgentEvent, None, object],
    *,
    previews: bool,
    is_guarded: bool = False,
    explain: bool = False,
) -> AgentResult:
    """Show a run. Calls go to stderr; the answer, or else the last results, to stdout.

    If it `is_guarded` by output orbitals, calls are shown without their unchecked values.
    """
    streamed = ""
    show = (lambda call: f"{call.name}(…)") if is_guarded else format_call
    with closing(events):
        for event in events:
            match event:
                case TextDelta(text) if not terminal.json:
                    streamed += text
                    terminal.write(text)
                case CallStarted(call, vetoed=True):
                    streamed = ""
                    terminal.note(f"blocked: {show(call)}", "yellow")
                case CallStarted(call):
                    streamed = ""
                    terminal.note(f"> {show(call)}", "cyan")
                case CallFinished(call) if previews and not is_guarded:
                    terminal.note(f"  {' '.join(render_result(call, _PREVIEW_CHARS).split())}")
                case RunFinished():
                    result = event.result
    if terminal.json:
        terminal.print_json(result.to_dict())
        return result
    terminal.end_line()
    if explain:
        show_explanations(terminal, result.explanations, result.confidence)
    if result.status == "approval":
        terminal.note(result.text, "yellow")
    elif unsaid(streamed, result.text):
        terminal.print(result.text)
    unseen = [] if previews or is_guarded else [call.error for call in result.calls]
    for error in dict.fromkeys(filter(None, [*unseen, result.error])):
        if error.code != "E_BLOCKED":
            terminal.fail(error)
    return result
