"""`--trace`: a run's spans, as a tree with times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tercel.cli._terminal import Terminal
from tercel.tracing import recording_to

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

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
