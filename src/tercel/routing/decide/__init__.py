"""The model's checks, the confidence and the questions. Only this stage refuses a call."""

from tercel.routing.decide._confidence import family_for
from tercel.routing.decide._judge import SIDE_EFFECT_BAR, Judge, Ruling
from tercel.routing.decide._questions import question_for, wording_of

__all__ = ["SIDE_EFFECT_BAR", "Judge", "Ruling", "family_for", "question_for", "wording_of"]
