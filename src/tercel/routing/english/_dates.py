"""The dates in a text. A small model knows neither today's date nor a calendar.

What is found here overrules the model, so a phrase that is only partly understood, such as "the
first Monday of March", must give no date rather than the date of its part.
"""

from __future__ import annotations

import re
from calendar import monthrange
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta

from tercel.routing.english._moments import Moment, Reading, lowered, with_counted
from tercel.routing.english._numbers import Quantity
from tercel.routing.english._units import UNITS

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()  # noqa: SIM905
_ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
    thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth
    """.split()  # noqa: SIM905
_ORDINALS += [*(f"twenty-{word}" for word in _ORDINALS[:9]), "thirtieth", "thirty-first"]
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may(?! (?:be|have|not|i|we)\b)|june?"
    r"|july?|aug(?:ust)?|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b"
)
_MONTH = rf"(?P<month>{_MONTH_NAME})\.?"
_NTH = rf"(?:[0-3]?\d(?:st|nd|rd|th)?|{'|'.join(_ORDINALS).replace('-', '[ -]')})\b"
_NO_CLOCK = r"(?![:.]\d| ?[ap]\.?m\b| o['’]?clock)"
_DAY = rf"(?P<day>{_NTH}){_NO_CLOCK}"
_TO = r" ?(?:-|–|to|until|till|through|and) ?(?:the )?"
_YEAR = r"(?:,? ?(?P<year>[12]\d{3})\b)?"
# In "for 4 March 3rd" the day is the second number; in "4 March 3 nights" it is the first.
_NO_DAY_AFTER = r"(?! [0-3]?\d(?:(?:st|nd|rd|th)\b|,| at\b|[.?!]?$))"
_NO_COUNT = r"(?! (?!(?:in|at|for|with|from|to|and|please|this|next|of)\b)[a-z])"
_DAY_FIRST = re.compile(
    rf"\b(?<!\d[:.]){_DAY}(?:{_TO}(?P<last>{_NTH}))?\.? (?:of )?{_MONTH}{_NO_DAY_AFTER}{_YEAR}"
)
_MONTH_FIRST = re.compile(
    rf"\b{_MONTH} ?(?:the )?{_DAY}(?:{_TO}(?P<last>{_NTH}){_NO_CLOCK}{_NO_COUNT})?{_YEAR}"
)
_RANGE = re.compile(r",? ?(?:-|–|to|until|till|through) ?(?:[a-z]+day,? )?(?:the )?")
_STATED_YEAR = re.compile(r"\b(?:in|of|year) ((?:19|20)\d\d)\b|\b(next|last|this) year\b")
_NUMERIC = re.compile(r"(?<![\d./-])(\d{4}|\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d?)(?![\d/-]|\.\d)")
_YEARLESS = re.compile(r"(?<=\bon )(\d\d?)/(\d\d?)(?![\d/])")
_NEAR_DAYS = {
    "today": 0,
    "tonight": 0,
    "this morning": 0,
    "this afternoon": 0,
    "this evening": 0,
    "tomorrow": 1,
    "yesterday": -1,
    "last night": -1,
}
_NEAR_DAY = re.compile(rf"\b(?:{'|'.join(_NEAR_DAYS)})\b")
_NEIGHBOUR = re.compile(r"\b(day|night|week) (after|before) (?:the )?$")
_WHICH = "next|last|this"
_WEEKDAY = re.compile(
    rf"\b(?:(?P<week>{_WHICH}) week,? (?:on )?|(?P<which>{_WHICH}) )?"
    rf"(?P<day>{'|'.join(_WEEKDAYS)})\b(?:,? (?:of )?(?P<of>{_WHICH}) week\b)?"
)
_DAY_OF_MONTH = re.compile(
    r"\bthe (?P<day>[0-3]?\d(?:st|nd|rd|th))\b"
    rf"(?: of (?P<which>{_WHICH}|the) month|(?! of){_NO_COUNT})"
)
_PERIOD = re.compile(rf"(?<!of )\b(?P<which>{_WHICH}) (?P<kind>weekend|week|month)\b")
_UNCLEAR_BEFORE = re.compile(r"\b(?:first|second|third|fourth|good|black|easter|cyber) $")
_UNCLEAR_AFTER = re.compile(
    rf",? (?:after|before|week|the {_NTH}|\d\d?(?:st|nd|rd|th)|(?:of|in) (?:{_MONTH_NAME}|\S+ "
    r"(?:month|weeks))|next month)\b"
)
_PAST = re.compile(
    r"\b(?:since|did|spent|paid|bought|(?:was|were)(?! \w+ing\b| able| told| asked| supposed))\b"
    r"|\blast $"
)
_NEW_CLAUSE = re.compile(r"[,;!?\n]|\. |\b(?:but|so|then|please|remind|until)\b")
_CLAUSE_CHARS = 80
_MAX_DAYS = 36_500
_STEPS = {"last": -1, "this": 0, "next": 1}


def find_dates(text: str, quantities: list[Quantity], today: date) -> list[Moment]:
    text = lowered(text)
    dated = [*_numeric(text, today), *_written(text, quantities, today)]
    starts = {moment.start for moment in dated}
    named = (*_near_days(text, today), *_weekdays(text, starts, today))
    found = [_neighbour(text, moment) for moment in (*dated, *named)]
    found += _distances(text, quantities, today)
    found = [moment for moment in found if moment.readings] or list(_periods(text, today))
    found += (_neighbour(text, moment) for moment in _days_of_months(text, dated, today))
    found = sorted((moment for moment in found if moment.readings), key=lambda m: m.start)
    return list(with_counted(text, found, quantities, _shifted))


def _dates(triples: Iterable[tuple[int, int, int]]) -> tuple[date, ...]:
    found = []
    for triple in triples:
        with suppress(ValueError):
            found.append(date(*triple))
    return tuple(dict.fromkeys(found))


def _after(readings: Iterable[Reading], *steps: int) -> tuple[date, ...]:
    days = (one.toordinal() + step for one in readings if isinstance(one, date) for step in steps)
    return tuple(date.fromordinal(day) for day in days if 1 <= day <= date.max.toordinal())


def _months_on(day: date, months: int) -> tuple[int, int]:
    """The year and the month that many months after `day`."""
    year, month = divmod(day.year * 12 + day.month - 1 + months, 12)
    return year, month + 1


def _looks_back(text: str, position: int) -> bool:
    """Only the date's own clause tells: "I was ill, so move it to Friday" looks ahead."""
    clause = _NEW_CLAUSE.split(text[max(0, position - _CLAUSE_CHARS) : position])[-1]
    return bool(_PAST.search(clause))


def _around(anchor: date, month: int, day: int, back: bool) -> tuple[date, ...]:
    """The first such day from `anchor` on, or back; and the one the other way if it is nearer."""
    near = _dates((anchor.year + step, month, day) for step in range(-4, 5))
    ahead = [when for when in near if when >= anchor][:1]
    behind = [when for when in near if when <= anchor][-1:]
    found = behind + ahead if back else ahead + behind
    return (*found[:1], *(d for d in found[1:] if abs(d - anchor) < abs(found[0] - anchor)))


def _numeric(text: str, today: date) -> Iterator[Moment]:
    for match in _NUMERIC.finditer(text):
        first, middle, last = int(match[1]), int(match[3]), int(match[4])
        readings: tuple[date, ...] = ()
        if len(match[1]) == 4:
            readings = _dates([(first, middle, last)])
        elif len(match[4]) > 1:  # 1.2.3 is a version.
            years = [last] if last > 99 else [2000 + last, 1900 + last]
            readings = _dates(t for y in years for t in ((y, middle, first), (y, first, middle)))
        yield Moment(*match.span(), readings, len({one.month for one in readings}) > 1)
    for match in _YEARLESS.finditer(text):
        first, last, back = int(match[1]), int(match[2]), _looks_back(text, match.start())
        readings = (*_around(today, last, first, back), *_around(today, first, last, back))
        yield Moment(*match.span(), readings, len({one.month for one in readings}) > 1)


def _written(text: str, quantities: Sequence[Quantity], today: date) -> list[Moment]:
    amounts = {quantity.start for quantity in quantities if quantity.unit}
    matches = _without_overlaps(text)
    own = [int(m["year"]) if m["year"] and m.start("year") not in amounts else 0 for m in matches]
    stated = (m for m in _STATED_YEAR.finditer(text) if m.start(1) not in amounts)
    years = [int(m[1]) if m[1] else today.year + _STEPS[m[2]] for m in stated]
    # A year long past, such as a birth's, says nothing of the other dates.
    years = [*dict.fromkeys([*years, *(year for year in own if year >= today.year - 5)])][:4]
    found: list[Moment] = []
    for index, (match, year) in enumerate(zip(matches, own, strict=True)):
        month, day = _month_and_day(match, "day")
        following = matches[index + 1] if index + 1 < len(matches) else None
        if year:
            readings = _dates([(year, month, day)])
        elif found and _RANGE.fullmatch(text, found[-1].end, match.start()):
            opening = (one for one in found[-1].readings if isinstance(one, date))
            readings = tuple(d for one in opening for d in _around(one, month, day, False)[:1])
        elif (
            following and own[index + 1] and _RANGE.fullmatch(text, match.end(), following.start())
        ):
            wraps = (month, day) > _month_and_day(following, "day")
            readings = _dates([(own[index + 1] - wraps, month, day)])
        elif years:
            readings = _dates((one, month, day) for one in years)
        else:
            readings = _around(today, month, day, _looks_back(text, match.start()))
        end = match.end() if year or not match["year"] else match.start("year") - 1
        found.append(Moment(match.start(), end, readings))
        if match["last"] and (last := _month_and_day(match, "last")[1]) > day:
            # The two ends of a range share their span.
            found.append(
                Moment(match.start(), end, _dates((d.year, month, last) for d in readings))
            )
        elif match["last"] and match.re is _DAY_FIRST:
            found[-1] = Moment(match.start(), end, _around(today, month, last, back=False))
    return found


def _without_overlaps(text: str) -> list[re.Match[str]]:
    """In "3 May 5 guests", only "3 May"."""
    matches = list(_DAY_FIRST.finditer(text))
    months = {match.start("month") for match in matches}
    matches += (match for match in _MONTH_FIRST.finditer(text) if match.start() not in months)
    return sorted(matches, key=lambda match: match.start())


def _month_and_day(match: re.Match[str], group: str) -> tuple[int, int]:
    word = match[group].replace(" ", "-")
    day = _ORDINALS.index(word) + 1 if word in _ORDINALS else int(word.rstrip("stndrh"))
    return _MONTHS.index(match["month"][:3]) + 1, day


def _near_days(text: str, today: date) -> Iterator[Moment]:
    for match in _NEAR_DAY.finditer(text):
        yield Moment(*match.span(), _after([today], _NEAR_DAYS[match[0]]))


def _weekdays(text: str, dates: set[int], today: date) -> Iterator[Moment]:
    for match in _WEEKDAY.finditer(text):
        start, end = match.span()
        # In "Friday 3 May" the weekday only confirms the date.
        confirms = any(end + len(gap) in dates for gap in ("", " ", ", ", " the ", ", the "))
        is_unclear = _UNCLEAR_BEFORE.search(text, max(0, start - 8), start)
        if confirms or is_unclear or _UNCLEAR_AFTER.match(text, end):
            continue
        in_week = _WEEKDAYS.index(match["day"]) - today.weekday()
        ahead = in_week % 7
        if week := match["week"] or match["of"]:
            steps = [in_week + 7 * _STEPS[week]]
        elif match["which"] == "last" or (not match["which"] and _looks_back(text, start)):
            steps = [ahead - 7]
        elif match["which"] == "next":  # On a Monday, people differ on which Friday that is.
            steps = [ahead or 7, in_week + 7]
        else:
            steps = [ahead] if match["which"] else [ahead or 7, ahead]
        yield Moment(start, end, _after([today], *dict.fromkeys(steps)))


def _days_of_months(text: str, dated: Sequence[Moment], today: date) -> Iterator[Moment]:
    """The month of a bare "the 10th" may be one that came up earlier, so the model picks it."""
    for match in _DAY_OF_MONTH.finditer(text):
        if not any(one.start <= match.start("day") < one.end for one in dated):
            steps = [_STEPS[match["which"]]] if match["which"] in _STEPS else [*range(12), -1]
            days = _dates((*_months_on(today, step), int(match["day"][:-2])) for step in steps)
            yield Moment(*match.span(), days, ambiguous=len(steps) > 1)


def _periods(text: str, today: date) -> Iterator[Moment]:
    """The first day of a week, a weekend or a month, and then its last. They share their span."""
    for match in _PERIOD.finditer(text):
        step, monday = _STEPS[match["which"]], today - timedelta(today.weekday())
        first = monday + timedelta(7 * step + 5 * (match["kind"] == "weekend"))
        length = 2 if match["kind"] == "weekend" else 7
        if match["kind"] == "month":
            year, month = _months_on(today, step)
            first, length = date(year, month, 1), monthrange(year, month)[1]
        # An end may be the day after, and the present period may start now.
        for readings in ((first, *[today] * (step == 0)), _after([first], length - 1, length)):
            yield Moment(*match.span(), readings, is_period=True)


def _neighbour(text: str, moment: Moment) -> Moment:
    """Take in a leading "the day after". With a number before it, it is counted instead."""
    match = _NEIGHBOUR.search(text, max(0, moment.start - 18), moment.start)
    if not match or text.endswith(("a ", "one ", "1 "), 0, match.start()):
        return moment
    step = (7 if match[1] == "week" else 1) * (1 if match[2] == "after" else -1)
    return replace(moment, start=match.start(), readings=_after(moment.readings, step))


def _distances(text: str, quantities: Sequence[Quantity], today: date) -> Iterator[Moment]:
    for quantity in quantities:
        back = text.startswith(" ago", quantity.end)
        is_led = text[max(0, quantity.start - 4) : quantity.start].lstrip() == "in "
        if back or is_led or text.startswith(" from now", quantity.end):
            readings = _shifted(Moment(0, 0, (today,)), quantity, -1 if back else 1)
            yield Moment(quantity.start, quantity.end, readings)


def _shifted(moment: Moment, length: Quantity, sign: int) -> tuple[Reading, ...]:
    days, months = length.to(UNITS["day"]), length.to(UNITS["month"])
    if days and 1 <= days <= _MAX_DAYS:
        return _after(moment.readings, sign * round(days))
    if not months or months > _MAX_DAYS or months != round(months):
        return ()
    found: list[date] = []
    for one in moment.readings:
        if isinstance(one, date):
            year, month = _months_on(one, sign * round(months))
            if 1 <= year <= date.max.year:
                found.append(date(year, month, min(one.day, monthrange(year, month)[1])))
    return tuple(found)
