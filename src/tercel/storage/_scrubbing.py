"""Getting deleted text out of a SQLite file, without making the deleter wait or fail."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from tercel.errors import StorageError

if TYPE_CHECKING:
    from tercel.storage._database import Database

_MIN_REST_SECONDS = 1.0
_REST_FACTOR = 20  # Writers wait during an attempt, so attempts get a small share of the time.
_READER_SECONDS = 0.05
_MAX_REBUILT_BYTES = 128 << 20  # Rebuilding much more could outlast the holds of running turns.

_log = logging.getLogger("tercel.storage")


class Scrubber:
    """Empties the log at once if it can, and rebuilds the file later, once for many deletions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._must_rebuild = False
        self._rest_seconds = _MIN_REST_SECONDS

    def request(self) -> None:
        with self._lock:
            with suppress(StorageError):  # The later attempt reports it.
                self._database.empty_log(0)
            self._must_rebuild = True
            self._schedule()

    def finish(self) -> None:
        """Make the attempt that is due now, and no more."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
                self._timer = None
                self._attempt()

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(self._rest_seconds, self._run)
            self._timer.daemon = True
            self._timer.start()

    def _run(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():  # `finish` came first.
                return
            self._timer, started = None, time.monotonic()
            is_over = self._attempt()
            self._rest_seconds = max(_MIN_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))
            if not is_over:
                self._schedule()

    def _attempt(self) -> bool:
        """False if another connection was in the way."""
        database = self._database
        try:
            # While a reader keeps the log, each rebuild would only add a copy of the file to it.
            if not database.empty_log(_READER_SECONDS):
                return False
            if self._must_rebuild:
                self._must_rebuild = False
                database.rebuild(_MAX_REBUILT_BYTES)
            return database.empty_log(_READER_SECONDS)
        except StorageError as error:
            _log.warning("deleted text may remain on the disk: %s", error.message)
            return True
