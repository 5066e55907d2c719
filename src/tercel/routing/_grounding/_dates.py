"""The dates and times of day in a text. A small model knows neither today's date nor a calendar."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta

from tercel.routing._grounding._numbers import Quantity
from tercel.routing._grounding._units import UNITS

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()  # noqa: SIM905
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?\b"
_UNTIL = r"(?: ?(?:-|–|to|until|till|through|and) ?(?:the )?(?P<last>[0-3]?\d)(?:st|nd|rd|th)?\b)?"
_YEAR = r"(?:,? ?(?P<year>[12]\d{3})\b)?"
_WRITTEN = [
    re.compile(rf"\b{_DAY}{_UNTIL}\.? (?:of )?{_MONTH}{_YEAR}", re.IGNORECASE),
    re.compile(rf"\b{_MONTH} ?(?:the )?{_DAY}{_UNTIL}{_YEAR}", re.IGNORECASE),
]
_NUMERIC = re.compile(r"(?<![\d./-])(\d{4}|\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d?)(?![\d/-]|\.\d)")
_NEAR_DAYS = {
    "day after tomorrow": 2,
    "day before yesterday": -2,
    "today": 0,
    "tonight": 0,
    "this morning": 0,
    "this afternoon": 0,
    "this evening": 0,
    "tomorrow": 1,
    "yesterday": -1,
    "last night": -1,
}
_NEAR_DAY = re.compile(rf"\b(?:{'|'.join(_NEAR_DAYS)})\b", re.IGNORECASE)
_WEEKDAY = re.compile(rf"\b(?:(next|last|this) )?({'|'.join(_WEEKDAYS)})\b", re.IGNORECASE)
_PAST = re.compile(r"\b(?:since|last|ago|was|were|did|had)\b", re.IGNORECASE)
_HOURS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_MINUTES = {"o'clock": 0, "fifteen": 15, "thirty": 30, "forty-five": 45, "forty five": 45}
_PARTS = {"five": 5, "ten": 10, "quarter": 15, "twenty": 20, "half": 30}
_CLOCK = re.compile(
    rf"(?<![\d:])(?:\b(?P<part>{'|'.join(_PARTS)}) (?P<side>past|to) )?"
    rf"(?P<hour>[012]?\d|\b(?:{'|'.join(_HOURS)})\b)"
    rf"(?:[:.h](?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?| (?P<said>{'|'.join(_MINUTES)}))?"
    r"(?: ?(?P<half>[ap]\.?m\b|in the (?:morning|afternoon|evening)|at night|tonight))?(?!\d)"
    r"|\b(?P<word>noon|midday|midnight)\b",
    re.IGNORECASE,
)
_BEFORE_AN_HOUR = re.compile(r"\b(?:at|by|until|alarm for) $", re.IGNORECASE)


@dataclass(frozen=True)
class Moment:
    """A date or a time of day, with every reading that the text allows, likeliest first."""

    start: int
    end: int
    readings: tuple[date | time, ...]


def find_dates(text: str, quantities: list[Quantity], today: date) -> list[Moment]:
    looks_back = bool(_PAST.search(text))
    found: list[Moment] = [*_numeric(text)]
    for moment in (*_written(text, today, looks_back), *_relative(text, quantities, today)):
        if not any(_clash(moment, other) for other in found):
            found.append(moment)
    for match in _WEEKDAY.finditer(text):
        # In "Friday 3 May" the weekday only confirms the date.
        if not any(0 <= other.start - match.end() <= len(", the ") for other in found):
            found.append(Moment(*match.span(), _weekday(match, today, looks_back)))
    return sorted(found, key=lambda moment: moment.start)


def find_times(text: str) -> list[Moment]:
    found = []
    for match in _CLOCK.finditer(text):
        said = {name: (words or "").casefold() for name, words in match.groupdict().items()}
        is_led = _BEFORE_AN_HOUR.search(text, max(0, match.start() - 10), match.start())
        if is_led or any(words for name, words in said.items() if name != "hour"):
            minute = int(said["minute"] or _MINUTES.get(said["said"], 0))
            minute += _PARTS.get(said["part"], 0) * (-1 if said["side"] == "to" else 1)
            minutes = ((hour * 60 + minute) % 1440 for hour in _hours(said))
            readings = tuple(time(*divmod(m, 60), int(said["second"] or 0)) for m in minutes)
            found += [Moment(*match.span(), readings)] if readings else []
    return found


def _hours(said: dict[str, str]) -> list[int]:
    if said["word"]:
        return [0 if said["word"] == "midnight" else 12]
    hour = _HOURS.index(said["hour"]) + 1 if said["hour"] in _HOURS else int(said["hour"])
    if said["half"] and hour <= 12:
        is_morning = said["half"].startswith(("am", "a.")) or "morning" in said["half"]
        return [hour % 12 + (0 if is_morning else 12)]
    return [hour, hour + 12] if 0 < hour < 12 else [hour] if hour <= 24 else []


def _clash(one: Moment, other: Moment) -> bool:
    """Whether two readings overlap. The two ends of a range share their span, and do not."""
    same_span = (one.start, one.end) == (other.start, other.end)
    return not same_span and one.start < other.end and other.start < one.end


def _dates(*triples: tuple[int, int, int]) -> tuple[date, ...]:
    found = []
    for triple in triples:
        with suppress(ValueError):
            found.append(date(*triple))
    return tuple(dict.fromkeys(found))


def _numeric(text: str) -> Iterator[Moment]:
    for match in _NUMERIC.finditer(text):
        first, middle, last = int(match[1]), int(match[3]), int(match[4])
        year = last if last > 99 else 2000 + last
        if len(match[1]) == 4:
            readings = _dates((first, middle, last))
        else:
            readings = _dates((year, middle, first), (year, first, middle))
        if readings:
            yield Moment(*match.span(), readings)


def _written(text: str, today: date, looks_back: bool) -> Iterator[Moment]:
    stated = [int(year) for year in re.findall(r"\b(?:19|20)\d\d\b", text)]
    for match in (match for pattern in _WRITTEN for match in pattern.finditer(text)):
        month = _MONTHS.index(match["month"][:3].casefold()) + 1
        for day in map(int, filter(None, (match["day"], match["last"]))):
            if match["year"] or stated:
                years = [int(match["year"])] if match["year"] else stated
                readings = _dates(*((year, month, day) for year in years))
            else:
                near = _dates(*((today.year + step, month, day) for step in (-1, 0, 1)))
                ahead = tuple(when for when in near if when >= today)
                behind = tuple(when for when in near if when <= today)
                readings = behind[-1:] if looks_back else ahead[:1]
            if readings:
                yield Moment(*match.span(), readings)


def _relative(text: str, quantities: list[Quantity], today: date) -> Iterator[Moment]:
    for match in _NEAR_DAY.finditer(text):
        yield Moment(*match.span(), (today + timedelta(_NEAR_DAYS[match[0].casefold()]),))
    for quantity in quantities:
        days = quantity.to(UNITS["day"])
        before = text[max(0, quantity.start - 3) : quantity.start].lower()
        after = text[quantity.end : quantity.end + 9].lower()
        back = after.startswith(" ago")
        if days and 1 <= days <= 36_500 and (back or before == "in " or after == " from now"):
            when = today + timedelta(round(-days if back else days))
            yield Moment(quantity.start, quantity.end, (when,))


def _weekday(match: re.Match[str], today: date, looks_back: bool) -> tuple[date, ...]:
    which = (match[1] or "").lower()
    ahead = (_WEEKDAYS.index(match[2].casefold()) - today.weekday()) % 7
    if which == "last" or (looks_back and not which):
        return (today + timedelta(ahead - 7),)
    return (today + timedelta(ahead if which == "this" else ahead or 7),)
