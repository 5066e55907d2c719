"""Grounding: every argument is traced to where it came from, or is not passed on."""

from tercel.routing._grounding._evidence import Passage, Span, passages, quoted_spans, request_start
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Source, Trace, overlaps
from tercel.routing._grounding._tracing import TracedCall, trace_call

__all__ = [
    "Parameter",
    "Passage",
    "Source",
    "Span",
    "Trace",
    "TracedCall",
    "overlaps",
    "passages",
    "quoted_spans",
    "request_start",
    "trace_call",
]
