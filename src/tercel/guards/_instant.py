"""The short cut for built-in orbitals that cannot hang.

A task for each orbital, and for a blocking caller a trip to the loop's thread, cost several times
what a cheap check does.
"""

from __future__ import annotations

from contextvars import ContextVar

from tercel.guards._orbital import Orbital

has_no_loop: ContextVar[bool] = ContextVar("tercel.guards.no_loop", default=False)
"""Set while a chain runs with no loop. A rewrite may have made the text long since it began."""

_BUILT_IN = "tercel.guards._builtin."


def is_instant(one: Orbital, text: str) -> bool:
    """A user's subclass may await anything, so it never is."""
    is_ours = type(one).__module__.startswith(_BUILT_IN) and "check" not in vars(one)
    return is_ours and (has_no_loop.get() or one._is_instant(text))
