"""Which tasks to start next, and how one is performed: written once for both runners.

The scheduler calls no step or condition itself: both are tasks. So the tasks that are started
follow from the order in which earlier ones ended, and from nothing else. DBOS records that order,
and can therefore replay the scheduler after a crash.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tercel._runtime import call_either
from tercel.errors import StorageError
from tercel.tracing import Span, add_event, start_span
from tercel.workflow._plan import Action, Asked, Done, Failed, Log, Plan, Step, Task, TaskResult
from tercel.workflow._state import (
    RunState,
    WorkflowError,
    WorkflowPaused,
    read_result,
    write_result,
    write_state,
)

_log = logging.getLogger("tercel.workflow")


class Scheduler:
    """Takes a run as far as it can go, on this loop. A subclass may perform its tasks elsewhere."""

    def __init__(self, progress: RunState, log: Log) -> None:
        self._progress, self._log = progress, log
        self._concurrency = progress.plan.concurrency
        self._started: dict[asyncio.Task[TaskResult], Task] = {}
        self._ended: asyncio.Queue[asyncio.Task[TaskResult]] = asyncio.Queue()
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
            try:
                await self._start_ready()
                while self._running:
                    self._record(*await self._next_ended())
                    await self._start_ready()
            finally:
                for running in self._started:
                    running.cancel()
                await asyncio.gather(*self._started, return_exceptions=True)
            stop = self._stop()
            if isinstance(stop, WorkflowError):
                span.fail(stop.code)
            span.set({"tercel.workflow.paused": isinstance(stop, WorkflowPaused) or None})
        if stop:
            raise stop
        return self._progress.output

    async def _start(self, task: Task) -> None:
        running = asyncio.create_task(perform(self._progress.plan, task, self._log))
        running.add_done_callback(self._ended.put_nowait)
        self._started[running] = task

    async def _next_ended(self) -> tuple[Task, TaskResult]:
        ended = await self._ended.get()
        return self._started.pop(ended), ended.result()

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
                await self._start(task)

    async def _tasks(self, step: Step) -> list[Task]:
        progress = self._progress
        is_tainted = progress.is_any_tainted(step.needs)
        whole = Task(step.name, progress.input_of(step), is_tainted=is_tainted)
        if step.condition and step.name not in progress.admitted:
            return [replace(whole, is_condition=True)]
        tasks = []
        for task in await self._split(whole) if step.is_map else [whole]:
            task = replace(task, log=progress.logs.get(task.place, {}))
            if task.place not in progress.asked:
                tasks.append(replace(task, saved=progress.begun.get(task.place)))
            elif answers := progress.answers.get(task.place):
                tasks.append(replace(task, answers=answers, saved=progress.asked[task.place]))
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
                self._fail(whole, Failed.of(error))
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
        if not isinstance(result, Done) and result.log:
            progress.logs[task.place] = result.log
        if isinstance(result, Failed):
            self._fail(task, result)
            if result.saved is not None:
                progress.begun[task.place] = result.saved
        elif isinstance(result, Asked):
            progress.ask(task.place, result)
        elif task.is_condition and result.value:
            progress.admitted.add(task.step)
            del self._unstarted[task.step]
        elif task.is_condition:
            progress.skipped.add(task.step)
            self._finish(task.step, task.value)
        else:
            progress.begun.pop(task.place, None)
            if result.is_tainted:
                progress.tainted.add(task.step)
            if task.item is None:
                self._finish(task.step, result.value)
            else:
                progress.items[task.step][task.item] = result.value
                self._gather(task.step)
        self._wake(task.step)

    def _fail(self, task: Task, failed: Failed) -> None:
        where = "" if task.item is None else f"item {task.item} of "
        message = f'{where}step "{task.step}" {failed.problem}'
        error = WorkflowError(
            message, code=failed.code, hint=failed.hint, step=task.step, item=task.item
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


async def perform(plan: Plan, task: Task, outer: Log) -> TaskResult:
    """Every failure is a result. Only cancellation and `KeyboardInterrupt` propagate."""
    step, log = plan.steps[task.step], outer.of(task)
    name = f"tercel.{'condition' if task.is_condition else 'step'} {step.name}"
    attributes = {
        "tercel.workflow.name": plan.name,
        "tercel.step.name": step.name,
        "tercel.step.kind": step.kind,
        "tercel.step.item": task.item,
    }
    with start_span(name, attributes, plan.tracer_provider) as span, span.current():
        if task.is_condition and step.condition:
            result = await _attempt(partial(_logged, step.condition), task, log)
            if isinstance(result, Failed):
                result = replace(result, problem=f"has a condition that {result.problem}")
            else:
                span.set({"tercel.condition.met": result == Done(True)})
        else:
            result = await _keep_trying(step, task, log, span)
        if isinstance(result, Failed):
            span.fail(result.code)
        span.set({"tercel.step.paused": isinstance(result, Asked) or None})
    if log.is_nested or isinstance(result, Done):
        return result
    return replace(result, log=dict(log.entries))


async def _logged(action: Action, task: Task, log: Log) -> TaskResult:
    """Go on from the log, if that is further than `task` knows."""
    if latest := await _off_loop(log, log.read):
        if "done" in latest:
            return read_result(latest)
        if latest["saved"] != task.saved:  # So its answers are to questions that are past.
            task = replace(task, saved=latest["saved"], answers=None)
    result = await action(task, log)
    if not isinstance(result, Done):
        log.amend({"saved": result.saved})
    elif (log.journal or log.is_nested) and "done" in (record := write_result(result)):
        with suppress(StorageError):  # What the log has by now keeps any effect from repeating.
            await _off_loop(log, log.write, record)
    return result


async def _at_most_once(action: Action, task: Task, log: Log) -> TaskResult:
    """Log that the task starts. One that started before, and did not end, needs a person's word."""
    if isinstance(started := task.saved, dict):
        if task.answers is None:
            reason = "it was started before, and may have had its effect"
            return Asked.about(task, reason, started)
        if not all(task.answers.values()):
            return Failed("may have run, and was not run again.", "E_STEP_DENIED", saved=started)
        task = replace(task, saved=started["saved"], answers=started["answers"])
    started = {"revision": log.revision + 1, "saved": task.saved, "answers": task.answers}
    await _off_loop(log, log.write, {"saved": started})
    result = await _attempt(action, task, log)
    if isinstance(result, Failed) and result.is_final:
        return replace(result, saved=started)
    return result


async def _off_loop(log: Log, function: Callable[..., Any], *arguments: Any) -> Any:
    return await call_either(function, *arguments) if log.journal else function(*arguments)


async def _keep_trying(step: Step, task: Task, log: Log, span: Span) -> TaskResult:
    action = partial(_at_most_once, step.action) if step.side_effects else step.action
    result: TaskResult | None = None
    try:
        async with asyncio.timeout(step.timeout_seconds):
            for retries in itertools.count():
                span.set({"tercel.step.attempts": retries + 1})
                result = await _attempt(partial(_logged, action), task, log)
                if not isinstance(result, Failed):
                    return result
                # What was approved once is done once.
                retry = None if result.is_final or task.answers is not None else step.retry
                if not retry or (seconds := retry(result.raised, retries)) is None:
                    tried = f"was tried {retries + 1} times, and " if retries else ""
                    return replace(result, problem=tried + result.problem)
                _log.info("step %s is tried again", step.name, exc_info=result.raised)
                add_event("tercel.retry", {"error.type": type(result.raised).__name__})
                await asyncio.sleep(seconds)
    except TimeoutError as error:  # The limit's own: `_attempt` lets no error of the step's by.
        timeout = error
    before = f"; before that it {result.problem}" if isinstance(result, Failed) else "."
    problem = f"did not finish within {step.timeout_seconds:g} s{before}"
    hint = "its effect is unknown: it may have happened. To allow longer, use with_timeout."
    return Failed(problem, "E_STEP_TIMEOUT", hint, timeout)


async def _attempt(action: Action, task: Task, log: Log) -> TaskResult:
    try:
        return await action(task, log)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # A step may turn our cancellation into another error, or meet a cancellation of its own.
        if (current := asyncio.current_task()) and current.cancelling():
            raise asyncio.CancelledError from error
        return Failed.of(error)
