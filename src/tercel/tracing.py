"""OpenTelemetry spans. Nothing is recorded until the program sets a tracer provider.

The loop is a generator, and a span made current inside one would leak to its caller at each yield.
So a span names its parent, and is current only around code that does not yield.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry import trace

__all__: list[str] = []

Attributes = Mapping[str, Any]

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CONTENT_ON_SPANS = ("1", "true", "span_only", "span_and_event")

_provider: ContextVar[trace.TracerProvider | None] = ContextVar("tercel.tracing", default=None)


class Span:
    """A span, or a stand-in that costs nothing. As a context manager it ends, but is not current.

    An error is recorded by its type alone, since its message may quote the user.
    """

    def __init__(
        self, span: trace.Span | None = None, provider: trace.TracerProvider | None = None
    ) -> None:
        self._span = span
        self._provider = provider

    @property
    def wants_content(self) -> bool:
        """Whether the user has asked for arguments, results and messages on spans."""
        if self._span is None:
            return False
        return os.environ.get(_CONTENT_VARIABLE, "").strip().lower() in _CONTENT_ON_SPANS

    def child(self, name: str, attributes: Attributes, *, start_ns: int | None = None) -> Span:
        """Start a span under this one. With a `server.address`, it is a client's."""
        if self._span is None or self._provider is None:
            return self
        from opentelemetry.trace import SpanKind, set_span_in_context

        span = self._provider.get_tracer("tercel").start_span(
            name,
            set_span_in_context(self._span),
            kind=SpanKind.CLIENT if "server.address" in attributes else SpanKind.INTERNAL,
            attributes=_known(attributes),
            start_time=start_ns,
        )
        return Span(span, self._provider)

    def set(self, attributes: Attributes) -> None:
        if self._span is not None:
            self._span.set_attributes(_known(attributes))

    def fail(self, error_type: str) -> None:
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", error_type)
            self._span.set_status(StatusCode.ERROR)

    def end(self) -> None:
        if self._span is not None:
            self._span.end()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the parent of whatever spans the enclosed code starts."""
        if self._span is None:
            yield
            return
        from opentelemetry.trace import use_span

        quiet = use_span(self._span, record_exception=False, set_status_on_exception=False)
        with recording_to(self._provider), quiet:
            yield

    def __enter__(self) -> Span:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            self.fail(type(error).__name__)
        self.end()


@contextmanager
def recording_to(provider: trace.TracerProvider | None) -> Iterator[None]:
    """Give the enclosed code's spans to `provider`, in the place of the global one."""
    token = _provider.set(provider)
    try:
        yield
    finally:
        _provider.reset(token)


def start_span(
    name: str, attributes: Attributes, provider: trace.TracerProvider | None = None
) -> Span:
    """Start a span under the current one."""
    provider = provider or _provider.get() or _global_provider()
    if provider is None:
        return Span()
    span = provider.get_tracer("tercel").start_span(name, attributes=_known(attributes))
    return Span(span, provider)


def add_event(name: str, attributes: Attributes) -> None:
    """Add an event to the current span."""
    if _provider.get() is not None:
        from opentelemetry.trace import get_current_span

        get_current_span().add_event(name, _known(attributes))


def _global_provider() -> trace.TracerProvider | None:
    # Whoever set a provider has imported the API. Other programs need not pay for that import.
    if "opentelemetry.trace" not in sys.modules and "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    is_unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_unset else provider


def _known(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}
