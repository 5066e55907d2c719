"""Grounding: every argument is traced to where it came from, or is not passed on."""

from tercel.routing.ground._evidence import Passage, passages, request_start
from tercel.routing.ground._parameters import Parameter, parameters_of
from tercel.routing.ground._trace import IsImplied, Source, Trace, overlaps
from tercel.routing.ground._tracing import TracedCall, trace_call

__all__ = [
    "IsImplied",
    "Parameter",
    "Passage",
    "Source",
    "Trace",
    "TracedCall",
    "overlaps",
    "parameters_of",
    "passages",
    "request_start",
    "trace_call",
]
