"""Which tasks to start next, written once for both runners.

No step or condition is called here: both are tasks. So the tasks that are started follow from the
order in which earlier ones ended, and from nothing else. DBOS records that order, and can
therefore replay this code after a crash.
"""

from __future__ import annotations

import asyncio
import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from tercel._runtime import call_either
from tercel.tracing import start_span
from tercel.workflow._errors import WorkflowError, WorkflowPaused
from tercel.workflow._perform import perform
from tercel.workflow._plan import Plan, Step
from tercel.workflow._state import RunState, write_state
from tercel.workflow._tasks import Asked, Done, Failed, Log, Task, TaskResult, failure_from


class Pool(Protocol):
    """Where tasks are performed."""

    async def start(self, task: Task) -> None: ...

    async def next_ended(self) -> tuple[Task, TaskResult]: ...


class Scheduler:
    """Takes a run as far as it can go. `concurrency` is the most tasks at once, by step."""

    def __init__(self, progress: RunState, pool: Pool, concurrency: Mapping[str, int]) -> None:
        self._progress = progress
        self._pool = pool
        self._concurrency = concurrency
        self._unstarted: dict[str, deque[Task]] = {}
        self._running: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}
        self._failures: list[WorkflowError] = []
        self._unmet = {s.name: len({*s.needs} - progress.finished) for s in progress.left}
        # A heap of the steps that may have a task to start, so that no event looks at them all.
        self._due: list[tuple[int, str]] = []
        for name in self._unmet:
            self._wake(name)

    async def run(self, run_id: str | None = None) -> Any:
        """Return the workflow's output, or raise `WorkflowError` or `WorkflowPaused`."""
        plan = self._progress.plan
        attributes = {"tercel.workflow.name": plan.name, "tercel.workflow.run_id": run_id}
        span = start_span(f"tercel.workflow {plan.name}", attributes, plan.tracer_provider)
        with span, span.current():
            await self._start_ready()
            while self._running:
                self._record(*await self._pool.next_ended())
                await self._start_ready()
            stop = self._stop()
            if isinstance(stop, WorkflowError):
                span.fail(stop.code)
            span.set({"tercel.workflow.paused": isinstance(stop, WorkflowPaused) or None})
        if stop:
            raise stop
        return self._progress.output

    def _wake(self, name: str) -> None:
        if not self._unmet[name]:
            heapq.heappush(self._due, (self._progress.plan.ranks[name], name))

    def _finish(self, name: str, output: Any) -> None:
        self._progress.finish(name, output)
        for follower in self._progress.plan.followers[name]:
            self._unmet[follower] -= 1
            self._wake(follower)

    async def _start_ready(self) -> None:
        progress = self._progress
        while self._due and not self._failures:
            _, name = heapq.heappop(self._due)
            if name not in self._unstarted:
                self._unstarted[name] = deque(await self._tasks(progress.plan.steps[name]))
            while self._unstarted[name] and self._running[name] < self._concurrency[name]:
                task = self._unstarted[name].popleft()
                progress.asked.pop(task.place, None)
                self._running[name] += 1
                await self._pool.start(task)

    async def _tasks(self, step: Step) -> list[Task]:
        progress = self._progress
        is_tainted = progress.is_any_tainted(step.needs)
        whole = Task(step.name, progress.input_of(step), is_tainted=is_tainted)
        if step.condition and step.name not in progress.admitted:
            return [replace(whole, is_condition=True)]
        tasks = []
        for task in await self._split(whole) if step.is_map else [whole]:
            task = replace(task, log=progress.logs.get(task.place, {}))
            if (asked := progress.asked.get(task.place)) is None:
                tasks.append(replace(task, saved=progress.begun.get(task.place)))
            elif answers := progress.answers.get(task.place):
                tasks.append(replace(task, answers=answers, saved=asked.saved))
        return tasks

    async def _split(self, whole: Task) -> list[Task]:
        values = whole.value
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            self._fail(whole, Failed(f"maps over a list, but was given {type(values).__name__}."))
            return []
        if not isinstance(values, list):  # Only in process, where it may be a generator.
            try:
                values = await call_either(list, values)
            except Exception as error:
                self._fail(whole, failure_from(error))
                return []
        self._sizes[whole.step] = len(values)
        done = self._progress.items.setdefault(whole.step, {})
        self._gather(whole.step)
        return [replace(whole, value=v, item=n) for n, v in enumerate(values) if n not in done]

    def _gather(self, name: str) -> None:
        items = self._progress.items[name]
        if len(items) == self._sizes[name]:
            self._finish(name, [items[index] for index in sorted(items)])

    def _record(self, task: Task, result: TaskResult) -> None:
        progress = self._progress
        self._running[task.step] -= 1
        if not self._running[task.step]:
            del self._running[task.step]
        progress.logs.pop(task.place, None)
        if not isinstance(result, Done):
            progress.logs[task.place] = result.log
        if isinstance(result, Failed):
            self._fail(task, result)
            if result.saved is not None:
                progress.begun[task.place] = result.saved
        elif isinstance(result, Asked):
            progress.asked[task.place] = result
        elif task.is_condition and result.value:
            progress.admitted.add(task.step)
            del self._unstarted[task.step]
        elif task.is_condition:
            progress.skipped.add(task.step)
            self._finish(task.step, task.value)
        else:
            self._keep(task, result)
        self._wake(task.step)

    def _keep(self, task: Task, done: Done) -> None:
        progress = self._progress
        progress.begun.pop(task.place, None)
        if done.is_tainted:
            progress.tainted.add(task.step)
        if task.item is None:
            self._finish(task.step, done.value)
        else:
            progress.items[task.step][task.item] = done.value
            self._gather(task.step)

    def _fail(self, task: Task, failed: Failed) -> None:
        where = "" if task.item is None else f"item {task.item} of "
        error = WorkflowError(
            f'{where}step "{task.step}" {failed.problem}',
            code=failed.code,
            hint=failed.hint,
            step=task.step,
            item=task.item,
        )
        error.__cause__ = failed.raised
        self._failures.append(error)

    def _stop(self) -> WorkflowError | WorkflowPaused | None:
        progress = self._progress
        if not self._failures:
            if not progress.left:
                return None
            try:
                return WorkflowPaused(write_state(progress, "paused"), progress.results)
            except WorkflowError as unsaved:
                self._failures.append(unsaved)
        error, *others = self._failures
        for other in others:
            error.add_note(f"Also, {other.message}")
        error.results, error.partial = progress.results, progress.items
        with suppress(WorkflowError):
            error.state = write_state(progress, "failed")
        return error


class _LocalPool:
    def __init__(self, plan: Plan, log: Log) -> None:
        self._plan = plan
        self._log = log
        self._running: dict[asyncio.Task[TaskResult], Task] = {}
        self._ended: asyncio.Queue[asyncio.Task[TaskResult]] = asyncio.Queue()

    async def start(self, task: Task) -> None:
        running = asyncio.create_task(perform(self._plan, task, self._log))
        running.add_done_callback(self._ended.put_nowait)
        self._running[running] = task

    async def next_ended(self) -> tuple[Task, TaskResult]:
        ended = await self._ended.get()
        return self._running.pop(ended), ended.result()

    async def cancel(self) -> None:
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


async def run_here(progress: RunState, log: Log) -> Any:
    """Run in this process, on the current loop."""
    pool = _LocalPool(progress.plan, log)
    try:
        return await Scheduler(progress, pool, progress.plan.concurrency).run()
    finally:
        await pool.cancel()
