"""What the graph refuses."""

from __future__ import annotations

from tercel.errors import TercelConfigError


class NotFoundError(TercelConfigError, LookupError):
    """No such node or edge. One that is forgotten, or another scope's, is told no differently."""

    code = "E_NOT_FOUND"


class CycleError(TercelConfigError):
    """An edge would close a cycle, and its type allows none."""

    code = "E_CYCLE"
