"""One task, with its log, retries, timeout and span. Both runners perform tasks here."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tercel._runtime import call_either
from tercel.errors import StorageError
from tercel.tracing import Span, add_event, start_span
from tercel.workflow._plan import Action, Plan, Step
from tercel.workflow._records import read_result, write_result
from tercel.workflow._tasks import (
    Asked,
    Done,
    Failed,
    Log,
    Task,
    TaskResult,
    failure_from,
    question,
)

_log = logging.getLogger("tercel.workflow")


async def perform(plan: Plan, task: Task, outer: Log) -> TaskResult:
    """Every failure is a result. Only cancellation and `KeyboardInterrupt` propagate."""
    step = plan.steps[task.step]
    log = outer.of(task, is_approved=step.name in plan.approved)
    action = _action(step, task, log, is_nested=bool(outer.key))
    name = f"tercel.{'condition' if task.is_condition else 'step'} {step.name}"
    attributes = {
        "tercel.workflow.name": plan.name,
        "tercel.step.name": step.name,
        "tercel.step.kind": step.kind,
        "tercel.step.item": task.item,
    }
    with start_span(name, attributes, plan.tracer_provider) as span, span.current():
        if task.is_condition:
            result = await _decide(action, task, log, span)
        else:
            result = await _keep_trying(replace(step, action=action), task, log, span)
        if isinstance(result, Failed):
            span.fail(result.code)
        span.set({"tercel.step.paused": isinstance(result, Asked) or None})
    if outer.key or isinstance(result, Done):
        return result
    return replace(result, log=dict(log.entries))


def _action(step: Step, task: Task, log: Log, *, is_nested: bool) -> Action:
    action = step.action
    if task.is_condition and step.condition:
        action = step.condition
    elif log.is_approved if step.side_effects is None else step.side_effects:
        return partial(_logged, partial(_once, action))
    elif step.kind == "agent":
        return partial(_logged, action)
    # The output of an outermost task is in the state of a first run, and DBOS stores it too.
    is_kept = not is_nested and (log.is_durable or log.journal is None)
    return action if is_kept else partial(_logged, action)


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
    elif "done" in (record := write_result(result)):
        with suppress(StorageError):  # What the log has by now keeps any effect from repeating.
            await _off_loop(log, log.write, record)
    return result


async def _once(action: Action, task: Task, log: Log) -> TaskResult:
    """Log that the task starts. One that started before, and did not end, needs a person's word."""
    if isinstance(started := task.saved, dict):
        if task.answers is None:
            reason = "it was started before, and may have had its effect"
            return Asked([question("", reason, value=task.value)], started)
        if not all(task.answers.values()):
            return Failed("may have run, and was not run again.", "E_STEP_DENIED", saved=started)
        task = replace(task, saved=started["saved"], answers=started["answers"])
    started = {"revision": log.revision + 1, "saved": task.saved, "answers": task.answers}
    await _off_loop(log, log.write, {"saved": started})
    result = await _attempt(action, task, log)
    if isinstance(result, Failed) and (
        result.is_final or not getattr(result.raised, "safe_to_repeat", True)
    ):
        return replace(result, saved=started)
    return result


async def _off_loop(log: Log, function: Callable[..., Any], *arguments: Any) -> Any:
    return await call_either(function, *arguments) if log.journal else function(*arguments)


async def _decide(condition: Action, task: Task, log: Log, span: Span) -> TaskResult:
    result = await _attempt(condition, task, log)
    if isinstance(result, Failed):
        return replace(result, problem=f"has a condition that {result.problem}")
    span.set({"tercel.condition.met": result == Done(True)})
    return result


async def _keep_trying(step: Step, task: Task, log: Log, span: Span) -> TaskResult:
    result: TaskResult | None = None
    retries = 0
    try:
        async with asyncio.timeout(step.timeout_seconds):
            while True:
                span.set({"tercel.step.attempts": retries + 1})
                result = await _attempt(step.action, task, log)
                # What was approved once is done once.
                if not isinstance(result, Failed) or result.is_final or task.answers is not None:
                    break
                if (seconds := step.retry.wait_seconds(result.raised, retries)) is None:
                    break
                _log.info("step %s is tried again", step.name, exc_info=result.raised)
                add_event("tercel.retry", {"error.type": type(result.raised).__name__})
                await asyncio.sleep(seconds)
                retries += 1
    except TimeoutError as error:  # The limit's own: `_attempt` lets no error of the step's by.
        return _out_of_time(step, error, result)
    if isinstance(result, Failed) and retries:
        return replace(result, problem=f"was tried {retries + 1} times, and {result.problem}")
    return result


async def _attempt(action: Action, task: Task, log: Log) -> TaskResult:
    try:
        return await action(task, log)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # A step may turn our cancellation into another error, or meet a cancellation of its own.
        if (current := asyncio.current_task()) and current.cancelling():
            raise asyncio.CancelledError from error
        return failure_from(error)


def _out_of_time(step: Step, error: TimeoutError, last: TaskResult | None) -> Failed:
    problem = f"did not finish within {step.timeout_seconds:g} s"
    hint = "its effect is unknown: it may have happened. To allow longer, use with_timeout."
    if isinstance(last, Failed):
        return Failed(f"{problem}; before that it {last.problem}", "E_STEP_TIMEOUT", hint, error)
    return Failed(f"{problem}.", "E_STEP_TIMEOUT", hint, error)
