"""Tracing each argument of a call to the conversation, to a default, or to nowhere.

A value that is found nowhere may still be rightly derived: a currency's code, a shell command, the
cards in a deck. What tells it from an invention is the kind of parameter, and the model's own odds
of it: a model is sure of what follows from the request, and spreads its odds over what does not.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tercel.routing._grounding._dates import Moment
from tercel.routing._grounding._evidence import Passage, Span, Word
from tercel.routing._grounding._find_number import find_date, find_number, find_time
from tercel.routing._grounding._find_text import find_text, find_words
from tercel.routing._grounding._numbers import Quantity
from tercel.routing._grounding._parameters import Parameter, parameters_of
from tercel.routing._grounding._trace import Search, Source, Trace
from tercel.routing._words import akin, stems
from tercel.tools import Tool

Prospect = Literal["named", "possible", "unlikely", "none"]

_SURE = 0.5
_VERY_SURE = 0.85
_ABBREVIATION = re.compile(r"[A-Z]{1,5}(?:[./][A-Z]{1,4})?|[a-z]{2}(?:[-_][A-Z]{2})?|\w+/\w+")
_EXAMPLE = re.compile(r"\b(?:e\.?g\b|such as|for example|for instance|like|example)(.*)", re.I)
_FLAG_FILLER = stems("include show use enable get return whether true false default flag set")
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
) -> TracedCall:
    """Ground one call. `odds` are the model's own for each value, where they are known."""
    search = new_search(tool, passages, spent)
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


def prospects(
    tool: Tool, arguments: Mapping[str, Any], passages: Sequence[Passage], spent: Sequence[Span]
) -> dict[str, Prospect]:
    """For each optional parameter that may follow `arguments`, how likely it is to be grounded."""
    search = new_search(tool, passages, spent)
    left = list(search.parameters)
    while left and any(parameter.name in arguments for parameter in left):
        left.pop(0)
    if any(parameter.required for parameter in left):
        return {}
    search.taken += trace_call(tool, arguments, {}, passages, spent).spans
    return {parameter.name: _prospect(parameter, search) for parameter in left}


def _prospect(parameter: Parameter, search: Search) -> Prospect:
    request = search.request
    inner = parameter.item() if parameter.kind == "list" else parameter
    spare = spare_words(search)
    is_named = any(akin(word.stem, label) for word in spare for label in parameter.label)
    elsewhere = any(passage.origin != "request" for passage in search.passages)
    if inner.kind in ("number", "date", "time"):
        found: dict[str, Sequence[Quantity | Moment]] = {
            "number": request.quantities,
            "date": request.dates,
            "time": request.times,
        }
        free = [one for one in found[inner.kind] if search.is_free(one.start, one.end)]
        if any(not getattr(one, "loose", False) for one in free):
            return "named" if is_named else "possible"
        shared = inner.kind != "number" and found[inner.kind]
        return "possible" if shared else "unlikely" if free or elsewhere or is_named else "none"
    if inner.kind == "choice" and mentioned_choices(inner, search):
        return "named"
    if inner.kind == "flag" and (cue := flag_cue(inner, search)):
        return "named" if any(akin(cue.stem, label) for label in inner.label) else "possible"
    if not spare and not elsewhere:
        return "none"
    return "unlikely" if inner.kind in ("flag", "choice") or not spare else "possible"


def new_search(tool: Tool, passages: Sequence[Passage], spent: Sequence[Span] = ()) -> Search:
    return Search(passages, stems(tool.name), parameters_of(tool), [], spent)


def spare_words(search: Search) -> list[Word]:
    """The request's words that neither name the tool nor have been used for a value."""
    return [
        word
        for word in search.request.words
        if word.meaningful
        and search.is_free(word.start, word.end)
        and not any(akin(word.stem, own) for own in search.own_words)
    ]


def mentioned_choices(parameter: Parameter, search: Search) -> list[Trace]:
    """The parameter's choices that the request names, in words not used for anything else."""
    named = (c for c in parameter.choices if isinstance(c, str) and stems(c))
    traces = (find_words(choice, search.request, search) for choice in named)
    return [t for t in traces if t and all(search.is_free(*span) for span in t.spans)]


def flag_cue(parameter: Parameter, search: Search) -> Word | None:
    """A word of the request that brings up what a flag is about."""
    about = (parameter.label | stems(parameter.description)) - _FLAG_FILLER
    label = parameter.label - _FLAG_FILLER
    words = spare_words(search)
    cues = (w for topic in (label, about) for w in words if any(akin(w.stem, s) for s in topic))
    return next(cues, None)


def _keeps(trace: Trace, required: bool) -> bool:
    return trace.source != "nowhere" and (required or trace.source != "default")


def _trace(value: Any, parameter: Parameter, odds: float | None, search: Search) -> Trace:
    if isinstance(value, list | dict) and value:
        return _trace_parts(value, parameter, odds, search)
    trace = _find(value, parameter, search)
    if trace is None:
        trace = Trace(value, _unfound(value, parameter, odds, search))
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
        is_code = trace.source == "derived" and _ABBREVIATION.fullmatch(str(trace.value))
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


def _unfound(value: Any, parameter: Parameter, odds: float | None, search: Search) -> Source:
    if value is None or parameter.is_default(value):
        return "default"
    if parameter.choices and value not in parameter.choices:
        return "nowhere"
    if parameter.required:
        return "derived" if _follows(value, parameter, odds) else "nowhere"
    is_closed = parameter.choices or _ABBREVIATION.fullmatch(str(value))
    is_sure = odds is None or odds >= _VERY_SURE
    return "derived" if is_closed and is_sure and spare_words(search) else "nowhere"


def _follows(value: Any, parameter: Parameter, odds: float | None) -> bool:
    """Whether a required value that is found nowhere follows from the request all the same."""
    if isinstance(value, bool) or len(parameter.choices) == 1:
        return True
    if parameter.choices:
        return odds is None or odds >= _SURE
    if value in ("", [], {}) or parameter.kind in ("date", "time"):
        return False
    is_explained = re.search(rf"(?<!\w){re.escape(str(value))}(?!\w)", parameter.description)
    if parameter.identifies:
        return bool(is_explained) and isinstance(value, int) and (odds or 0) >= _SURE
    if isinstance(value, str) and (parameter.is_composed or _ABBREVIATION.fullmatch(value)):
        return odds is None or parameter.is_composed or odds >= _SURE / 2
    examples = _EXAMPLE.search(parameter.description)
    if is_explained and examples and str(value) in examples[1]:
        return False
    return bool(is_explained) if odds is None else odds >= _SURE
