"""Ways to cut an input into the pieces in which it arrives."""

import random
from collections.abc import Callable
from typing import Any, AnyStr

Cut = Callable[[Any], list[Any]]

_LONGEST_PIECES = (2, 5, 20, 200)


def whole(data: AnyStr) -> list[AnyStr]:
    return [data]


def one_by_one(data: AnyStr) -> list[AnyStr]:
    return [data[at : at + 1] for at in range(len(data))]


def at_random(data: AnyStr) -> list[AnyStr]:
    """Some pieces are empty. The cuts depend only on `data`, so a finding can be run again."""
    draw = random.Random(ascii(data))
    longest = draw.choice(_LONGEST_PIECES)
    pieces, start = [], 0
    while start < len(data):
        end = start + draw.randint(0, longest)
        pieces.append(data[start:end])
        start = end
    return pieces
