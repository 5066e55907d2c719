"""The short cut for checks that cannot hang.

A task for each orbital, and for a blocking caller a trip to the loop's thread, cost several times
what a cheap check does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from tercel.guards._orbital import Orbital

CheckT = TypeVar("CheckT")

has_no_loop: ContextVar[bool] = ContextVar("tercel.guards.no_loop", default=False)
"""Set while a chain runs with no loop. A rewrite may have made the text long since it began."""

_max_chars: dict[object, float] = {}


def instant(max_chars: float = math.inf) -> Callable[[CheckT], CheckT]:
    """Declare that a `check` ends at once, awaiting nothing, on a text of up to `max_chars`.

    The promise is the function's, so a subclass that overrides or wraps it does not inherit it.
    """

    def declare(check: CheckT) -> CheckT:
        _max_chars[check] = max_chars
        return check

    return declare


def is_instant(one: Orbital, chars: float) -> bool:
    most = _max_chars.get(getattr(one.check, "__func__", None))
    return most is not None and (chars <= most or has_no_loop.get())
