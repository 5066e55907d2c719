"""Grounding: every argument is traced to where it came from, or is not passed on."""

from tercel.routing._grounding._cues import mentioned_choices
from tercel.routing._grounding._evidence import (
    Passage,
    Span,
    Word,
    passages,
    quoted_spans,
    request_start,
)
from tercel.routing._grounding._parameters import Parameter, parameters_of
from tercel.routing._grounding._prospects import Prospect, prospects, readiness
from tercel.routing._grounding._trace import Source, Trace, new_search, overlaps
from tercel.routing._grounding._tracing import TracedCall, trace_call

__all__ = [
    "Parameter",
    "Passage",
    "Prospect",
    "Source",
    "Span",
    "Trace",
    "TracedCall",
    "Word",
    "mentioned_choices",
    "new_search",
    "overlaps",
    "parameters_of",
    "passages",
    "prospects",
    "quoted_spans",
    "readiness",
    "request_start",
    "trace_call",
]
