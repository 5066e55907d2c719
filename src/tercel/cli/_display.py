"""Showing a run of the agent as it happens, and its spans for `--trace`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from tercel.agent import AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished
from tercel.cli._terminal import Terminal
from tercel.messages import TextDelta
from tercel.routing import Explanation, format_call
from tercel.tools import render_result
from tercel.tracing import recording_to
from tercel.wire import unsaid

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_PREVIEW_CHARS = 200

_DETAILS = {
    "tercel.final_action": "{}",
    "tercel.decision.kind": "{}",
    "tercel.verdict.action": "{}",
    "tercel.verdict.reason": "({})",
    "tercel.confidence": "confidence {:.2f}",
    "gen_ai.usage.input_tokens": "{} tokens in",
    "gen_ai.usage.cache_read.input_tokens": "({} cached)",
    "gen_ai.usage.output_tokens": "{} out",
    "error.type": "failed: {}",
}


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


@contextmanager
def showing_trace(terminal: Terminal, wanted: bool) -> Iterator[None]:
    """Print the spans of the enclosed code when it ends. They stay in this process."""
    if not wanted:
        yield
        return
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    provider, exporter = TracerProvider(ALWAYS_ON, shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    try:
        with recording_to(provider):
            yield
    finally:
        for line in _tree(exporter.get_finished_spans()):
            terminal.note(line)


def _tree(spans: Sequence[ReadableSpan]) -> Iterator[str]:
    known = {span.context.span_id for span in spans}
    children: dict[int | None, list[ReadableSpan]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_time or 0):
        parent = span.parent.span_id if span.parent else None
        children[parent if parent in known else None].append(span)

    def lines(parent: int | None, depth: int) -> Iterator[str]:
        for span in children[parent]:
            elapsed_ms = ((span.end_time or 0) - (span.start_time or 0)) / 1e6
            labels = span.attributes or {}
            details = [form.format(labels[key]) for key, form in _DETAILS.items() if key in labels]
            yield f"{elapsed_ms:9.1f} ms  {'  ' * depth}{span.name}  {' '.join(details)}".rstrip()
            yield from lines(span.context.span_id, depth + 1)

    return lines(None, 0)
