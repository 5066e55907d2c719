"""Tracing each argument of a call to the conversation, to a default, or to nowhere."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercel.messages import ToolCall
from tercel.routing.english import WORD, stem, stems
from tercel.routing.ground._evidence import Passage, Span
from tercel.routing.ground._find_moment import (
    find_date,
    find_time,
    is_near_today,
    with_times_in_order,
)
from tercel.routing.ground._find_number import find_number
from tercel.routing.ground._find_path import at_any_depth
from tercel.routing.ground._find_text import find_text, find_words
from tercel.routing.ground._parameters import Parameter, parameters_of
from tercel.routing.ground._trace import IsImplied, Search, Source, Trace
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
    def plain(self) -> ToolCall:
        return ToolCall(self.tool.name, self.arguments)

    @property
    def names_for_ids(self) -> list[str]:
        """The parameters for an id that have words of the user's instead."""
        return [
            name
            for name, value in self.arguments.items()
            if "id" in stems(name) and isinstance(value, str) and value.replace(" ", "").isalpha()
            if self.traces[name].source in ("request", "derived")
        ]

    @property
    def sources(self) -> set[Source]:
        return {self.traces[name].source for name in self.arguments}

    @property
    def spans(self) -> list[Span]:
        return [span for name in self.arguments for span in self.traces[name].spans]


def trace_call(
    tool: Tool,
    arguments: Mapping[str, Any],
    odds: Mapping[str, float],
    passages: Sequence[Passage],
    spent: Sequence[Span],
    is_implied: IsImplied,
) -> TracedCall:
    """Ground one call. `odds` are the model's own for each value, where they are known."""
    search = Search(passages, tool, parameters_of(tool), spent, arguments, is_implied)
    known = {parameter.name: parameter for parameter in search.parameters}
    extra = [Parameter(name, {}, True, tool.parameters) for name in arguments if name not in known]
    traces: dict[str, Trace] = {}
    for parameter in (*known.values(), *extra):
        if parameter.name in arguments:
            value = arguments[parameter.name]
            traces[parameter.name] = _trace(value, parameter, odds.get(parameter.name), search)
    traces = with_times_in_order(traces)
    kept = {
        name: trace.value
        for name, trace in traces.items()
        if _keeps(trace, name not in known or known[name].required)
    }

    def is_wanted(parameter: Parameter) -> bool:
        """A date that the request implies, but that cannot be trusted, is asked for."""
        trace = traces.get(parameter.name)
        is_unread = trace and trace.source == "nowhere" and parameter.kind == "date"
        return parameter.required or bool(
            is_unread and is_implied(parameter, arguments[parameter.name], None)
        )

    missing = tuple(p for p in known.values() if p.name not in kept and is_wanted(p))
    return TracedCall(tool, kept, traces, missing)


def _keeps(trace: Trace, required: bool) -> bool:
    return trace.source != "nowhere" and (required or trace.source != "default")


def _trace(value: Any, parameter: Parameter, odds: float | None, search: Search) -> Trace:
    if isinstance(value, list | dict) and value:
        return _trace_parts(value, parameter, odds, search)
    if (trace := _find(value, parameter, search)) is None:
        trace = Trace(value, _unfound_source(value, parameter, odds, search))
    if parameter.is_program and trace.source != "nowhere" and isinstance(trace.value, str):
        trace = replace(trace, value=at_any_depth(trace.value, parameter, search))
    search.taken += trace.spans
    return trace


def _unfound_source(value: Any, parameter: Parameter, odds: float | None, search: Search) -> Source:
    """A currency's code, a command or a translation is rightly found nowhere. An id never is."""
    if value is None:
        return "nowhere" if parameter.required and not parameter.is_nullable else "default"
    if parameter.is_default(value):
        return "default"
    if parameter.choices:
        is_only = parameter.required and parameter.choices == [value]
        follows = is_only or (
            value in parameter.choices and search.is_implied(parameter, value, odds)
        )
    elif parameter.identifies or value in ([], {}) or not WORD.search(str(value)):
        follows = False
    elif parameter.kind == "date":
        # The model knows no calendar, but it knows "tomorrow" in any language.
        follows = is_near_today(value, search) and search.is_implied(parameter, value, None)
    else:
        follows = parameter.is_program or search.is_implied(parameter, value, odds)
    return "derived" if follows else "nowhere"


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
        # One thing is replaced with nothing, as in {"old": "a line", "new": ""}.
        for key in (key for key in value if value[key] == "" and key.startswith("new")):
            if (old := traces.get(f"old{key[3:]}")) and old.is_found:
                traces[key] = Trace("", "default")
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
        source,
        " ".join(trace.excerpt for trace in found),
        tuple(span for trace in found for span in trace.spans),
    )


def _is_collection(parameter: Parameter) -> bool:
    """A name that nobody gave can be left out of a list; a part of a row or a command cannot."""
    item = parameter.item()
    is_row = any("prefixItems" in option for option in parameter.options)
    return item.kind in ("text", "choice") and not item.is_program and not is_row


def _given_items(traces: Mapping[int, Trace]) -> dict[int, Trace]:
    """The items that the conversation gives, as often as it gives them, or implies."""
    kept: dict[int, Trace] = {}
    for key, trace in traces.items():
        is_echo = trace.source in ("request", "derived") and trace in kept.values()
        if trace.source not in ("default", "nowhere") and not is_echo:
            kept[key] = trace
    return kept


def _find(value: Any, parameter: Parameter, search: Search) -> Trace | None:
    if isinstance(value, int | float):
        return find_number(value, parameter, search)
    if value == [] and (places := search.request.places(stem("empty"))):
        return Trace.at(value, search.request, places[0])
    if not isinstance(value, str):
        return None
    if parameter.choices:
        named = (find_words(value, passage, search, 0.5) for passage in search.passages)
        return next(filter(None, named), None) if value in parameter.choices else None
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
    return find_text(value, parameter, search)


def _find_numeral(value: str, parameter: Parameter, search: Search) -> Trace | None:
    """A number as text. The zeros in front of a postcode are part of it."""
    number = float(value) if "." in value else int(value)
    trace = find_number(number, replace(parameter, schema={}, name=""), search)
    if trace is None:
        return None
    is_padded = trace.excerpt.isdigit() and trace.excerpt.lstrip("0") == value
    return replace(trace, value=trace.excerpt if is_padded else value)
