"""One task, with its step's retries, timeout and span. Both runners perform tasks here."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace

from tercel.tracing import Span, add_event, start_span
from tercel.workflow._plan import Action, Plan, Step
from tercel.workflow._tasks import Asked, Done, Failed, Outcome, Task, failure_from

_log = logging.getLogger("tercel.workflow")


async def perform(plan: Plan, task: Task) -> Outcome:
    """Every failure is an outcome. Only cancellation and `KeyboardInterrupt` propagate."""
    step = plan.steps[task.step]
    name = f"tercel.{'condition' if task.is_condition else 'step'} {step.name}"
    attributes = {
        "tercel.workflow.name": plan.name,
        "tercel.step.name": step.name,
        "tercel.step.kind": step.kind,
        "tercel.step.item": task.item,
    }
    with start_span(name, attributes, plan.tracer_provider) as span, span.current():
        if task.is_condition and step.condition:
            outcome = await _decide(step.condition, task, span)
        else:
            outcome = await _keep_trying(step, task, span)
        if isinstance(outcome, Failed):
            span.fail(outcome.code)
        span.set({"tercel.step.paused": isinstance(outcome, Asked) or None})
    return outcome


async def _decide(condition: Action, task: Task, span: Span) -> Outcome:
    outcome = await _attempt(condition, task)
    if isinstance(outcome, Failed):
        return replace(outcome, problem=f"has a condition that {outcome.problem}")
    span.set({"tercel.condition.met": outcome == Done(True)})
    return outcome


async def _keep_trying(step: Step, task: Task, span: Span) -> Outcome:
    outcome: Outcome | None = None
    retries = 0
    try:
        async with asyncio.timeout(step.timeout_seconds):
            while True:
                span.set({"tercel.step.attempts": retries + 1})
                outcome = await _attempt(step.action, task)
                # What was approved once is done once.
                if not isinstance(outcome, Failed) or outcome.is_final or task.answers is not None:
                    break
                if (seconds := step.retry.wait_seconds(outcome.raised, retries)) is None:
                    break
                _log.info("step %s is tried again", step.name, exc_info=outcome.raised)
                add_event("tercel.retry", {"error.type": type(outcome.raised).__name__})
                await asyncio.sleep(seconds)
                retries += 1
    except TimeoutError as error:  # The limit's own: `_attempt` lets no error of the step's by.
        return _out_of_time(step, error, outcome)
    if isinstance(outcome, Failed) and retries:
        return replace(outcome, problem=f"was tried {retries + 1} times, and {outcome.problem}")
    return outcome


async def _attempt(action: Action, task: Task) -> Outcome:
    try:
        return await action(task)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # A step may turn our cancellation into another error, or meet a cancellation of its own.
        if (current := asyncio.current_task()) and current.cancelling():
            raise asyncio.CancelledError from error
        return failure_from(error)


def _out_of_time(step: Step, error: TimeoutError, last: Outcome | None) -> Failed:
    problem = f"did not finish within {step.timeout_seconds:g} s"
    hint = "it may still have had its effect. To allow longer, use with_timeout."
    if isinstance(last, Failed):
        return Failed(f"{problem}; before that it {last.problem}", "E_STEP_TIMEOUT", hint, error)
    return Failed(f"{problem}.", "E_STEP_TIMEOUT", hint, error)
