"""Units of measure, as far as requests and parameters commonly name them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tercel.routing.english._words import split_name


@dataclass(frozen=True)
class Unit:
    """`size` is in the dimension's own base, and only ratios of it are used."""

    dimension: str
    size: float


_TABLE: dict[str, dict[str, float]] = {
    "time": {
        "millisecond ms": 0.001,
        "second sec s": 1,
        "minute min": 60,
        "hour hr h": 3600,
        "day night": 86_400,
        "week wk": 604_800,
        "fortnight": 1_209_600,
    },
    "calendar": {"month": 1, "year yr": 12, "decade": 120},
    "length": {
        "millimeter millimetre mm": 0.001,
        "centimeter centimetre cm": 0.01,
        "meter metre m": 1,
        "kilometer kilometre km": 1000,
        "inch inches": 0.0254,
        "foot feet ft": 0.3048,
        "yard yd": 0.9144,
        "mile mi": 1609.344,
    },
    "mass": {
        "milligram mg": 0.001,
        "gram g": 1,
        "kilogram kilo kg": 1000,
        "tonne": 1_000_000,
        "ounce oz": 28.349523125,
        "pound lb": 453.59237,
    },
    "volume": {"milliliter millilitre ml": 0.001, "liter litre l": 1, "gallon": 3.785411784},
    "data": {
        "byte": 1,
        "kilobyte kb": 1e3,
        "megabyte mb": 1e6,
        "gigabyte gb": 1e9,
        "terabyte tb": 1e12,
    },
    "money": {"cent pence": 0.01, "dollar euro $ € £": 1},
    "share": {"% percent percentage pct": 0.01},
}
WHOLE = Unit("share", 1)

UNITS = {
    spelling: Unit(dimension, size)
    for dimension, sizes in _TABLE.items()
    for names, size in sizes.items()
    for name in names.split()
    for spelling in ((name, f"{name}s") if len(name) > 1 and name != "ms" else (name,))
}

# In a parameter's name these more often mean "minimum", "the second one" or a date's part.
_NOT_UNITS_IN_NAMES = frozenset({"min", "second", "hour", "minute", "day", "week", "month", "year"})
_STATED = re.compile(r"\b(?:in|number of|as a|how many) (\w{2,})\b(?![/^²³]| per| squared)")
_FRACTION = re.compile(
    r"\b(?:(?:decimal|fraction)\b(?! (?:place|point|digit|degree|number|allowed|is allowed))"
    r"|0(?:\.0)?(?: to | and |-)1(?:\.0)?\b(?![.,]\d))"
)
# An area, a rate or a point in time, whose name holds a unit that it is not measured in.
_COMPOUND = frozenset({"per", "sq", "square", "cubic", "epoch", "timestamp"})
_SINCE = re.compile(r"\b(?:epoch|timestamp|since)\b")


def units_like(unit: Unit) -> list[Unit]:
    found = [Unit(unit.dimension, size) for size in _TABLE[unit.dimension].values()]
    return [*found, WHOLE] if unit.dimension == WHOLE.dimension else found


def unit_of(name: str, description: str) -> Unit | None:
    """The one unit that a parameter's name or description says its numbers are in."""
    description = description.lower()
    words = split_name(name).lower().split()
    if _FRACTION.search(description):
        return WHOLE
    if not _COMPOUND.isdisjoint(words) or _SINCE.search(description):
        return None
    named = [word for word in words[-1:] if len(word) > 1 and word not in _NOT_UNITS_IN_NAMES]
    found = {UNITS[word] for word in (*named, *_STATED.findall(description)) if word in UNITS}
    return found.pop() if len(found) == 1 and " or " not in description else None
