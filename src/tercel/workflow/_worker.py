"""This process's DBOS: starting it, asking it about runs, and stopping it.

DBOS tries a database that has gone away again and again, in silence and without end. That is right
for a run. What must not wait with it is a caller's timeout, `close`, and the process's exit.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import sqlalchemy as sa
from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors

from tercel._runtime import cancel_when, settle, spawn
from tercel.errors import StorageError, TercelConfigError
from tercel.storage import (
    DatabaseLike,
    Journal,
    data_dir,
    is_in_memory,
    open_engine,
    prepare_sqlite,
    private_file,
    read_url,
)
from tercel.workflow import _dbos_workflows
from tercel.workflow._plan import Plan
from tercel.workflow._records import FORMAT_VERSION, Record
from tercel.workflow._worker_locks import AdvisoryLocks, FileLocks, WorkerLocks

T = TypeVar("T")
Phase = Literal["opening", "open", "closed"]

# Whoever adds to a queue wakes its own worker at once. The others find out by polling.
_RUNS_POLL_SECONDS = 1.0
_TASKS_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 3.0
_PATIENCE_SECONDS = 5.0
_UNFINISHED = ["ENQUEUED", "PENDING"]
_SCHEMA = "tercel_workflows"
_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_DATABASE_ERRORS = (sa.exc.SQLAlchemyError, sqlite3.Error, OSError, dbos_errors.DBOSException)

_log = logging.getLogger("tercel.workflow")


@dataclass(frozen=True)
class Segment:
    """`ending` is `None` while it runs, and if it was cancelled or DBOS gave it an `error`."""

    run_id: str
    number: int
    status: str
    ending: Record | None
    error: Exception | None


class Worker:
    """With `concurrency=None` it starts and reads runs, but performs no part of them."""

    def __init__(
        self, database: DatabaseLike, plans: Mapping[str, Plan], concurrency: int | None
    ) -> None:
        if os.environ.get("DBOS__CLOUD") == "true":
            raise TercelConfigError(
                "DBOS__CLOUD is set, which would make DBOS connect to its cloud.", hint="unset it."
            )
        address = read_url(data_dir() / "workflows.db" if database is None else database)
        if is_in_memory(address):
            raise TercelConfigError("a durable run cannot be kept in memory.", hint="name a file.")
        self._id = f"tercel-{secrets.token_hex(12)}"
        self._database = address.set(query={}).render_as_string()
        self._plans = plans
        self._works = concurrency is not None
        self._stopping: futures.Future[None] = futures.Future()
        self._phase: Phase = "opening"
        self._is_away = False
        self._drain_seconds = 0
        self._undo = self._call(lambda: self._open(address, concurrency))

    def close(self, drain_seconds: int) -> None:
        self._drain_seconds = drain_seconds
        self._call(self._undo.close)

    def enqueue(self, plan: Plan, number: int, order: Record) -> bool:
        """Add a run's next segment, and say whether this call was the first to add it."""
        queue = _dbos_workflows.queue_name(plan, "runs")
        order = order | {"concurrency": plan.concurrency, "trace": _dbos_workflows.current_trace()}

        def enqueue() -> bool:
            try:
                segment = _segment_id(order["run_id"], number)
                with SetWorkflowID(segment, workflow_id_reuse_policy="reject"):
                    DBOS.enqueue_workflow(queue, _dbos_workflows.run_segment, order)
            except dbos_errors.DBOSWorkflowIDInUseError:
                return False
            if self._works:
                DBOS.wake_queue(queue)
            return True

        return self._ask(enqueue)

    def first_order(self, run_id: str) -> Record:
        (row,) = self._rows(workflow_ids=[_segment_id(run_id, 0)], load_input=True)
        assert row.input is not None
        order: Record = row.input["args"][0]
        return order

    def latest(self, run_id: str, known: int = 0, deadline: float = math.inf) -> Segment | None:
        """The run's latest segment, whose number is at least `known`. See `_ask` for `deadline`."""
        while True:
            ids = [_segment_id(run_id, known), _segment_id(run_id, known + 1)]
            segments = [
                _as_segment(row) for row in self._rows(deadline, workflow_ids=ids, load_output=True)
            ]
            if len(segments) < len(ids):
                return segments[0] if segments else None
            known += 1

    def all_latest(self) -> list[Segment]:
        latest: dict[str, Segment] = {}
        for segment in map(_as_segment, self._rows(name=_dbos_workflows.SEGMENT, load_output=True)):
            if segment.number >= latest.get(segment.run_id, segment).number:
                latest[segment.run_id] = segment
        return list(latest.values())

    def cancel(self, segment: Segment) -> None:
        name = _segment_id(segment.run_id, segment.number)
        self._ask(lambda: DBOS.cancel_workflow(name, cancel_children=True))

    def delete(self, latest: Segment) -> None:
        names = [_segment_id(latest.run_id, number) for number in range(latest.number + 1)]
        run = self.first_order(latest.run_id)["state"].get("id", latest.run_id)
        self._ask(lambda: self._journal.delete(run))
        self._ask(lambda: DBOS.delete_workflows(names, delete_children=True))

    def _rows(self, deadline: float = math.inf, **filters: Any) -> list[WorkflowStatus]:
        filters = {"load_input": False, "load_output": False} | filters
        return self._ask(lambda: DBOS.list_workflows(**filters), deadline)

    def _ask(self, function: Callable[[], T], deadline: float = math.inf) -> T:
        """Wait for the database. If it is still silent after `deadline`, raise `TimeoutError`."""
        future = _apart(function)
        while not settle(future, _PATIENCE_SECONDS):
            self._note_absence()
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the database {self._database} does not answer.")
        self._is_away = False
        with self._explaining():
            return future.result()

    def _call(self, function: Callable[[], T]) -> T:
        """For starting and stopping, which may be slow with a database that is well."""
        settle(future := _apart(function))
        with self._explaining():
            return future.result()

    def _note_absence(self) -> None:
        if not self._is_away:
            self._is_away = True
            _log.warning("the database %s does not answer; runs wait for it", self._database)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _DATABASE_ERRORS as error:
            reason = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
            raise StorageError(f"the database {self._database} failed: {reason}.") from error

    def _open(self, address: sa.URL, concurrency: int | None) -> ExitStack:
        locks: WorkerLocks
        if address.get_backend_name() == "sqlite":
            path = private_file(address.database or "").resolve()
            with closing(sqlite3.connect(path)) as connection:
                prepare_sqlite(connection, None)  # In WAL mode, polling does not hold up writers.
            address, locks = address.set(database=str(path)), FileLocks(path, self._id)
        else:
            locks = AdvisoryLocks(address, self._id)
        with ExitStack() as undo:
            undo.callback(locks.leave)
            locks.hold()
            DBOS(config=self._config(address))
            if DBOS.executor_id != self._id:  # Given an instance, DBOS returns it in silence.
                raise TercelConfigError(
                    "this process already uses DBOS, which allows one instance.",
                    hint="give all workflows to one DurableRunner, or close the other first.",
                )
            undo.callback(self._destroy)
            self._journal = undo.enter_context(_PatientJournal(address, lambda: self._phase))
            _dbos_workflows.current.plans, _dbos_workflows.current.journal = (
                dict(self._plans),
                self._journal,
            )
            self._launch(concurrency)
            _upgrade_runs(address)
            if self._works:
                self._adopt(locks)
                self._warn_of_other_definitions()
                undo.callback(spawn(lambda: self._watch(locks)).result)
                undo.callback(self._stopping.set_result, None)
            self._phase = "open"
            return undo.pop_all()

    def _config(self, address: sa.URL) -> DBOSConfig:
        # DBOS connects to its cloud only with a `conductor_key`, and has no admin server.
        return {
            "name": "tercel",
            "system_database_url": address.render_as_string(hide_password=False),
            "dbos_system_schema": _SCHEMA,
            "serializer": DBOSPortableJSONSerializer(),
            # The default is a hash of our source, so an upgrade of tercel would strand every run.
            "application_version": f"tercel-{FORMAT_VERSION}",
            "executor_id": self._id,
            "enable_otlp": False,
            "use_listen_notify": False,
            "db_engine_kwargs": {
                "hide_parameters": True,
                "poolclass": _pool_class(lambda: self._phase),
            },
            "log_level": "ERROR",
        }

    def _launch(self, concurrency: int | None) -> None:
        limits = {
            _dbos_workflows.queue_name(plan, what): limit
            for plan in self._plans.values()
            # A segment only waits for its tasks. In one of their places, it could block them.
            for what, limit in (("runs", None), ("tasks", concurrency))
            if self._works
        }
        DBOS.listen_queues(list(limits))
        DBOS.launch()
        for name, limit in limits.items():
            DBOS.register_queue(
                name,
                worker_concurrency=limit,
                polling_interval_sec=_TASKS_POLL_SECONDS if limit else _RUNS_POLL_SECONDS,
                on_conflict="always_update",
            )

    def _destroy(self) -> None:
        DBOS.destroy(workflow_completion_timeout_sec=self._drain_seconds)
        self._phase = "closed"
        _dbos_workflows.current.plans, _dbos_workflows.current.journal = {}, None

    def _watch(self, locks: WorkerLocks) -> None:
        cancel_when(self._stopping)
        with suppress(asyncio.CancelledError):
            while not futures.wait([self._stopping], _SWEEP_SECONDS).done:
                try:
                    # After the database's restart, the others need time to take their locks again.
                    if locks.hold():
                        self._adopt(locks)
                except sa.exc.OperationalError:
                    self._note_absence()
                except Exception as error:
                    _log.warning("cannot look for lost workers: %s", type(error).__name__)

    def _adopt(self, locks: WorkerLocks) -> None:
        """Put the work of dead workers back on its queues."""
        busy = {row.executor_id for row in self._rows(status="PENDING")} - {self._id}
        if gone := [worker for worker in busy if worker and locks.is_gone(worker)]:
            self._ask(lambda: DBOS.recover_workflows(gone))

    def _warn_of_other_definitions(self) -> None:
        own = {_dbos_workflows.queue_name(plan, "runs") for plan in self._plans.values()}
        names = {plan.name for plan in self._plans.values()}
        queues = {
            row.queue_name or ""
            for row in self._rows(name=_dbos_workflows.SEGMENT, status=_UNFINISHED)
        }
        for name in sorted(names & {queue.rsplit(".", 2)[0] for queue in queues - own}):
            _log.warning(
                'runs of another definition of "%s" are unfinished, and need a worker that has it',
                name,
            )


class _PatientJournal(Journal):
    """While the runner is open, its steps wait for a database that is away, as DBOS does."""

    def __init__(self, address: sa.URL, phase: Callable[[], Phase]) -> None:
        url = address.render_as_string(hide_password=False)
        super().__init__(url, schema=_SCHEMA, expires=False)
        self._phase = phase

    def read(self, run: str, place: str, known: int) -> tuple[int, Any] | None:
        return self._patiently(partial(super().read, run, place, known))

    def write(self, run: str, place: str, revision: int, data: Any) -> None:
        self._patiently(partial(super().write, run, place, revision, data))

    def _patiently(self, function: Callable[[], T]) -> T:
        while True:
            try:
                return function()
            except StorageError as error:
                is_away = isinstance(error.__cause__, sa.exc.OperationalError | sa.exc.TimeoutError)
                if not is_away or self._phase() == "closed":
                    raise
            settle(futures.Future(), _RUNS_POLL_SECONDS)


def _upgrade_runs(address: sa.URL) -> None:
    """DBOS gives a run only to a worker of the version that stored it. This one reads format 1."""
    schema = None if address.drivername == "sqlite" else _SCHEMA
    version = sa.column("application_version", sa.Text)
    runs = sa.table("workflow_status", version, schema=schema)
    engine = open_engine(address)
    try:
        with engine.begin() as connection:
            upgrade = runs.update().where(version == "tercel-1")
            connection.execute(upgrade.values(application_version=f"tercel-{FORMAT_VERSION}"))
    finally:
        engine.dispose()


def _apart(function: Callable[[], T]) -> futures.Future[T]:
    # DBOS refuses a thread with a running loop, and its async calls take over the loop's
    # executor. So it is called in a thread of its own, outside any workflow of its.
    return contextvars.Context().run(spawn, function)


def _segment_id(run_id: str, number: int) -> str:
    return f"{run_id}#{number}"


def _as_segment(row: WorkflowStatus) -> Segment:
    run_id, _, number = row.workflow_id.rpartition("#")
    if row.status == "SUCCESS" and row.output:
        return Segment(run_id, int(number), row.output["status"], row.output, None)
    status = "running" if row.status in _UNFINISHED else "failed"
    status = "cancelled" if row.status == "CANCELLED" else status
    return Segment(run_id, int(number), status, None, row.error)


def _pool_class(phase: Callable[[], Phase]) -> type[sa.Pool]:
    """DBOS's connections, with our say in which failures it waits out.

    DBOS tries again for ever after some errors, and drops the work in hand after any other. It has
    no setting for which, so the errors are changed on their way to it.
    """

    def wait_for_disk(context: sa.engine.ExceptionContext) -> None:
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
