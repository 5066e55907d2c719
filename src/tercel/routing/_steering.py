"""Nudging the decoder towards the tools that the encoder finds near the request.

A small model favours a tool for its place in the list. Adding the encoder's opinion to the odds of
the name corrects that without reordering the tools, which would spoil the cached prefix.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tercel.routing._decoder import Bias, Step
from tercel.routing._syntax import Form, names_so_far

_PRIOR_WEIGHT = 15.0
_MIN_WILL = 0.1


def name_bias(nearness: Mapping[str, float], form: Form) -> Bias:
    """Charge the first name for how far its tool is behind the nearest one."""
    top = max(nearness.values())

    def bias(text: str) -> float:
        for start, complete in names_so_far(text, form)[:1]:
            fits = (
                score
                for name, score in nearness.items()
                if (name == start if complete else name.startswith(start))
            )
            return _PRIOR_WEIGHT * (max(fits, default=top) - top)
        return 0.0

    return bias


def will_to_call(steps: Sequence[Step]) -> float:
    """The model's own odds of opening a call, and not the empty list or a sentence."""
    return math.prod(step.allowed for step in steps if step.start <= 1)


def is_unwilling(steps: Sequence[Step]) -> bool:
    return will_to_call(steps) < _MIN_WILL
