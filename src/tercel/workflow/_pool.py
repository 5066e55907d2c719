"""DBOS's connections, with our say in which failures it waits out.

DBOS tries again for ever after some errors, and drops the work in hand after any other. It has no
setting for which, so the errors are changed on their way to it.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.engine import ExceptionContext

from tercel.errors import TercelConfigError

Phase = Literal["opening", "open", "closed"]

_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


def pool_class(phase: Callable[[], Phase]) -> type[sa.Pool]:
    def wait_for_disk(context: ExceptionContext) -> None:
        # Otherwise the step stays with this worker, which has forgotten it, until the worker ends.
        code = getattr(context.original_exception, "sqlite_errorcode", 0) & 0xFF
        if code in _DISK_FAULTS and phase() == "open":
            raise sa.exc.TimeoutError(str(context.original_exception))

    class Pool(sa.QueuePool):
        def __init__(self, creator: Any, *, dialect: Any, **options: Any) -> None:
            super().__init__(creator, dialect=dialect, **options)
            sa.event.listen(dialect, "handle_error", wait_for_disk)

        def connect(self) -> sa.PoolProxiedConnection:
            if phase() == "closed":  # Python joins DBOS's threads at exit, so they must give up.
                raise TercelConfigError("the runner is closed.")
            return super().connect()

    return Pool
