"""Tracing each argument of a call to the conversation, to a default, or to nowhere."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercel.routing._grounding._cues import flag_cue, mentioned_choices
from tercel.routing._grounding._derivation import ABBREVIATION, unfound_source
from tercel.routing._grounding._evidence import Passage, Span
from tercel.routing._grounding._find_number import find_date, find_number, find_time
from tercel.routing._grounding._find_text import find_text, find_words
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Likeness, Search, Source, Trace, new_search
from tercel.tools import Tool

_WEAKEST_FIRST: tuple[Source, ...] = (
    "nowhere",
    "derived",
    "instructions",
    "history",
    "result",
    "request",
    "default",
)


@dataclass(frozen=True)
class TracedCall:
    """A call after grounding.

    Attributes:
        arguments: what is kept, with any corrections.
        traces: one for each argument that the model wrote, kept or not.
        missing: required parameters that have no grounded value.
    """

    tool: Tool
    arguments: dict[str, Any]
    traces: dict[str, Trace]
    missing: tuple[Parameter, ...]

    @property
    def spans(self) -> list[Span]:
        return [span for name in self.arguments for span in self.traces[name].spans]


def trace_call(
    tool: Tool,
    arguments: Mapping[str, Any],
    odds: Mapping[str, float],
    passages: Sequence[Passage],
    spent: Sequence[Span] = (),
    likeness: Likeness | None = None,
) -> TracedCall:
    """Ground one call. `odds` are the model's own for each value, where they are known."""
    search = new_search(tool, passages, spent, likeness)
    known = {parameter.name: parameter for parameter in search.parameters}
    extra = [Parameter(name, {}, True, tool.parameters) for name in arguments if name not in known]
    traces: dict[str, Trace] = {}
    for parameter in (*known.values(), *extra):
        if parameter.name in arguments:
            value = arguments[parameter.name]
            traces[parameter.name] = _trace(value, parameter, odds.get(parameter.name), search)
    kept = {
        name: trace.value
        for name, trace in traces.items()
        if _keeps(trace, name not in known or known[name].required)
    }
    missing = tuple(p for p in known.values() if p.required and p.name not in kept)
    return TracedCall(tool, kept, traces, missing)


def _keeps(trace: Trace, required: bool) -> bool:
    return trace.source != "nowhere" and (required or trace.source != "default")


def _trace(value: Any, parameter: Parameter, odds: float | None, search: Search) -> Trace:
    if isinstance(value, list | dict) and value:
        return _trace_parts(value, parameter, odds, search)
    trace = _find(value, parameter, search)
    if trace is None:
        trace = Trace(value, unfound_source(value, parameter, odds, search))
    search.taken += trace.spans
    return trace


def _trace_parts(
    value: list[Any] | dict[str, Any], parameter: Parameter, odds: float | None, search: Search
) -> Trace:
    parts: dict[Any, Parameter]
    if isinstance(value, list):
        parts = dict.fromkeys(range(len(value)), parameter.item())
    else:
        parts = {key: parameter.field(key) for key in value}
    each = None if odds is None else odds ** (1 / len(parts))
    traces = {key: _trace(value[key], part, each, search) for key, part in parts.items()}
    kept = traces
    if isinstance(value, dict):
        kept = {key: t for key, t in traces.items() if parts[key].required or _keeps(t, False)}
    elif parameter.item().kind in ("text", "choice"):
        # A name that nobody gave can be left out of a list; a number in a row cannot.
        kept = _given_items(traces) or traces
    found = [trace for trace in kept.values() if trace.is_found]
    sources = {trace.source for trace in kept.values()}
    source: Source = next((s for s in _WEAKEST_FIRST if s in sources), "nowhere")
    if found and source == "derived":
        source = found[0].source
    values = {key: trace.value for key, trace in kept.items()}
    return Trace(
        list(values.values()) if isinstance(value, list) else values,
        source if found or parameter.required or source == "default" else "nowhere",
        " ".join(trace.excerpt for trace in found),
        tuple(span for trace in found for span in trace.spans),
    )


def _given_items(traces: Mapping[int, Trace]) -> dict[int, Trace]:
    """The items that the conversation gives, as often as it gives them, and any derived codes."""
    if not any(trace.is_found for trace in traces.values()):
        return {}
    kept: dict[int, Trace] = {}
    for key, trace in traces.items():
        is_code = trace.source == "derived" and ABBREVIATION.fullmatch(str(trace.value))
        is_echo = trace.source == "request" and trace in kept.values()
        if (trace.is_found or is_code) and not is_echo:
            kept[key] = trace
    return kept


def _find(value: Any, parameter: Parameter, search: Search) -> Trace | None:
    if isinstance(value, bool):
        cue = flag_cue(parameter, search)
        return Trace.at(value, search.request, (cue.start, cue.end)) if cue else None
    if isinstance(value, int | float):
        return find_number(value, parameter, search)
    if not isinstance(value, str):
        return None
    if parameter.choices:
        return _find_choice(value, parameter, search)
    if parameter.kind == "date":
        return find_date(value, parameter, search)
    if parameter.kind == "time":
        return find_time(value, parameter, search)
    if re.search(r"\d", value) and len(value.split()) <= 4 and not parameter.identifies:
        if trace := find_date(value, parameter, search):
            return trace
        if re.match(r"\d\d?:\d\d", value) and (trace := find_time(value, parameter, search)):
            return trace
        if re.fullmatch(r"-?\d{1,15}(?:\.\d+)?", value):
            number = find_number(float(value), replace(parameter, schema={}, name=""), search)
            return number and replace(number, value=value)
    return find_text(value, parameter, search)


def _find_choice(value: str, parameter: Parameter, search: Search) -> Trace | None:
    if value not in parameter.choices:
        return None
    if trace := find_words(value, search.request, search):
        return trace
    named = mentioned_choices(parameter, search)
    fresh = [t for t in named if not any(search.wear(search.request, *s)[1] for s in t.spans)]
    if len(fresh) == 1:
        return fresh[0]
    return next(filter(None, (find_words(value, p, search) for p in search.passages[1:])), None)
