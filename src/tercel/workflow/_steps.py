"""What each kind of step does: a function, an approval, a workflow, an agent, a remote agent."""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from tercel._effects import effects_of, side_effect, wait_for_abandoned
from tercel._runtime import acall, call_either, drain
from tercel.agent import Agent, Progress, open_run, read_paused
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.messages import Message
from tercel.tools import declared, read_context
from tercel.workflow._errors import WorkflowError, WorkflowPaused
from tercel.workflow._plan import Action, Plan
from tercel.workflow._retry import loaded_sdk
from tercel.workflow._scheduler import run_here
from tercel.workflow._state import RunState, read_state
from tercel.workflow._tasks import (
    Asked,
    Done,
    Failed,
    Log,
    Task,
    TaskResult,
    as_error,
    failure_from,
    question,
)

if TYPE_CHECKING:
    from tercel.client import AsyncRemoteAgent, ChatResponse, RemoteAgent

Remote: TypeAlias = "RemoteAgent | AsyncRemoteAgent"

# A history that carries the mark and nothing else, so the model is asked the same either way.
_TAINTED = (Message("system", untrusted=True),)


def calling(function: Callable[..., Any], what: str) -> Action:
    takes_input, is_tainted = _takes_input(function, what), bool(declared(function, "untrusted"))
    side_effects = declared(function, "side_effects")

    def guarded(abandoned: threading.Event, *arguments: Any) -> Any:
        wait_for_abandoned(what)
        with side_effect(what, abandoned):
            return function(*arguments)

    async def call(task: Task, log: Log) -> TaskResult:
        # A durable worker may leave in the middle of a step that another will run again.
        is_repeated = log.is_durable and not (side_effects or log.is_approved)
        is_free = is_repeated or side_effects is False or inspect.iscoroutinefunction(function)
        abandoned = threading.Event()
        try:
            with effects_of(log.run):
                work = function if is_free else partial(guarded, abandoned)
                return Done(await call_either(work, *[task.value] * takes_input), is_tainted)
        finally:
            abandoned.set()

    return call


def testing(function: Callable[..., Any]) -> Action:
    takes_input = _takes_input(function, "when")

    async def test(task: Task, _: Log) -> TaskResult:
        return Done(bool(await call_either(function, *[task.value] * takes_input)))

    return test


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
    async def ask(task: Task, _: Log) -> TaskResult:
        if task.answers is None:
            return Asked([question("", reason, value=task.value)])
        if all(task.answers.values()):
            return Done(task.value)
        return Failed("was not approved.", "E_STEP_DENIED")

    return ask


def nesting(plan: Plan) -> Action:
    async def run(task: Task, log: Log) -> TaskResult:
        if task.saved is None:
            state = RunState(plan, task.value, is_input_tainted=task.is_tainted)
        else:
            state = read_state(plan, task.saved, task.answers)
        try:
            return Done(await run_here(state, log), state.is_any_tainted(plan.last))
        except WorkflowPaused as pause:
            return Asked(pause.pending, pause.state)
        except WorkflowError as error:  # A retry would run its finished steps again.
            return replace(failure_from(error), is_final=True, saved=error.state)

    return run


def prompting(agent: Agent, context: Mapping[str, Any] | None) -> Action:
    values = read_context(agent.tools, context)

    def take_turn(task: Task, log: Log) -> TaskResult:
        if task.saved is not None:
            progress, saved = read_paused(task.saved, agent.tools)
        elif isinstance(task.value, str) and task.value.strip():
            progress, saved = Progress([*_TAINTED] * task.is_tainted), None
        else:
            return _not_text(task)
        run = open_run(agent, progress, values, saved)
        run.is_watched, run.record = False, lambda checkpoint: log.write({"saved": checkpoint})
        result = drain(run.begin(task.value) if saved is None else run.resume(task.answers or {}))
        if result.paused is not None:
            return Asked([_about(call) for call in result.paused["pending"]], result.paused)
        if (failed := _failure(result.status, result.text, result.error)) is None:
            return Done(result.text, any(message.untrusted for message in result.messages))
        if not progress.revision:  # It has had no effect, so it can start over.
            return failed
        # A side effect that failed may be half done, so `with_retry` does not make it again.
        is_final = any(agent.tools.get(one.name).side_effects for one in progress.step_failures)
        is_final |= bool(progress.proposed)
        return replace(failed, is_final=is_final, saved=run.checkpoint(retry=True))

    async def prompt(task: Task, log: Log) -> TaskResult:
        return await acall(partial(take_turn, task, log))

    return prompt


def is_remote(value: object) -> TypeGuard[Remote]:
    sdk = loaded_sdk()
    return sdk is not None and isinstance(value, sdk.RemoteAgent | sdk.AsyncRemoteAgent)


def prompting_remotely(template: Remote) -> Action:
    async def prompt(task: Task, _: Log) -> TaskResult:
        # A remote agent is one conversation. Runs and items must not read each other's.
        agent = copy.copy(template)
        agent.session_id, agent._approval_id = task.saved or (template._memory.session_id, None)
        if task.answers is not None:
            reply: ChatResponse = await call_either(agent.resume, _approved(task))
        elif isinstance(task.value, str):
            reply = await call_either(agent.chat, task.value)
        else:
            return _not_text(task)
        if reply.approval_id is not None:
            return await _waiting(agent, reply)
        if failed := _failure(reply.status, reply.response, None):
            # Another attempt would start from the request, and repeat any effect.
            return replace(failed, is_final=bool(reply.calls or agent.config.tools))
        return Done(reply.response)

    return prompt


async def _waiting(agent: Remote, reply: ChatResponse) -> TaskResult:
    client: Any = agent._client
    try:
        approvals = await call_either(client.approvals, reply.session_id)
    except TercelError as error:
        return replace(failure_from(error), is_final=True)
    calls = [call for one in approvals if one.id == reply.approval_id for call in one.calls]
    if not calls:
        return Failed("waited for an approval that was answered at the daemon.", is_final=True)
    questions = [_about(call.model_dump()) for call in calls]
    return Asked(questions, [reply.session_id, reply.approval_id])


def _approved(task: Task) -> list[str]:
    return [key for key, answer in (task.answers or {}).items() if answer]


def _about(call: Mapping[str, Any]) -> dict[str, Any]:
    shown = {"name": call["name"], "arguments": call["arguments"]}
    return question(call["id"], call.get("reason"), call=shown)


def _not_text(task: Task) -> Failed:
    given = "an empty one" if isinstance(task.value, str) else type(task.value).__name__
    return Failed(
        f"is an agent, so its input must be text, not {given}.",
        hint="put a step before it that writes the request.",
    )


def _failure(status: str | None, text: str, error: ErrorInfo | None) -> Failed | None:
    """A refusal or a question must not reach the next step as if it were the answer."""
    if status == "blocked":
        return Failed(f"was refused by a guard: {text}", "E_BLOCKED")
    if status == "clarify":
        return Failed(f"ended on a question: {text}", "E_STEP_UNCLEAR")
    if status == "error":
        info = error or ErrorInfo("E_ERROR", text)
        return Failed(f"failed: {info.message}", hint=info.hint, raised=as_error(info))
    return None
