"""What the graph refuses."""

from __future__ import annotations

from tercel.errors import NotFoundError, TercelConfigError


class UnknownIdError(NotFoundError, TercelConfigError):
    """No such node or edge. One that is forgotten, or another scope's, is told no differently."""


class CycleError(TercelConfigError):
    """An edge would close a cycle, and its type allows none."""

    code = "E_CYCLE"
