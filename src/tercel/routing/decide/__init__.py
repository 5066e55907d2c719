"""The model's checks, the confidence and the questions. Only this stage refuses a call."""

from tercel.routing.decide._confidence import family_for
from tercel.routing.decide._judge import DOUBTFUL, SIDE_EFFECT_BAR, Judge, Ruling
from tercel.routing.decide._questions import in_words, tell
from tercel.routing.decide._record import Record
from tercel.routing.decide._weighing import CLEAR_NO, CLEAR_YES

__all__ = [
    "CLEAR_NO",
    "CLEAR_YES",
    "DOUBTFUL",
    "SIDE_EFFECT_BAR",
    "Judge",
    "Record",
    "Ruling",
    "family_for",
    "in_words",
    "tell",
]
