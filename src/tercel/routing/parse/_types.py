"""What the parser returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RawCall:
    """A call as the model wrote it. The name may be unknown, and nothing is coerced.

    `arguments` is a dict unless the model wrote something else in its place. `positional` holds
    the values of a Python-form call that have no keyword.
    """

    name: str
    arguments: Any
    positional: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Reply:
    """Calls, or else an answer with no reasoning in it. Both are empty if the model declined."""

    text: str
    calls: tuple[RawCall, ...]
