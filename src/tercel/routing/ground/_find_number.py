"""Finding a number, and mending a slip in its unit."""

from __future__ import annotations

import math
from datetime import date
from itertools import pairwise

from tercel.routing._schema import type_of
from tercel.routing.english import Quantity, Reading, same, stems
from tercel.routing.ground._evidence import Passage
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace, is_number

_PARTS_OF_MOMENTS = stems("year month day date hour minute time")
_HARMLESS_ROUNDING = 0.02


def find_number(value: float, parameter: Parameter, search: Search) -> Trace | None:
    if not is_number(value):
        return None
    if trace := _part_of_a_sum(value, parameter, search):
        return trace
    for passage in search.passages:
        trace = _stated(value, parameter, passage, search) or _in_moment(value, parameter, passage)
        if not trace and passage is search.present[-1]:
            trace = _only_candidate(value, parameter, search) or _dictated(value, parameter, search)
        if trace:
            return trace
    return None


def _stated(value: float, parameter: Parameter, passage: Passage, search: Search) -> Trace | None:
    places = [
        q
        for q in passage.quantities
        if q.reads_as(value) or (q.converts_to(value) and not parameter.identifies)
    ]
    if parameter.identifies or parameter.unit:  # "Cancel an order" gives no order number.
        places = [q for q in places if passage.text[q.start : q.end].lower() not in ("a", "an")]
    if passage.origin == "request" and not parameter.required:
        places = [q for q in places if search.is_free(q.start, q.end) or q.others]
        places = [q for q in places if not (q.loose and parameter.is_default(value))]
    if not places:
        return None
    places.sort(
        key=lambda q: (search.wear(passage, q.start, q.end), not q.reads_as(value), q.loose)
    )
    for q in places:
        if _stands(value, q, parameter, search):
            # An amount that is never negative has its sign in the tool, as in `withdraw`.
            is_signed = parameter.is_signed and not parameter.identifies
            if is_signed and all(one.negative for one in places):
                value = -abs(value)
            return Trace.at(value, passage, (q.start, q.end))
    for q in places:
        is_counted = _sharers(parameter, search) and search.wear(passage, q.start, q.end)[0]
        if not is_counted and (number := _in_unit(value, q, parameter)) is not None:
            return Trace.at(number, passage, (q.start, q.end))
    # 90 seconds are not 90 minutes, however sure the model is, nor a whole number of them.
    return Trace(value, "nowhere")


def _stands(value: float, quantity: Quantity, parameter: Parameter, search: Search) -> bool:
    unit = parameter.unit
    if unit is None or quantity.to(unit) is None or quantity.measures(value, unit):
        return True
    return bool(quantity.others and _sharers(parameter, search))


def _sharers(parameter: Parameter, search: Search) -> list[Parameter]:
    """Parameters that may take a share of the same quantity, as `hours` does beside `minutes`."""
    unit = parameter.unit
    others = (other for other in search.parameters if other.unit != unit)
    return [p for p in others if unit and p.unit and p.unit.dimension == unit.dimension]


def _part_of_a_sum(value: float, parameter: Parameter, search: Search) -> Trace | None:
    """`hours=1, minutes=30` for "90 minutes"."""
    unit, request = parameter.unit, search.request
    shares = [(search.written.get(p.name), p.unit) for p in _sharers(parameter, search)]
    rest = sum(number * its.size for number, its in shares if its and is_number(number))
    if not unit or not rest or (not value and not parameter.required):
        return None
    wholes = (q for q in request.quantities if q.measures(value + rest / unit.size, unit))
    return next((Trace.at(value, request, (q.start, q.end)) for q in wholes), None)


def _in_moment(value: float, parameter: Parameter, passage: Passage) -> Trace | None:
    if _PARTS_OF_MOMENTS.isdisjoint(parameter.label | stems(parameter.description)):
        return None
    moments = (*passage.dates, *passage.times)
    found = (m for m in moments if any(value in _parts(reading) for reading in m.readings))
    return next((Trace.at(value, passage, moment.span) for moment in found), None)


def _parts(reading: Reading) -> tuple[int, ...]:
    if isinstance(reading, date):
        return reading.year, reading.month, reading.day
    return reading.hour, reading.minute


def _takes_fractions(parameter: Parameter) -> bool:
    return any(type_of(option) == "number" for option in parameter.options)


def _in_unit(value: float, quantity: Quantity, parameter: Parameter) -> float | None:
    """`quantity` as the parameter takes it, with the sign that the model gave `value`."""
    number = quantity.to(parameter.unit) if parameter.unit else None
    if number is None:
        return None
    number = -number if value < 0 else number
    if same(number, round(number)):
        return round(number)
    if _takes_fractions(parameter):
        return float(f"{number:.12g}")
    if quantity.unit == parameter.unit and abs(value - number) < 1:
        return value
    return (
        round(number) if math.isclose(number, round(number), rel_tol=_HARMLESS_ROUNDING) else None
    )


def _only_candidate(value: float, parameter: Parameter, search: Search) -> Trace | None:
    """The request's one unused quantity of the right dimension, when the model miscalculated."""
    request, unit = search.request, parameter.unit
    if not parameter.required or not unit:
        return None
    free = [
        q
        for q in request.quantities
        if q.to(unit) is not None
        and search.wear(request, q.start, q.end) == (False, False)
        # "For an hour" is a length of time, and "wait a minute" is not.
        and (not q.loose or request.text[: q.start][-4:].lower().endswith(("for ", "in ", "to ")))
    ]
    if len(free) != 1 or search.claims(free[0], but=value) or _is_half_read(free[0], request):
        return None
    number = _in_unit(value, free[0], parameter)
    if number is None or _is_worked_out(abs(value), abs(number), free[0], parameter, search):
        return None
    return Trace.at(number, request, (free[0].start, free[0].end))


def _is_half_read(quantity: Quantity, request: Passage) -> bool:
    """Whether a number next to `quantity` may belong to it, as in "2 hours 15"."""
    return any(
        quantity in (one, other) and request.text[one.end : other.start].strip() in ("", "and")
        for one, other in pairwise(q for q in request.quantities if not q.loose or q == quantity)
    )


def _is_worked_out(
    value: float, number: float, quantity: Quantity, parameter: Parameter, search: Search
) -> bool:
    """Whether `value` follows from `number` and one more: "3 rounds of 5 minutes", "5 more"."""
    for passage in search.passages:
        for other in passage.quantities:
            term = (parameter.unit and other.to(parameter.unit)) or other.value
            if other is quantity or not term or (other.loose and term == 1):
                continue
            results = [number + term, abs(number - term)]
            if passage is search.request:
                results += [number * term, number / term]
            if any(same(value, result) for result in results):
                return True
    return False


def _dictated(value: float, parameter: Parameter, search: Search) -> Trace | None:
    """An id that was read out, of which the model wrote only a part: 1 for "one oh two"."""
    request = search.request
    for q in request.quantities if parameter.identifies else ():
        is_part = request.text[q.start].isalpha() and str(value) in str(q.value)
        if is_part and q.value != value and search.wear(request, q.start, q.end) == (False, False):
            return Trace.at(q.value, request, (q.start, q.end))
    return None
