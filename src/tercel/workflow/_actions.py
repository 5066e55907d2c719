"""Functions, approvals and whole workflows, as what a step does."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tercel._runtime import call_either
from tercel.errors import TercelConfigError
from tercel.tools._tool import is_untrusted
from tercel.workflow._errors import WorkflowError, WorkflowPaused
from tercel.workflow._flow import run_here
from tercel.workflow._plan import Action, Plan
from tercel.workflow._progress import Progress, read_state
from tercel.workflow._tasks import Asked, Done, Failed, Outcome, Task, failure_from, question


def calling(function: Callable[..., Any], what: str, *, as_truth: bool = False) -> Action:
    takes_input, is_tainted = _takes_input(function, what), is_untrusted(function)

    async def call(task: Task) -> Outcome:
        value = await call_either(function, *[task.value] * takes_input)
        return Done(bool(value)) if as_truth else Done(value, is_tainted)

    return call


def _takes_input(function: Callable[..., Any], what: str) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some built-ins have none.
        return True
    for arguments in ([None], []):
        with suppress(TypeError):
            signature.bind(*arguments)
            return bool(arguments)
    raise TercelConfigError(
        f"{what} must take one argument, not {signature}.",
        hint="a step after several others gets one dict; functools.partial can fix the rest.",
    )


def asking(reason: str | None) -> Action:
    async def ask(task: Task) -> Outcome:
        if task.answers is None:
            return Asked([question("", reason, value=task.value)])
        if all(task.answers.values()):
            return Done(task.value)
        return Failed("was not approved.", "E_STEP_DENIED")

    return ask


def nesting(plan: Plan) -> Action:
    async def run(task: Task) -> Outcome:
        if task.saved is None:
            progress = Progress(plan, task.value, is_input_tainted=task.is_tainted)
        else:
            progress = read_state(plan, task.saved, task.answers)
        try:
            return Done(await run_here(progress), progress.is_any_tainted(plan.last))
        except WorkflowPaused as pause:
            return Asked(pause.pending, pause.state)
        except WorkflowError as error:  # A retry would run its finished steps again.
            return replace(failure_from(error), is_final=True, saved=error.state)

    return run
