"""The two functions that DBOS runs.

A segment takes a run from its start, or from a resumption, to its end, a pause or a failure. So a
paused run is only a row: no thread waits for it, and no worker need be up. A segment puts each
task on a queue, and DBOS stores what came of it.

Both are async. A sync one that waits would hold a thread that DBOS cannot stop, and the process
could never exit.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dbos import DBOS, WorkflowHandleAsync
from dbos import error as dbos_errors
from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tercel._runtime import submit
from tercel.storage import Journal
from tercel.workflow._errors import WorkflowError, WorkflowPaused
from tercel.workflow._perform import perform
from tercel.workflow._plan import Plan
from tercel.workflow._records import Record, read_result, write_output, write_result, write_stop
from tercel.workflow._scheduler import Scheduler
from tercel.workflow._state import read_state
from tercel.workflow._tasks import Failed, Log, Task, TaskResult, failure_from

SEGMENT = "tercel.leg"  # The name that stored runs have.
POLL_SECONDS = 0.1

# A step that kills its worker must not go round the workers for ever.
_MAX_RECOVERIES = 10

_log = logging.getLogger("tercel.workflow")
_propagator = TraceContextTextMapPropagator()


@dataclass
class _Current:
    """What the open runner works with. DBOS is one instance a process, and so is this."""

    plans: dict[str, Plan] = field(default_factory=dict)  # By fingerprint.
    journal: Journal | None = None


current = _Current()


def queue_name(plan: Plan, what: str) -> str:
    """Each definition has queues of its own, so a worker is only given what it can run."""
    return f"{plan.name}.{plan.fingerprint}.{what}"


def current_trace() -> dict[str, str]:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier


@contextmanager
def _under(trace: Mapping[str, str]) -> Iterator[None]:
    token = context.attach(_propagator.extract(trace))
    try:
        yield
    finally:
        context.detach(token)


@DBOS.workflow(name=SEGMENT, max_recovery_attempts=None)
async def run_segment(order: Record) -> Record:
    plan = current.plans[order["state"]["fingerprint"]]
    # A state in format 1 has no id, and a replay must give it the same one.
    progress = read_state(plan, {"id": order["run_id"]} | order["state"], order["approved"])
    # A replay must start the same tasks, even if the definition's concurrency has changed since.
    scheduler = Scheduler(progress, _QueuePool(plan, progress.id), order["concurrency"])
    try:
        with _under(order["trace"]):
            return write_output(await scheduler.run(order["run_id"]))
    except (WorkflowError, WorkflowPaused) as stop:
        return write_stop(stop)


@DBOS.workflow(name="tercel.task", max_recovery_attempts=_MAX_RECOVERIES)
async def _run_task(order: Record) -> Record:
    plan, task = current.plans[order["fingerprint"]], Task(**order["task"])
    log = Log(order.get("run") or str(DBOS.workflow_id), current.journal, is_durable=True)

    async def run() -> TaskResult:
        try:
            with _under(order["trace"]):
                return await perform(plan, task, log)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # It would stop DBOS's loop, or leave the run waiting.
            return failure_from(error)

    # The user's code gets the loop that `Workflow.run` gives it, and none of DBOS's context.
    result = await asyncio.wrap_future(contextvars.Context().run(submit, run()))
    if isinstance(result, Failed) and result.raised:  # The traceback goes no further than here.
        _log.warning("step %s failed", task.step, exc_info=result.raised)
    return write_result(result)


class _QueuePool:
    def __init__(self, plan: Plan, run: str) -> None:
        self._about = {"fingerprint": plan.fingerprint, "run": run}
        self._queue = queue_name(plan, "tasks")
        self._running: dict[str, tuple[WorkflowHandleAsync[Any], Task]] = {}

    async def start(self, task: Task) -> None:
        order = self._about | {"task": vars(task), "trace": current_trace()}
        handle = await DBOS.enqueue_workflow_async(self._queue, _run_task, order)
        self._running[handle.workflow_id] = handle, task

    async def next_ended(self) -> tuple[Task, TaskResult]:
        DBOS.wake_queue(self._queue)
        handles = [handle for handle, _ in self._running.values()]
        ended = await DBOS.wait_first_async(handles, polling_interval_sec=POLL_SECONDS)
        _, task = self._running.pop(ended.workflow_id)
        try:
            return task, read_result(await ended.get_result())
        except dbos_errors.DBOSAwaitedWorkflowMaxRecoveryAttemptsExceeded:
            return task, Failed(f"lost its worker more than {_MAX_RECOVERIES} times.")
        except Exception as error:
            return task, failure_from(error)
