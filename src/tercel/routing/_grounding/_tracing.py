"""Tracing each argument of a call to the conversation, to a default, or to nowhere."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercel.routing._grounding._cues import denies_flag, flag_cue
from tercel.routing._grounding._derivation import ABBREVIATION, abbreviated_name, unfound_source
from tercel.routing._grounding._evidence import Passage, Span
from tercel.routing._grounding._find_choice import as_listed, find_choice, find_code
from tercel.routing._grounding._find_moment import find_date, find_time
from tercel.routing._grounding._find_number import find_number
from tercel.routing._grounding._find_text import find_text, without_example
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._roles import with_roles_mended
from tercel.routing._grounding._trace import Likeness, Search, Source, Trace, new_search
from tercel.routing._words import stem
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
    search.written = arguments
    known = {parameter.name: parameter for parameter in search.parameters}
    extra = [Parameter(name, {}, True, tool.parameters) for name in arguments if name not in known]
    traces: dict[str, Trace] = {}
    for parameter in (*known.values(), *extra):
        if parameter.name in arguments:
            value = arguments[parameter.name]
            traces[parameter.name] = _trace(value, parameter, odds.get(parameter.name), search)
    traces = with_roles_mended(traces, known, search)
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
    if isinstance(value, str):
        value = without_example(value, parameter, search)
    trace = find_code(value, parameter, odds, search) if type(value) is int else None
    trace = trace or _find(value, parameter, search)
    if trace is None:
        source = unfound_source(value, parameter, odds, search)
        trace = Trace(value, source, spans=abbreviated_name(value, search) * (source == "derived"))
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
    elif _is_collection(parameter):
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


def _is_collection(parameter: Parameter) -> bool:
    """A name that nobody gave can be left out of a list; a part of a row or a command cannot."""
    item = parameter.item()
    is_row = any("prefixItems" in option for option in parameter.options)
    return item.kind in ("text", "choice") and not item.is_program and not is_row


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
        if cue is None:
            return None
        is_wanted = value and not denies_flag(parameter, cue, search)
        return Trace.at(is_wanted, search.request, (cue.start, cue.end))
    if isinstance(value, int | float):
        return find_number(value, parameter, search)
    if value == [] and (places := search.request.places(stem("empty"))):
        return Trace.at(value, search.request, places[0])
    if not isinstance(value, str):
        return None
    if parameter.choices:
        return find_choice(value, parameter, search)
    if parameter.kind in ("date", "time"):
        find = find_date if parameter.kind == "date" else find_time
        # The description may allow a word beside its format, such as "latest".
        is_word = value.isalpha() and value in parameter.description
        return find(value, parameter, search) or (
            find_text(value, parameter, search) if is_word else None
        )
    if re.search(r"\d", value) and len(value.split()) <= 4 and not parameter.identifies:
        if trace := find_date(value, parameter, search):
            return trace
        if re.match(r"\d\d?:\d\d", value) and (trace := find_time(value, parameter, search)):
            return trace
        if re.fullmatch(r"-?\d{1,15}(?:\.\d+)?", value):
            return _find_numeral(value, parameter, search)
    trace = find_text(value, parameter, search)
    return trace and replace(trace, value=as_listed(trace.value, parameter, search))


def _find_numeral(value: str, parameter: Parameter, search: Search) -> Trace | None:
    """A number as text. The zeros in front of a postcode are part of it."""
    number = float(value) if "." in value else int(value)
    trace = find_number(number, replace(parameter, schema={}, name=""), search)
    if trace is None:
        return None
    is_padded = trace.excerpt.isdigit() and trace.excerpt.lstrip("0") == value
    return replace(trace, value=trace.excerpt if is_padded else value)
