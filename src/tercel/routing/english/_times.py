"""The times of day in a text: `19:30`, `7 pm`, `quarter past seven`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import time
from functools import lru_cache

from tercel.routing.english._moments import Moment, Reading, lowered, with_counted
from tercel.routing.english._numbers import Quantity, find_quantities
from tercel.routing.english._units import UNITS

_ONES = "one|two|three|four|five|six|seven|eight|nine"
_HOUR = rf"[012]?\d|\b(?:{_ONES}|ten|eleven|twelve|noon|midday|midnight)\b"
_MINUTES = rf"(?:twenty|thirty|forty|fifty)(?:[ -](?:{_ONES}))?|ten|eleven|twelve|[a-z]{{3,5}}teen"
_HALF = r"[ap]\.?m\b|in the (?:morning|afternoon|evening)|at night|tonight"
_CLOCK = re.compile(
    r"(?<![\d:])(?<!\d[.,])"
    r"(?:(?<!from )(?<!between )\b"
    rf"(?P<part>quarter|half|five|{_MINUTES}|[1-5]?\d(?= past| minutes))"
    r"(?: minutes)? (?P<side>past|to) )?"
    rf"(?P<hour>{_HOUR})"
    r"(?:(?P<mark>[:.h])(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?"
    rf"| (?P<said>o['’]?clock|(?:oh (?:{_ONES})|{_MINUTES})\b(?![ -]min)"
    rf"|[0-5]\d(?= ?(?:{_HALF}|[.,!?](?!\d)|$))))?"
    rf"(?: ?(?P<half>{_HALF}))?(?!\d)"
)
_BEFORE_AN_HOUR = re.compile(r"\b(?:at|by|until|till|around|alarm (?:for|to)) $")
# Any other word makes a count of it: "at 20 degrees", "by 5 points".
_AFTER_AN_HOUR = re.compile(
    r"\s*(?:$|[,;!?)\n]|\.(?!\d)|(?:on|in|at|for|to|and|or|with|please|sharp|this|next|every|so"
    r"|today|tomorrow|about|instead|then|[a-z]+days?)\b)"
)
_RANGE = re.compile(r" ?(?:-|–|to|until|till|and|or) ?")
_LATE = re.compile(r"\b(?:tonight|evening|afternoon)\b")
_NEARBY_CHARS = 30
_NAMED = {"noon": 12, "midday": 12, "midnight": 0}
_DAY_MINUTES = 1440


def find_times(text: str, quantities: Sequence[Quantity] = ()) -> list[Moment]:
    text = lowered(text)
    found: list[Moment] = []
    # Backwards, since in "from 2 to 4 pm" it is the second that makes a time of the first.
    for match in reversed(list(_CLOCK.finditer(text))):
        opens_range = bool(found and _RANGE.fullmatch(text, match.end(), found[-1].start))
        if (opens_range or _is_time(match)) and (readings := _readings(match)):
            found.append(Moment(*match.span(), readings, ambiguous=len(readings) > 1))
    return list(with_counted(text, found[::-1], quantities, _shifted))


def minutes_of(reading: Reading) -> int:
    return reading.hour * 60 + reading.minute if isinstance(reading, time) else 0


def _is_time(match: re.Match[str]) -> bool:
    if match["half"] or match["part"] or match["mark"] in (":", "h") or match["hour"] in _NAMED:
        return True
    if match["said"] and not match["said"].isdigit():
        return True
    is_led = _BEFORE_AN_HOUR.search(match.string, max(0, match.start() - 12), match.start())
    return bool(is_led and _AFTER_AN_HOUR.match(match.string, match.end()))


def _readings(match: re.Match[str]) -> tuple[time, ...]:
    minute = _number(match["minute"] or match["said"])
    part = {"quarter": 15, "half": 30}.get(match["part"]) or _number(match["part"])
    minute += -part if match["side"] == "to" else part
    return tuple(_clock(hour * 60 + minute, int(match["second"] or 0)) for hour in _hours(match))


@lru_cache(maxsize=1024)
def _number(words: str | None) -> int:
    return sum(int(quantity.value) for quantity in find_quantities(words or ""))


def _clock(minutes: int, second: int = 0) -> time:
    return time(*divmod(minutes % _DAY_MINUTES, 60), second)


def _hours(match: re.Match[str]) -> list[int]:
    if match["hour"] in _NAMED:
        return [_NAMED[match["hour"]]]
    hour, half = _number(match["hour"]), match["half"]
    if not 0 < hour <= 12 or (match["hour"].startswith("0") and not half):
        return [hour] if hour <= 24 else []
    if half:
        is_small_hour = half.endswith("night") and hour % 12 < 5
        is_morning = half.startswith(("am", "a.")) or "morning" in half or is_small_hour
        return [hour % 12 + (0 if is_morning else 12)]
    is_late = _LATE.search(match.string, max(0, match.start() - _NEARBY_CHARS), match.start())
    if is_late and match.string.endswith(" at ", 0, match.start()) and 3 <= hour < 12:
        return [hour + 12]
    return [hour, hour + 12]


def _shifted(moment: Moment, length: Quantity, sign: int) -> tuple[Reading, ...]:
    minutes = length.to(UNITS["minute"])
    if not minutes or not 1 <= minutes < _DAY_MINUTES:
        return ()
    return tuple(_clock(minutes_of(one) + sign * round(minutes)) for one in moment.readings)
