"""Whether the request has anything for a parameter, before the model has written its value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tercel.routing._grounding._cues import flag_cue, mentioned_choices, spare_words
from tercel.routing._grounding._evidence import Passage, Span
from tercel.routing._grounding._moments import Moment
from tercel.routing._grounding._numbers import Quantity
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Search, new_search
from tercel.routing._grounding._tracing import trace_call
from tercel.routing._words import akin
from tercel.tools import Tool

Prospect = Literal["named", "possible", "unlikely", "none"]


def readiness(tool: Tool, passages: Sequence[Passage]) -> int:
    """1 if the request names a choice of `tool`; -1 if it lacks a value that must be copied."""
    search = new_search(tool, passages)
    for parameter in search.parameters:
        if parameter.required and not any(_may_hold(p, parameter) for p in passages):
            return -1
    return int(any(mentioned_choices(parameter, search) for parameter in search.parameters))


def _may_hold(passage: Passage, parameter: Parameter) -> bool:
    if parameter.kind == "number":
        return any(not quantity.loose for quantity in passage.quantities)
    if parameter.kind in ("date", "time"):
        return bool(passage.dates if parameter.kind == "date" else passage.times)
    has_digits = any(character.isdigit() for character in passage.text)
    return not parameter.identifies or bool(passage.codes or passage.quotes or has_digits)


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
