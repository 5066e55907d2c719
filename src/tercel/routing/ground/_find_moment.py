"""Finding a date or a time of day, and mending a slip in the calendar or the clock."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta

from tercel.routing.english import UNITS, Moment, Reading, find_times, minutes_of
from tercel.routing.ground._evidence import Passage
from tercel.routing.ground._parameters import Parameter
from tercel.routing.ground._trace import Search, Trace, overlaps

_NEAR_DAYS = timedelta(days=2)
_ISO = re.compile(r"(\d{4}-(\d\d)-(\d\d))(?:([T ])(\d\d:\d\d)([\d:.+-]*Z?))?")
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d))?([.+-][\d:.+-]+|Z)?")
_TWELVE_HOUR = re.compile(r"\b(?:am ?/ ?pm|12[- ]hour)", re.IGNORECASE)
_ZONE = re.compile(r"\b(?:UTC|GMT|[A-Z]{1,2}[SDE]T|[EP]T|(?i:eastern|pacific|time ?zone))\b")


def find_date(value: str, parameter: Parameter, search: Search) -> Trace | None:
    """Find a date, alone or with a time. The request's own date overrules the model's."""
    iso = _ISO.fullmatch(value)
    written = Passage("request", iso[1] if iso else value, search.request.today)
    wanted = written.dates[0].readings if written.dates else ()
    if iso:
        trace = _find_day(wanted, (int(iso[2]), int(iso[3])), value, search)
        if iso[5]:  # The end of a meeting falls on the day of its start, as that was corrected.
            trace = trace or search.days.get(iso[1]) or next(iter(search.days.values()), None)
        if not trace:
            return _in_year(value, search)
        search.days[iso[1]] = trace
        if not iso[5]:
            return trace
        clock = _find_clock(iso[5], value, search, search.present)
        text = f"{trace.value}{iso[4]}{clock.value if clock else iso[5]}{iso[6]}"
        return replace(trace, value=text, spans=(*trace.spans, *(clock.spans if clock else ())))
    if parameter.kind == "date" and wanted and not written.times:
        return _find_day(wanted, _month_and_day(wanted[0]), value, search)
    found = (_match(wanted, passage, passage.dates, search) for passage in search.passages)
    return next((replace(trace, value=value) for trace in found if trace), None)


def is_near_today(value: object, search: Search) -> bool:
    with suppress(ValueError):
        return abs(date.fromisoformat(str(value)[:10]) - search.request.today) <= _NEAR_DAYS
    return False


def with_times_in_order(traces: Mapping[str, Trace]) -> dict[str, Trace]:
    """Put an end that falls before its start on the start's day: "tomorrow 12:30 to 2"."""
    mended, moments = dict(traces), {}
    for name, trace in traces.items():
        with suppress(TypeError, ValueError):
            if trace.is_found and len(trace.value) >= len("2000-01-01 00:00"):
                moments[name] = datetime.fromisoformat(trace.value).replace(tzinfo=None)
    if len(moments) != 2:
        return mended
    (first, start), (last, end) = moments.items()
    # With a day of its own in the request, the order is the user's.
    if end < start and len({*traces[first].spans, *traces[last].spans}) <= 3:
        end = datetime.combine(start.date(), end.time())
        end += timedelta(hours=12 * (end < start))
        end += timedelta(hours=12 * (end < start))
        text = traces[last].value
        mended[last] = replace(traces[last], value=end.isoformat(text[10], "minutes") + text[16:])
    return mended


def _find_day(
    wanted: Sequence[Reading], day: tuple[int, int], value: str, search: Search
) -> Trace | None:
    for passage in search.passages:
        if trace := _match(wanted, passage, _candidates(passage, search), search):
            return replace(trace, value=trace.value.isoformat())
        if passage is search.present[-1] and (trace := _unused_date(day, value, search)):
            return trace
    return None


def _candidates(passage: Passage, search: Search) -> list[Moment]:
    """In "Today is 5 March 2027, book Friday", a tool with one date is meant to get Friday."""
    if passage is not search.request or sum(p.kind == "date" for p in search.parameters) != 1:
        return passage.dates
    told = [span for span, _ in passage.statements_of_today]
    days = [moment for moment in passage.dates if not moment.is_period]
    return [moment for moment in days if not overlaps(moment.span, told)] or days


def _in_year(value: str, search: Search) -> Trace | None:
    """A period such as "in March 2024" starts or ends on some day."""
    for passage in search.passages:
        if year := re.search(rf"(?<![\d/-]){value[:4]}(?![\d/-])", passage.text):
            return None if passage.dates else Trace.at(value, passage, year.span())
    return None


def _month_and_day(reading: Reading) -> tuple[int, int]:
    return (reading.month, reading.day) if isinstance(reading, date) else (0, 0)


def _unused_date(day: tuple[int, int], value: str, search: Search) -> Trace | None:
    request = search.request
    taken = list(search.taken)
    others = (_ISO.fullmatch(other) for other in search.other_texts(value))
    claimed = {(int(other[2]), int(other[3])) for other in others if other} - {day}
    free = []
    # The two ends of a range share a span, and are taken in turn.
    for moment in _candidates(request, search):
        if moment.span in taken:
            taken.remove(moment.span)
        elif search.wear(request, *moment.span) != (True, True):
            free.append(moment)
    free.sort(key=lambda moment: search.wear(request, *moment.span)[1])
    # The model most often has the day right, and only the year wrong.
    choices = [(m, one) for m in free for one in m.readings if _month_and_day(one) == day]
    choices += [
        (moment, moment.readings[0])
        for moment in free
        if not moment.ambiguous
        and claimed.isdisjoint(map(_month_and_day, moment.readings))
        and not (moment.counted and search.claims(moment.counted))
    ]
    return next((Trace.at(one.isoformat(), request, m.span) for m, one in choices), None)


def find_time(value: str, parameter: Parameter, search: Search) -> Trace | None:
    is_24_hour = parameter.kind == "time" and not _TWELVE_HOUR.search(parameter.description)
    described = parameter.description.upper()
    if is_24_hour:
        value = re.sub(r"^\d{4}-\d\d-\d\d[T ]", "", value)  # A date that was not asked for.
    if clock := _CLOCK.fullmatch(value):
        if trace := _find_duration(clock, search):
            return trace
        if is_24_hour:
            trace = _find_clock(f"{clock[1]:0>2}:{clock[2]}", value, search, search.passages)
            has_seconds = clock[3] and ("HH:MM" not in described or ":SS" in described)
            rest = (f":{clock[3]}" if has_seconds else "") + (clock[4] or "")
            return trace and replace(trace, value=trace.value + rest)
    written = find_times(value)
    wanted = written[0].readings if written else ()
    for passage in search.passages:
        if trace := _match(wanted, passage, passage.times, search):
            is_alone = written[0].span == (0, len(value.rstrip(".")))
            text = trace.value.strftime("%H:%M") if is_24_hour and is_alone else value
            return replace(trace, value=text)
    return None


def _find_duration(clock: re.Match[str], search: Search) -> Trace | None:
    """A length of time may be written like a time of day."""
    seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3] or 0)
    request = search.request
    if any(minutes_of(one) == seconds // 60 for m in request.times for one in m.readings):
        return None
    lengths = (q for q in request.quantities if q.measures(seconds, UNITS["second"]))
    return next((Trace.at(clock[0], request, (q.start, q.end)) for q in lengths), None)


def _find_clock(
    clock: str, value: str, search: Search, passages: Sequence[Passage]
) -> Trace | None:
    """Find `HH:MM`, or put the one time that the request has left in its place."""
    minutes = int(clock[:2]) * 60 + int(clock[3:])
    for passage in passages:
        places = [m.span for m in passage.times if minutes in map(minutes_of, m.readings)]
        if places:
            return Trace.at(clock, passage, search.freshest(passage, places))
        if passage is search.present[-1] and (moment := _unused_time(minutes, value, search)):
            nearest = min(moment.readings, key=lambda one: abs(minutes_of(one) - minutes))
            return Trace.at(nearest.strftime("%H:%M"), search.request, moment.span)
    return None


def _unused_time(minutes: int, value: str, search: Search) -> Moment | None:
    request = search.request
    if _ZONE.search(request.text):
        return None  # The model may have converted it.
    clocks = (_CLOCK.search(other) for other in search.other_texts(value))
    claimed = {int(clock[1]) * 60 + int(clock[2]) for clock in clocks if clock}
    free = [
        moment
        for moment in request.times
        if search.is_free(*moment.span)
        and claimed.isdisjoint(map(minutes_of, moment.readings))
        and not (moment.counted and search.claims(moment.counted))
    ]
    for moment in free:
        if any(abs(minutes_of(one) - minutes) == 720 for one in moment.readings):
            return moment
    free = [moment for moment in free if not search.wear(request, *moment.span)[1]]
    return free[0] if free and all(moment.counted for moment in free[1:]) else None


def _match(
    wanted: Sequence[Reading], passage: Passage, moments: Sequence[Moment], search: Search
) -> Trace | None:
    """The trace's value is the reading that the text and the model share."""
    places: dict[tuple[int, int], date | time] = {}
    for moment in moments:
        if shared := [one for one in moment.readings if one in wanted]:
            places.setdefault(moment.span, shared[0])
    if not places:
        return None
    span = search.freshest(passage, places)
    return Trace.at(places[span], passage, span)
