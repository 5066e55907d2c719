"""The model's checks, the confidence and the questions. Only this stage refuses a call."""

from tercel.routing.decide._confidence import family_for
from tercel.routing.decide._judge import SIDE_EFFECT_BAR, Judge, Ruling, takes_a_name, with_question
from tercel.routing.decide._questions import in_words, tell
from tercel.routing.decide._record import Record

__all__ = [
    "SIDE_EFFECT_BAR",
    "Judge",
    "Record",
    "Ruling",
    "family_for",
    "in_words",
    "takes_a_name",
    "tell",
    "with_question",
]
