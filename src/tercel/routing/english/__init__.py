"""English numbers, units, dates and words: text in, facts out."""

from tercel.routing.english._dates import find_dates
from tercel.routing.english._moments import Moment, Reading
from tercel.routing.english._numbers import Quantity, find_quantities, same
from tercel.routing.english._times import find_times, minutes_of
from tercel.routing.english._units import UNITS, Unit, unit_of
from tercel.routing.english._words import (
    FUNCTION_WORDS,
    WORD,
    akin,
    family,
    fold,
    split_name,
    stem,
    stems,
)

__all__ = [
    "FUNCTION_WORDS",
    "UNITS",
    "WORD",
    "Moment",
    "Quantity",
    "Reading",
    "Unit",
    "akin",
    "family",
    "find_dates",
    "find_quantities",
    "find_times",
    "fold",
    "minutes_of",
    "same",
    "split_name",
    "stem",
    "stems",
    "unit_of",
]
