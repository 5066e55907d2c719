"""What dates and times of day share: their readings, and counting on from them."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, time

from tercel.routing.english._numbers import Quantity

Reading = date | time

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_OFFSET = re.compile(r" (after|from|before|ahead of|prior to) (?:the )?$")
_LASTING = re.compile(r",? (?:for|lasting) ")


@dataclass(frozen=True)
class Moment:
    """A date or a time of day, with every reading that the text allows, likeliest first.

    Attributes:
        ambiguous: no reading is likelier than another, as with 03/04/2027.
        counted: the length of time that leads to it from another, as in "two days before Friday".
        is_period: it is one end of a period, such as "next week", and so no day to act on.
    """

    start: int
    end: int
    readings: tuple[Reading, ...]
    ambiguous: bool = False
    counted: Quantity | None = None
    is_period: bool = False

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end


def lowered(text: str) -> str:
    """Unlike `str.lower` and `re.IGNORECASE`, this moves no position and takes no `ı` for `i`."""
    return text.translate(_LOWER)


def with_counted(
    text: str,
    moments: Sequence[Moment],
    quantities: Sequence[Quantity],
    shift: Callable[[Moment, Quantity, int], tuple[Reading, ...]],
) -> Iterator[Moment]:
    """Each moment, after any that is set off from it, and before the end of what it starts."""
    starts = {quantity.start: quantity for quantity in quantities}
    ends = {quantity.end: quantity for quantity in quantities}

    def counted(moment: Moment, quantity: Quantity | None, sign: int) -> list[Moment]:
        if quantity is None or not (readings := shift(moment, quantity, sign)):
            return []
        return [Moment(quantity.start, quantity.end, readings, moment.ambiguous, quantity)]

    for moment in moments:
        lasting = _LASTING.match(text, moment.end)
        length = starts.get(lasting.end()) if lasting else None
        offset = _OFFSET.search(text, max(0, moment.start - 16), moment.start)
        if offset and (quantity := ends.get(offset.start())):
            if offset[1] == "from" and text.endswith("for ", 0, quantity.start):
                length = quantity
            else:
                yield from counted(moment, quantity, 1 if offset[1] in ("after", "from") else -1)
        yield moment
        yield from counted(moment, length, 1)
