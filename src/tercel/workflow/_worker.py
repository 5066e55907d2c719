"""This process's DBOS: starting and stopping it, asking it about runs, and what it runs.

A segment takes a run from its start, or from a resumption, to its end, a pause or a failure. So a
paused run is only a row: no thread waits for it, and no worker need be up. A segment puts each
task on a queue, and DBOS stores what came of it. An `order` is the stored input of either.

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
from typing import Any, ClassVar, Literal, TypeVar, cast

import sqlalchemy as sa
from dbos import (
    DBOS,
    DBOSConfig,
    DBOSPortableJSONSerializer,
    SetWorkflowID,
    WorkflowHandleAsync,
    WorkflowStatus,
)
from dbos import error as dbos_errors
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tercel._runtime import cancel_when, settle, spawn, submit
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
from tercel.workflow._plan import Failed, Log, Plan, Task, TaskResult
from tercel.workflow._scheduler import Scheduler, perform
from tercel.workflow._state import (
    FORMAT_VERSION,
    Record,
    RunState,
    WorkflowError,
    WorkflowPaused,
    read_result,
    read_state,
    write_result,
    write_stop,
)
from tercel.workflow._worker_locks import AdvisoryLocks, FileLocks, Locks

T = TypeVar("T")

# Whoever adds to a queue wakes its own worker at once. The others find out by polling.
_RUNS_POLL_SECONDS = 1.0
_TASKS_POLL_SECONDS = 0.25
_RESULT_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 3.0
_PATIENCE_SECONDS = 5.0
_MAX_RECOVERIES = 10  # A step that kills its worker must not go round the workers for ever.
_SEGMENT = "tercel.leg"  # The name that stored runs have.
_UNFINISHED = ["ENQUEUED", "PENDING"]
_SCHEMA = "tercel_workflows"
_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_DATABASE_ERRORS = (sa.exc.SQLAlchemyError, sqlite3.Error, OSError, dbos_errors.DBOSException)

_log = logging.getLogger("tercel.workflow")
_propagator = TraceContextTextMapPropagator()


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

    current: ClassVar[Worker]  # DBOS is one instance a process, and so is this.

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
        self.plans = plans
        self._works = concurrency is not None
        self._stopping: futures.Future[None] = futures.Future()
        self.phase: Literal["opening", "open", "closed"] = "opening"
        self._is_away = False
        self._drain_seconds = 0
        self._undo = self._call_database(lambda: self._open(address, concurrency), None)

    def close(self, drain_seconds: int) -> None:
        self._drain_seconds = drain_seconds
        self._call_database(self._undo.close, None)

    def enqueue(self, plan: Plan, number: int, order: Record) -> bool:
        """Add a run's next segment, and say whether this call was the first to add it."""
        queue = _queue_name(plan, "runs")
        order = order | {"concurrency": plan.concurrency, "trace": _current_trace()}

        def enqueue() -> bool:
            try:
                segment = _segment_id(order["run_id"], number)
                with SetWorkflowID(segment, workflow_id_reuse_policy="reject"):
                    DBOS.enqueue_workflow(queue, _run_segment, order)
            except dbos_errors.DBOSWorkflowIDInUseError:
                return False
            if self._works:
                DBOS.wake_queue(queue)
            return True

        return self._call_database(enqueue)

    def first_order(self, run_id: str) -> Record:
        (row,) = self._rows(workflow_ids=[_segment_id(run_id, 0)], load_input=True)
        return cast(Record, cast(Record, row.input)["args"][0])

    def latest(self, run_id: str, known: int = 0, deadline: float = math.inf) -> Segment | None:
        """The run's latest segment, numbered `known` or more. `deadline` is `_call_database`'s."""
        while True:
            ids = [_segment_id(run_id, known), _segment_id(run_id, known + 1)]
            rows = self._rows(deadline, workflow_ids=ids, load_output=True)
            if len(rows) < len(ids):
                return _as_segment(rows[0]) if rows else None
            known += 1

    def statuses(self) -> dict[str, str]:
        segments = list(map(_as_segment, self._rows(name=_SEGMENT, load_output=True)))
        latest = {one.run_id: one.status for one in sorted(segments, key=lambda one: one.number)}
        return {one.run_id: latest[one.run_id] for one in segments}

    def cancel(self, segment: Segment) -> None:
        name = _segment_id(segment.run_id, segment.number)
        self._call_database(lambda: DBOS.cancel_workflow(name, cancel_children=True))

    def delete(self, latest: Segment) -> None:
        names = [_segment_id(latest.run_id, number) for number in range(latest.number + 1)]
        run = self.first_order(latest.run_id)["state"].get("id", latest.run_id)
        self._call_database(lambda: self.journal.delete(run))
        self._call_database(lambda: DBOS.delete_workflows(names, delete_children=True))

    def _rows(self, deadline: float = math.inf, **filters: Any) -> list[WorkflowStatus]:
        filters = {"load_input": False, "load_output": False} | filters
        return self._call_database(lambda: DBOS.list_workflows(**filters), deadline)

    def _call_database(self, function: Callable[[], T], deadline: float | None = math.inf) -> T:
        """Wait for the database. If it is still silent after `deadline`, raise `TimeoutError`.

        `None` is for starting and stopping, which may be slow with a database that is well.
        """
        # DBOS refuses a thread with a running loop, and its async calls take over the loop's
        # executor. So it is called in a thread of its own, outside any workflow of its.
        future = contextvars.Context().run(spawn, function)
        while not settle(future, None if deadline is None else _PATIENCE_SECONDS):
            self._note_absence()
            if time.monotonic() >= (deadline or 0):
                raise TimeoutError(f"the database {self._database} does not answer.")
        self._is_away = False
        try:
            return future.result()
        except _DATABASE_ERRORS as error:
            reason = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
            raise StorageError(f"the database {self._database} failed: {reason}.") from error

    def _note_absence(self) -> None:
        if not self._is_away:
            self._is_away = True
            _log.warning("the database %s does not answer; runs wait for it", self._database)

    def _open(self, address: sa.URL, concurrency: int | None) -> ExitStack:
        locks: Locks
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
            self.journal = undo.enter_context(_PatientJournal(address, self))
            Worker.current = self
            self._launch(concurrency)
            _upgrade_runs(address)
            if self._works:
                self._adopt(locks)
                self._warn_of_other_definitions()
                undo.callback(spawn(lambda: self._watch(locks)).result)
                undo.callback(self._stopping.set_result, None)
            self.phase = "open"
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
            "db_engine_kwargs": {"hide_parameters": True, "poolclass": _pool_class(self)},
            "log_level": "ERROR",
        }

    def _launch(self, concurrency: int | None) -> None:
        limits = {
            _queue_name(plan, what): limit
            for plan in self.plans.values()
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
        self.phase = "closed"

    def _watch(self, locks: Locks) -> None:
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

    def _adopt(self, locks: Locks) -> None:
        """Put the work of dead workers back on its queues."""
        busy = {row.executor_id for row in self._rows(status="PENDING")} - {self._id}
        if gone := [worker for worker in busy if worker and locks.is_gone(worker)]:
            self._call_database(lambda: DBOS.recover_workflows(gone))

    def _warn_of_other_definitions(self) -> None:
        own = {_queue_name(plan, "runs") for plan in self.plans.values()}
        others = {row.queue_name for row in self._rows(name=_SEGMENT, status=_UNFINISHED)} - own
        names = {str(queue).rsplit(".", 2)[0] for queue in others}
        warning = 'runs of another definition of "%s" are unfinished, and need a worker that has it'
        for name in sorted(names & {plan.name for plan in self.plans.values()}):
            _log.warning(warning, name)


class _PatientJournal(Journal):
    """While the runner is open, its steps wait for a database that is away, as DBOS does."""

    def __init__(self, address: sa.URL, worker: Worker) -> None:
        url = address.render_as_string(hide_password=False)
        super().__init__(url, schema=_SCHEMA, expires=False)
        self._worker = worker

    def read(self, run: str, place: str, known: int) -> tuple[int, Any] | None:
        return self._patiently(partial(super().read, run, place, known))

    def write(self, run: str, place: str, revision: int, data: Any) -> None:
        self._patiently(partial(super().write, run, place, revision, data))

    def _patiently(self, function: Callable[[], T]) -> T:
        is_noted = False
        while True:
            try:
                return function()
            except StorageError as error:
                is_away = isinstance(error.__cause__, sa.exc.OperationalError | sa.exc.TimeoutError)
                if not is_away or self._worker.phase == "closed":
                    raise
                if not is_noted:
                    is_noted = True
                    _log.warning("a step waits for the database: %s", error.message)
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


def _segment_id(run_id: str, number: int) -> str:
    return f"{run_id}#{number}"


def _as_segment(row: WorkflowStatus) -> Segment:
    run_id, _, number = row.workflow_id.rpartition("#")
    if row.status == "SUCCESS" and row.output:
        return Segment(run_id, int(number), row.output["status"], row.output, None)
    status = "running" if row.status in _UNFINISHED else "failed"
    status = "cancelled" if row.status == "CANCELLED" else status
    return Segment(run_id, int(number), status, None, row.error)


def _pool_class(worker: Worker) -> type[sa.Pool]:
    """DBOS's connections, with our say in which failures it waits out.

    DBOS tries again for ever after some errors, and drops the work in hand after any other. It has
    no setting for which, so the errors are changed on their way to it.
    """

    def wait_for_disk(context: sa.engine.ExceptionContext) -> None:
        # Otherwise the step stays with this worker, which has forgotten it, until the worker ends.
        code = getattr(context.original_exception, "sqlite_errorcode", 0) & 0xFF
        if code in _DISK_FAULTS and worker.phase == "open":
            raise sa.exc.TimeoutError(str(context.original_exception))

    class Pool(sa.QueuePool):
        def __init__(self, creator: Any, *, dialect: Any, **options: Any) -> None:
            super().__init__(creator, dialect=dialect, **options)
            sa.event.listen(dialect, "handle_error", wait_for_disk)

        def connect(self) -> sa.PoolProxiedConnection:
            if worker.phase == "closed":  # Python joins DBOS's threads at exit, so they must stop.
                raise TercelConfigError("the runner is closed.")
            return super().connect()

    return Pool


def _queue_name(plan: Plan, what: str) -> str:
    """Each definition has queues of its own, so a worker is only given what it can run."""
    return f"{plan.name}.{plan.fingerprint}.{what}"


def _current_trace() -> dict[str, str]:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier


@contextmanager
def _in_trace(trace: Mapping[str, str]) -> Iterator[None]:
    token = context.attach(_propagator.extract(trace))
    try:
        yield
    finally:
        context.detach(token)


@DBOS.workflow(name=_SEGMENT, max_recovery_attempts=None)
async def _run_segment(order: Record) -> Record:
    """Async, as a task is: a sync one would hold a thread that DBOS cannot stop, and the exit."""
    plan = Worker.current.plans[order["state"]["fingerprint"]]
    # A state in format 1 has no id, and a replay must give it the same one.
    progress = read_state(plan, {"id": order["run_id"]} | order["state"], order["approved"])
    try:
        with _in_trace(order["trace"]):
            output = await _QueueScheduler(progress, order["concurrency"]).run(order["run_id"])
    except (WorkflowError, WorkflowPaused) as stop:
        return {"version": FORMAT_VERSION} | write_stop(stop)
    return {"version": FORMAT_VERSION, "status": "done", "output": output}


@DBOS.workflow(name="tercel.task", max_recovery_attempts=_MAX_RECOVERIES)
async def _run_task(order: Record) -> Record:
    plan, task = Worker.current.plans[order["fingerprint"]], Task(**order["task"])
    log = Log(order.get("run") or str(DBOS.workflow_id), Worker.current.journal)

    async def run() -> TaskResult:
        try:
            with _in_trace(order["trace"]):
                return await perform(plan, task, log)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # It would stop DBOS's loop, or leave the run waiting.
            return Failed.of(error)

    # The user's code gets the loop that `Workflow.run` gives it, and none of DBOS's context.
    result = await asyncio.wrap_future(contextvars.Context().run(submit, run()))
    if isinstance(result, Failed) and result.raised:  # The traceback goes no further than here.
        _log.warning("step %s failed", task.step, exc_info=result.raised)
    return write_result(result)


class _QueueScheduler(Scheduler):
    def __init__(self, progress: RunState, concurrency: dict[str, int]) -> None:
        super().__init__(progress, Log(progress.id))
        # A replay must start the same tasks, even if the definition's concurrency has changed.
        self._concurrency = concurrency
        self._queue = _queue_name(progress.plan, "tasks")
        self._queued: dict[str, tuple[WorkflowHandleAsync[Any], Task]] = {}

    async def _start(self, task: Task) -> None:
        order = {"fingerprint": self._progress.plan.fingerprint, "run": self._progress.id}
        work = {"task": vars(task), "trace": _current_trace()}
        handle = await DBOS.enqueue_workflow_async(self._queue, _run_task, {**order, **work})
        self._queued[handle.workflow_id] = handle, task

    async def _next_ended(self) -> tuple[Task, TaskResult]:
        DBOS.wake_queue(self._queue)
        handles = [handle for handle, _ in self._queued.values()]
        ended = await DBOS.wait_first_async(handles, polling_interval_sec=_RESULT_POLL_SECONDS)
        _, task = self._queued.pop(ended.workflow_id)
        try:
            return task, read_result(await ended.get_result())
        except dbos_errors.DBOSAwaitedWorkflowMaxRecoveryAttemptsExceeded:
            return task, Failed(f"lost its worker more than {_MAX_RECOVERIES} times.")
        except Exception as error:
            return task, Failed.of(error)
