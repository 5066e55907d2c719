"""Runs that outlive their process."""

from __future__ import annotations

import math
import os
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from tercel._runtime import acall, settle, wait_for_any
from tercel._settings import needs_extra, require_count, require_type
from tercel.errors import TercelConfigError
from tercel.workflow._plan import Plan
from tercel.workflow._state import (
    Approved,
    RunState,
    WorkflowError,
    WorkflowPaused,
    read_ending,
    read_state,
    write_state,
)
from tercel.workflow._workflow import Workflow, require_name, require_wait

if TYPE_CHECKING:
    from tercel.workflow._worker import Segment, Worker

_POLL_SECONDS = 0.1


class DurableRunner:
    """Runs workflows on DBOS, which stores each step's output. Needs the `durable` extra.

    Until it is closed, it also works on every run of these workflows in the database: those that
    other processes start, and those whose worker has died. A step that was under way in such a
    worker runs again, after an approval if it has side effects. A process may have one open runner.

    Args:
        database: a SQLite file or a SQLAlchemy URL; use PostgreSQL across machines. `None` is
            `workflows.db` in `TERCEL_DATA`, or else in the user's data folder.
        concurrency: how many steps and items of one workflow each worker performs at once.
        work: `False` only starts and reads runs, and leaves their steps to other processes.
    """

    def __init__(
        self,
        workflows: Workflow | Iterable[Workflow],
        *,
        database: str | os.PathLike[str] | None = None,
        concurrency: int = 8,
        work: bool = True,
    ) -> None:
        require_type("the database", database, str | os.PathLike | None, "a URL or a path")
        require_count("concurrency", concurrency)
        self._plans: dict[str, Plan] = {}
        for workflow in workflows if isinstance(workflows, Iterable) else [workflows]:
            plan = _plan_of(workflow)
            if self._plans.setdefault(plan.fingerprint, plan).steps != plan.steps:
                raise TercelConfigError(
                    f'two workflows named "{plan.name}" have the same steps.',
                    hint="give each a name or a version of its own.",
                )
        with needs_extra("a durable workflow", "durable"):
            from tercel.workflow._worker import Worker
        self._lock = threading.Lock()
        self._closed: futures.Future[None] = futures.Future()
        self._open_worker = Worker(database, self._plans, concurrency if work else None)

    def start(self, workflow: Workflow, input: Any = None, *, run_id: str | None = None) -> str:
        """Store a new run and return its id. A `run_id` that was started before starts nothing."""
        plan = self._known_plan(workflow)
        run_id = secrets.token_hex(16) if run_id is None else require_name("run_id", run_id)
        try:
            state = write_state(RunState(plan, input), "new")
        except WorkflowError as error:
            raise TercelConfigError(error.message, code=error.code, hint=error.hint) from None
        if not self._worker.enqueue(plan, 0, {"run_id": run_id, "state": state, "approved": None}):
            first = self._worker.first_order(run_id)["state"]
            if (first["workflow"], first["input"]) != (plan.name, state["input"]):
                raise TercelConfigError(
                    f'the run "{run_id}" exists, with another workflow or another input.'
                )
        return run_id

    def run(self, workflow: Workflow, input: Any = None, *, run_id: str | None = None) -> Any:
        """`start`, and then `result`. If the caller stops waiting, the run goes on."""
        return self.result(self.start(workflow, input, run_id=run_id))

    async def arun(
        self, workflow: Workflow, input: Any = None, *, run_id: str | None = None
    ) -> Any:
        return await acall(partial(self.run, workflow, input, run_id=run_id))

    def result(self, run_id: str, *, timeout: float | None = None) -> Any:
        """Wait for a run, and return or raise as `Workflow.run` does, or raise `TimeoutError`.

        A `WorkflowError` or a `WorkflowPaused` has the run's id in `run_id`.
        """
        seconds = math.inf if timeout is None else require_wait("the timeout", timeout)
        deadline = time.monotonic() + seconds
        try:
            segment = self._latest(run_id, 0, deadline)
            while segment.status == "running":
                if time.monotonic() >= deadline:
                    raise TimeoutError(f'the run "{run_id}" is still going.')
                settle(futures.Future(), _POLL_SECONDS)  # A sleep that an async caller can cancel.
                segment = self._latest(run_id, segment.number, deadline)
            if segment.ending is not None:
                return read_ending(segment.ending)
            if segment.status == "cancelled":
                raise WorkflowError(f'the run "{run_id}" was cancelled.', code="E_RUN_CANCELLED")
            message = f'DBOS gave up the run "{run_id}": {segment.error}'
            raise WorkflowError(message, code="E_STORAGE")
        except (WorkflowError, WorkflowPaused) as stop:
            stop.run_id = run_id
            raise
        except KeyboardInterrupt as interrupt:  # The caller of `run` may not know the id.
            interrupt.add_note(f'The run "{run_id}" is kept, and goes on wherever it has a worker.')
            raise

    async def aresult(self, run_id: str, *, timeout: float | None = None) -> Any:
        return await acall(partial(self.result, run_id, timeout=timeout))

    def resume(self, run_id: str, *, approved: Approved | None = None, wait: bool = True) -> Any:
        """Go on with a run that paused or failed. Of two callers at once, one is refused.

        Args:
            approved: as for `Workflow.resume`.
            wait: whether to return `result(run_id)`, or `None` once the answer is stored.
        """
        segment = self._latest(run_id)
        if not (state := segment.ending and segment.ending.get("state")):
            message = f'the run "{run_id}" cannot be resumed: it is {segment.status}.'
            raise TercelConfigError(message)
        if (plan := self._plans.get(state["fingerprint"])) is None:
            raise TercelConfigError(
                f'the run "{run_id}" is of a definition of "{state["workflow"]}" that this runner '
                "lacks.",
                hint="give the runner that one too; it may have several of one name.",
            )
        read_state(plan, state, approved)  # A bad answer must be refused here, and not stored.
        if isinstance(approved, Iterable):
            approved = dict(approved) if isinstance(approved, Mapping) else list(approved)
        order = {"run_id": run_id, "state": state, "approved": approved}
        if not self._worker.enqueue(plan, segment.number + 1, order):
            raise TercelConfigError(f'the run "{run_id}" has just been resumed by another caller.')
        return self.result(run_id) if wait else None

    async def aresume(
        self, run_id: str, *, approved: Approved | None = None, wait: bool = True
    ) -> Any:
        return await acall(partial(self.resume, run_id, approved=approved, wait=wait))

    def status(self, run_id: str) -> str:
        """`running`, `paused`, `done`, `failed` or `cancelled`."""
        return self._latest(run_id).status

    def runs(self) -> dict[str, str]:
        """The status of every run in the database, by id, oldest first."""
        return self._worker.statuses()

    def cancel(self, run_id: str) -> bool:
        """Start no more of a run's steps, and say whether it was running."""
        if (segment := self._latest(run_id)).status != "running":
            return False
        self._worker.cancel(segment)
        return self._latest(run_id, segment.number).status == "cancelled"

    def delete(self, run_id: str) -> None:
        """Remove a run that is not running, with its input and outputs."""
        if (segment := self._latest(run_id)).status == "running":
            raise TercelConfigError(f'the run "{run_id}" is running.', hint="cancel it first.")
        self._worker.delete(segment)

    def serve(self) -> None:
        """Block until the runner is closed, or Ctrl-C is pressed."""
        wait_for_any([self._closed], None)

    def close(self, *, drain_seconds: int = 0) -> None:
        """Stop working. Steps that are under way after `drain_seconds` go to another worker."""
        require_count("drain_seconds", drain_seconds, 0)
        with self._lock:
            if not self._closed.done():
                self._closed.set_result(None)
                self._open_worker.close(drain_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _worker(self) -> Worker:
        if self._closed.done():
            raise TercelConfigError("the runner is closed.", hint="a new one takes up its runs.")
        return self._open_worker

    def _known_plan(self, workflow: Workflow) -> Plan:
        plan = _plan_of(workflow)
        known = self._plans.get(plan.fingerprint)
        # Unnamed workflows of unnamed steps all look alike, and must not be taken for each other.
        if known is None or (plan.name == Workflow().name and known.steps != plan.steps):
            raise TercelConfigError(
                f'the runner does not have this workflow, "{plan.name}".',
                hint="pass it to DurableRunner, so that its runs can be taken up after a restart.",
            )
        return known

    def _latest(self, run_id: str, known: int = 0, deadline: float = math.inf) -> Segment:
        segment = self._worker.latest(require_name("run_id", run_id), known, deadline)
        if segment is None:
            raise TercelConfigError(f'there is no run "{run_id}".', code="E_UNKNOWN_RUN")
        return segment


def _plan_of(workflow: Workflow) -> Plan:
    require_type("the workflow", workflow, Workflow, "a Workflow")
    return workflow._plan()
