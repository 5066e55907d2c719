"""Finding a number, a date or a time of day, and mending a slip in its unit or its calendar."""

from __future__ import annotations

import re
from datetime import date, time

from tercel.routing._grounding._dates import Moment, find_dates, find_times
from tercel.routing._grounding._evidence import Passage
from tercel.routing._grounding._numbers import Quantity, same
from tercel.routing._grounding._parameters import Parameter
from tercel.routing._grounding._trace import Search, Trace
from tercel.routing._schema import type_of

ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_ISO_CLOCK = re.compile(r"(?<=[T ])\d\d:\d\d")
_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d)?")
_TWELVE_HOUR = re.compile(r"\b(?:am ?/ ?pm|12[- ]hour)", re.IGNORECASE)


def find_number(value: float, parameter: Parameter, search: Search) -> Trace | None:
    for passage in search.passages:
        places = [q for q in passage.quantities if q.reads_as(value) or q.converts_to(value)]
        if passage.origin == "request" and not parameter.required:
            places = [q for q in places if search.is_free(q.start, q.end) or q.others]
            places = [q for q in places if not (q.loose and parameter.is_default(value))]
        places.sort(key=lambda q: (search.wear(passage, q.start, q.end), not q.reads_as(value)))
        if places:
            right = (_in_unit(q, parameter, search) for q in places)
            converted = [value if number is None else number for number in right]
            best = next((i for i, number in enumerate(converted) if _near(number, value)), 0)
            mended = value if _near(converted[best], value) else converted[best]
            return Trace.at(mended, passage, (places[best].start, places[best].end))
        for moment in (*passage.dates, *passage.times):
            if any(value in _parts(reading) for reading in moment.readings):
                return Trace.at(value, passage, (moment.start, moment.end))
        if passage.origin == "request" and (trace := _only_candidate(parameter, search)):
            return trace
    return None


def _near(one: float, other: float) -> bool:
    return same(abs(one), abs(other)) or abs(abs(one) - abs(other)) <= 5e-3 * abs(other)


def _parts(reading: date | time) -> tuple[int, ...]:
    if isinstance(reading, date):
        return reading.year, reading.month, reading.day
    return reading.hour, reading.minute


def _in_unit(quantity: Quantity, parameter: Parameter, search: Search) -> float | None:
    """`quantity` in the parameter's unit, unless other parameters share the job."""
    unit = parameter.unit
    if unit is None or (number := quantity.to(unit)) is None:
        return None
    others = [p.unit for p in search.parameters if p.unit and p.unit != unit]
    if quantity.others and any(other.dimension == unit.dimension for other in others):
        return None
    if same(number, round(number)):
        return round(number)
    takes_fractions = any(type_of(option) == "number" for option in parameter.options)
    return float(f"{number:.12g}") if takes_fractions else None


def _only_candidate(parameter: Parameter, search: Search) -> Trace | None:
    """The request's one unused quantity of the right dimension, when the model miscalculated."""
    request = search.request
    candidates = [
        Trace.at(number, request, (q.start, q.end))
        for q in request.quantities
        if search.wear(request, q.start, q.end) == (False, False)
        and (number := _in_unit(q, parameter, search)) is not None
    ]
    return candidates[0] if len(candidates) == 1 and parameter.required else None


def find_date(value: str, parameter: Parameter, search: Search) -> Trace | None:
    """Find a date, alone or with a time. The request's own date overrules the model's."""
    written = find_dates(
        value, Passage("request", value, search.request.today).quantities, search.request.today
    )
    wanted = written[0].readings if written else ()
    if not (is_iso := bool(ISO_DATE.match(value))) and parameter.kind != "date":
        return next(
            filter(None, (_match(value, wanted, p, p.dates, search) for p in search.passages)), None
        )
    rest = _mend_clock(value[10:], search) if is_iso else ""
    for passage in search.passages:
        if trace := _match(value, wanted, passage, passage.dates, search):
            text = value[:10] if is_iso else wanted[0].isoformat()
            return Trace(text + rest, trace.source, trace.excerpt, trace.spans)
        if passage.origin == "request" and (moment := _unused_date(wanted, parameter, search)):
            text = moment.readings[0].isoformat() + rest
            return Trace.at(text, passage, (moment.start, moment.end))
    for passage in search.passages:  # "In 2024" or "in March 2024" starts or ends on some day.
        if is_iso and (year := re.search(rf"(?<![\d/-]){value[:4]}(?![\d/-])", passage.text)):
            return None if passage.dates else Trace.at(value, passage, year.span())
    return None


def _unused_date(
    wanted: tuple[date | time, ...], parameter: Parameter, search: Search
) -> Moment | None:
    request = search.request
    taken = list(search.taken)
    free = []
    for moment in request.dates:  # The two ends of a range share a span, and are taken in turn.
        if (moment.start, moment.end) in taken:
            taken.remove((moment.start, moment.end))
        elif search.wear(request, moment.start, moment.end) != (True, True):
            free.append(moment)
    days = {_parts(reading)[1:] for reading in wanted}
    free.sort(
        key=lambda m: (
            _parts(m.readings[0])[1:] not in days,
            search.wear(request, m.start, m.end)[1],
        )
    )
    # 03/04/2027 is two dates; only the model's own reading of it may stand.
    return next((moment for moment in free if len(moment.readings) == 1), None)


def _mend_clock(rest: str, search: Search) -> str:
    times = search.request.times
    if len(times) == 1 and (clock := _ISO_CLOCK.search(rest)):
        readings = [reading.strftime("%H:%M") for reading in times[0].readings]
        return rest if clock[0] in readings else rest.replace(clock[0], readings[0], 1)
    return rest


def find_time(value: str, parameter: Parameter, search: Search) -> Trace | None:
    written = find_times(value)
    wanted = written[0].readings if written else ()
    is_24_hour = parameter.kind == "time" and not _TWELVE_HOUR.search(parameter.description)
    if is_24_hour and _CLOCK.fullmatch(value):
        wanted = wanted[:1]

    described = parameter.description.upper()
    has_seconds = value.count(":") == 2 and ("HH:MM" not in described or ":SS" in described)

    def spelled(reading: date | time) -> str:
        clock = "%H:%M:%S" if has_seconds else "%H:%M"
        return reading.strftime(clock) if is_24_hour else value

    request = search.request
    free = [m for m in request.times if search.wear(request, m.start, m.end) == (False, False)]
    for passage in search.passages:
        if trace := _match(value, wanted, passage, passage.times, search):
            return Trace(spelled(wanted[0]), trace.source, trace.excerpt, trace.spans)
        if passage is request and is_24_hour and len(free) == 1:
            return Trace.at(spelled(free[0].readings[0]), request, (free[0].start, free[0].end))
    return None


def _match(
    value: str,
    wanted: tuple[date | time, ...],
    passage: Passage,
    moments: list[Moment],
    search: Search,
) -> Trace | None:
    places = [(m.start, m.end) for m in moments if not set(m.readings).isdisjoint(wanted)]
    if not places:
        return None
    return Trace.at(value, passage, min(places, key=lambda span: search.wear(passage, *span)))
