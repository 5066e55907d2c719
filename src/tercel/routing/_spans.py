"""The spans of a decision: one for the whole, and one for each pass of the model."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import TypeVar

from tercel._runtime import relay
from tercel.backends import Backend
from tercel.routing._decision import ModelReplied
from tercel.routing._passes import Event
from tercel.tracing import Span

T = TypeVar("T")


def with_model_spans(
    work: Generator[Event, None, T], parent: Span, backend: Backend
) -> Generator[Event, None, T]:
    earliest_ns = time.time_ns()

    def note(event: Event) -> Event:
        nonlocal earliest_ns
        if isinstance(event, ModelReplied):
            usage, now_ns = event.usage, time.time_ns()
            labels = {
                "gen_ai.operation.name": "chat",
                **backend.span_attributes,
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
            }
            start_ns = max(earliest_ns, now_ns - int(usage.latency_ms * 1e6))
            name = f"chat {labels['gen_ai.request.model']}"
            parent.child(name, labels, start_ns=start_ns).end()
            earliest_ns = now_ns
        return event

    return relay(work, note)
