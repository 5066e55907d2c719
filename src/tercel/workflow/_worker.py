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
from typing import Any, TypeVar

import sqlalchemy as sa
from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors

from tercel._runtime import cancel_when, settle, spawn
from tercel.errors import StorageError, TercelConfigError
from tercel.storage import (
    DatabaseLike,
    data_dir,
    is_in_memory,
    prepare_sqlite,
    private_file,
    read_url,
)
from tercel.workflow import _legs
from tercel.workflow._plan import Plan
from tercel.workflow._pool import Phase, pool_class
from tercel.workflow._records import FORMAT_VERSION, Record
from tercel.workflow._roster import FileRoster, PostgresRoster, Roster

T = TypeVar("T")

# Whoever adds to a queue wakes its own worker at once. The others find out by polling.
_RUNS_POLL_SECONDS = 1.0
_TASKS_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 3.0
_PATIENCE_SECONDS = 5.0
_UNFINISHED = ["ENQUEUED", "PENDING"]
_DATABASE_ERRORS = (sa.exc.SQLAlchemyError, sqlite3.Error, OSError, dbos_errors.DBOSException)

_log = logging.getLogger("tercel.workflow")


@dataclass(frozen=True)
class Leg:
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
        """Add a run's next leg, and say whether this call was the first to add it."""
        queue = _legs.queue_name(plan, "runs")
        order = order | {"concurrency": plan.concurrency, "trace": _legs.current_trace()}

        def enqueue() -> bool:
            try:
                leg = _leg_id(order["run_id"], number)
                with SetWorkflowID(leg, workflow_id_reuse_policy="reject"):
                    DBOS.enqueue_workflow(queue, _legs.run_leg, order)
            except dbos_errors.DBOSWorkflowIDInUseError:
                return False
            if self._works:
                DBOS.wake_queue(queue)
            return True

        return self._ask(enqueue)

    def first_order(self, run_id: str) -> Record:
        (row,) = self._rows(workflow_ids=[_leg_id(run_id, 0)], load_input=True)
        assert row.input is not None
        order: Record = row.input["args"][0]
        return order

    def latest(self, run_id: str, known: int = 0, deadline: float = math.inf) -> Leg | None:
        """The run's latest leg, whose number is at least `known`. See `_ask` for `deadline`."""
        while True:
            ids = [_leg_id(run_id, known), _leg_id(run_id, known + 1)]
            legs = [
                _as_leg(row) for row in self._rows(deadline, workflow_ids=ids, load_output=True)
            ]
            if len(legs) < len(ids):
                return legs[0] if legs else None
            known += 1

    def all_latest(self) -> list[Leg]:
        latest: dict[str, Leg] = {}
        for leg in map(_as_leg, self._rows(name=_legs.LEG, load_output=True)):
            if leg.number >= latest.get(leg.run_id, leg).number:
                latest[leg.run_id] = leg
        return list(latest.values())

    def cancel(self, leg: Leg) -> None:
        name = _leg_id(leg.run_id, leg.number)
        self._ask(lambda: DBOS.cancel_workflow(name, cancel_children=True))

    def delete(self, latest: Leg) -> None:
        names = [_leg_id(latest.run_id, number) for number in range(latest.number + 1)]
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
        roster: Roster
        if address.get_backend_name() == "sqlite":
            path = private_file(address.database or "").resolve()
            with closing(sqlite3.connect(path)) as connection:
                prepare_sqlite(connection, None)  # In WAL mode, polling does not hold up writers.
            address, roster = address.set(database=str(path)), FileRoster(path, self._id)
        else:
            roster = PostgresRoster(address, self._id)
        with ExitStack() as undo:
            undo.callback(roster.leave)
            roster.attend()
            DBOS(config=self._config(address))
            if DBOS.executor_id != self._id:  # Given an instance, DBOS returns it in silence.
                raise TercelConfigError(
                    "this process already uses DBOS, which allows one instance.",
                    hint="give all workflows to one DurableRunner, or close the other first.",
                )
            undo.callback(self._destroy)
            _legs.plans |= self._plans
            self._launch(concurrency)
            if self._works:
                self._adopt(roster)
                self._warn_of_other_definitions()
                undo.callback(spawn(lambda: self._watch(roster)).result)
                undo.callback(self._stopping.set_result, None)
            self._phase = "open"
            return undo.pop_all()

    def _config(self, address: sa.URL) -> DBOSConfig:
        # DBOS connects to its cloud only with a `conductor_key`, and has no admin server.
        return {
            "name": "tercel",
            "system_database_url": address.render_as_string(hide_password=False),
            "dbos_system_schema": "tercel_workflows",
            "serializer": DBOSPortableJSONSerializer(),
            # The default is a hash of our source, so an upgrade of tercel would strand every run.
            "application_version": f"tercel-{FORMAT_VERSION}",
            "executor_id": self._id,
            "enable_otlp": False,
            "use_listen_notify": False,
            "db_engine_kwargs": {
                "hide_parameters": True,
                "poolclass": pool_class(lambda: self._phase),
            },
            "log_level": "ERROR",
        }

    def _launch(self, concurrency: int | None) -> None:
        limits = {
            _legs.queue_name(plan, what): limit
            for plan in self._plans.values()
            # A leg only waits for its tasks. If it took one of their places, they could all wait.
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
        _legs.plans.clear()

    def _watch(self, roster: Roster) -> None:
        cancel_when(self._stopping)
        with suppress(asyncio.CancelledError):
            while not futures.wait([self._stopping], _SWEEP_SECONDS).done:
                try:
                    # After the database's restart, the others need time to take their locks again.
                    if roster.attend():
                        self._adopt(roster)
                except sa.exc.OperationalError:
                    self._note_absence()
                except Exception as error:
                    _log.warning("cannot look for lost workers: %s", type(error).__name__)

    def _adopt(self, roster: Roster) -> None:
        """Put the work of dead workers back on its queues."""
        busy = {row.executor_id for row in self._rows(status="PENDING")} - {self._id}
        if gone := [worker for worker in busy if worker and roster.is_gone(worker)]:
            self._ask(lambda: DBOS.recover_workflows(gone))

    def _warn_of_other_definitions(self) -> None:
        own = {_legs.queue_name(plan, "runs") for plan in self._plans.values()}
        names = {plan.name for plan in self._plans.values()}
        queues = {row.queue_name or "" for row in self._rows(name=_legs.LEG, status=_UNFINISHED)}
        for name in sorted(names & {queue.rsplit(".", 2)[0] for queue in queues - own}):
            _log.warning(
                'runs of another definition of "%s" are unfinished, and need a worker that has it',
                name,
            )


def _apart(function: Callable[[], T]) -> futures.Future[T]:
    # DBOS refuses a thread with a running loop, and its async calls take over the loop's
    # executor. So it is called in a thread of its own, outside any workflow of its.
    return contextvars.Context().run(spawn, function)


def _leg_id(run_id: str, number: int) -> str:
    return f"{run_id}#{number}"


def _as_leg(row: WorkflowStatus) -> Leg:
    run_id, _, number = row.workflow_id.rpartition("#")
    if row.status == "SUCCESS" and row.output:
        return Leg(run_id, int(number), row.output["status"], row.output, None)
    status = "running" if row.status in _UNFINISHED else "failed"
    status = "cancelled" if row.status == "CANCELLED" else status
    return Leg(run_id, int(number), status, None, row.error)
