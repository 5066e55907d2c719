"""A workflow's definition, what each kind of step does, and the ways to run it in process."""

from __future__ import annotations

import copy
import inspect
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tercel._effects import effects_of, side_effect, wait_for_abandoned
from tercel._runtime import acall, call_either, drain, wait
from tercel._settings import is_number, require_count, require_names, require_type
from tercel.agent import Agent, Progress, open_run, read_paused
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.messages import Message
from tercel.tools import declared, read_context
from tercel.wire import require_seconds, retry_delay
from tercel.workflow._plan import (
    Action,
    Asked,
    Done,
    Failed,
    Log,
    Plan,
    Retry,
    Step,
    Task,
    TaskResult,
)
from tercel.workflow._scheduler import Scheduler
from tercel.workflow._state import (
    Approved,
    RunState,
    WorkflowError,
    WorkflowPaused,
    as_error,
    read_state,
)

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from tercel.client import AsyncRemoteAgent, RemoteAgent, RetryConfig

StepLike: TypeAlias = "Callable[..., Any] | Agent | RemoteAgent | AsyncRemoteAgent | Workflow"
After = str | Iterable[str] | None
Condition = Callable[..., Any] | None
Context = Mapping[str, Any] | None
Kinds = type[Exception] | tuple[type[Exception], ...]

_MAX_NAME_CHARS = 200
# A history that carries the mark and nothing else, so the model is asked the same either way.
_TAINTED = (Message("system", untrusted=True),)


class Workflow:
    """Steps, each of which is given the output of the one before it, unless `after` says otherwise.

    The methods that define steps change the workflow and return it. A workflow keeps nothing of
    its runs, and may be shared between threads and tasks.

    Args:
        name: what spans, saved states and durable runs call it.
        version: any text. Change it when runs that are under way must not meet the new code.
        journal: the SQLite file or PostgreSQL URL in which `resume` records its steps. `None` is
            `journal.db` in `TERCEL_DATA`, or else in the user's data folder.
        tracer_provider: gets the spans, in the place of the global provider.
    """

    def __init__(
        self,
        name: str = "workflow",
        *,
        version: str | None = None,
        journal: str | os.PathLike[str] | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        require_type("version", version, str | None, "text")
        require_type("journal", journal, str | os.PathLike | None, "a URL or a path")
        self.name = require_name("the workflow's name", name)
        self.version = version
        self._journal = journal
        self._tracer_provider = tracer_provider
        self._steps: dict[str, Step] = {}
        self._numbers: dict[str, int] = {}

    def step(
        self,
        name: str | StepLike | None = None,
        fn: StepLike | None = None,
        *,
        after: After = None,
        when: Condition = None,
        context: Context = None,
    ) -> Self:
        """Add a step, as `step(name, fn)` or, to name it after the function, as `step(fn)`.

        Args:
            fn: a function of the input, sync or async; an `Agent` or a `RemoteAgent`, whose
                request is the input and whose text is the output; or another workflow.
            after: a step's name, for its output; or a list of names, for a dict of theirs. With
                an empty list it gets the workflow's input. The default is the latest step.
            when: a function of the input. If it is false, the step is skipped: it hands its input
                on, and is left out of dicts of outputs.
            context: an `Agent`'s injected values.

        A function is taken to have side effects, so after a crash it runs again only if that is
        approved. `tool(fn, side_effects=False)` says that it is safe to repeat.
        """
        return self._add(self._step(name, fn, context), after, when)

    def map(
        self,
        name: str | StepLike | None = None,
        fn: StepLike | None = None,
        *,
        after: After = None,
        when: Condition = None,
        context: Context = None,
        concurrency: int = 16,
    ) -> Self:
        """Add a step that gives each item of a list to `fn`, and keeps the outputs in order.

        At most `concurrency` items are under way at once. Each has its own retries and timeout.
        """
        require_count("concurrency", concurrency)
        return self._add(self._step(name, fn, context), after, when, concurrency)

    def approval(
        self,
        name: str | None = None,
        reason: str | None = None,
        *,
        after: After = None,
        when: Condition = None,
    ) -> Self:
        """Add a step that pauses the run. Approved, it hands its input on; denied, it fails."""
        require_type("reason", reason, str | None, "text")
        step = Step(self._name(name, "approval"), "approval", partial(_run_approval, reason))
        return self._add(step, after, when)

    def with_retry(
        self,
        retries: int | RetryConfig = 3,
        *,
        on: Kinds = Exception,
        backoff_seconds: float | None = None,
    ) -> Self:
        """Try the latest step again when it fails.

        Args:
            retries: how often, after the first attempt; or the SDK's `RetryConfig`.
            on: the errors that are worth another attempt.
            backoff_seconds: with a count, the first wait, which then doubles. The default is 0.25.
        """
        return self._change("with_retry", retry=_read_retry(retries, on, backoff_seconds))

    def with_timeout(self, seconds: float) -> Self:
        """Fail the latest step if it has not finished in this time, retries and waits included.

        An async function or an agent is cancelled. A sync function cannot be, and runs on.
        """
        return self._change("with_timeout", timeout_seconds=require_seconds("the timeout", seconds))

    def build(self) -> Self:
        """Check the steps, and return a copy that later changes to this workflow do not reach."""
        self._plan()
        built = copy.copy(self)
        built._steps, built._numbers = dict(self._steps), dict(self._numbers)
        return built

    def run(self, input: Any = None) -> Any:
        """Return the last step's output, or a dict by name where several branches end.

        Raises:
            WorkflowError: a step failed. No other is started, and those under way finish first.
            WorkflowPaused: nothing more can run without an approval.
        """
        return wait(self.arun(input))

    async def arun(self, input: Any = None) -> Any:
        first = RunState(self._plan(), input)
        return await Scheduler(first, Log(first.id)).run()

    def resume(self, state: Mapping[str, Any], *, approved: Approved | None = None) -> Any:
        """Go on with a run that paused or failed, in this process or another. Ends as `run` does.

        What an earlier resumption of the run has finished is not done again.

        Args:
            state: that error's `state`.
            approved: the answer to all that is pending; or the ids to approve, which denies the
                rest; or a dict of answers by id, which leaves the rest waiting.
        """
        return wait(self.aresume(state, approved=approved))

    async def aresume(self, state: Mapping[str, Any], *, approved: Approved | None = None) -> Any:
        from tercel.storage import Journal

        saved = read_state(self._plan(), state, approved)
        with await call_either(Journal, self._journal) as journal:
            return await Scheduler(saved, Log(saved.id, journal)).run()

    def to_mermaid(self) -> str:
        """The steps as a Mermaid flowchart."""
        return self._plan().draw()

    def _plan(self) -> Plan:
        return Plan(self.name, self.version, list(self._steps.values()), self._tracer_provider)

    def _step(self, name: Any, fn: Any, context: Context) -> Step:
        if fn is None and not isinstance(name, str):
            name, fn = None, name
        if isinstance(fn, Agent):
            turn = partial(_run_agent, fn, read_context(fn.tools, context))
            return Step(self._name(name, "agent"), "agent", lambda *on: acall(partial(turn, *on)))
        if context is not None:
            raise TercelConfigError("context is only for a step that is an Agent.")
        if (sdk := _loaded_sdk()) and isinstance(fn, sdk.RemoteAgent | sdk.AsyncRemoteAgent):
            return Step(self._name(name, "agent"), "remote", partial(_run_remote, fn), True)
        if isinstance(fn, Workflow):
            return Step(self._name(name, fn.name), "workflow", partial(_run_nested, fn._plan()))
        own = getattr(getattr(fn, "func", fn), "__name__", None)  # A partial has no name.
        name = self._name(name, own if isinstance(own, str) and own.isidentifier() else "step")
        if not callable(fn):
            raise TercelConfigError(
                f'step "{name}" must be a function, an agent or a workflow, '
                f"not {type(fn).__name__}.",
                hint="pass the function itself, without calling it.",
            )
        return Step(name, "function", _action(fn, f'step "{name}"'), declared(fn, "side_effects"))

    def _name(self, name: object, stem: str) -> str:
        if name is None:
            name = stem
            while name in self._steps:
                self._numbers[stem] = number = self._numbers.get(stem, 1) + 1
                name = f"{stem}_{number}"
            return name
        name = require_name("a step's name", name)
        if name in self._steps:
            raise TercelConfigError(f'there are two steps named "{name}".')
        return name

    def _add(self, step: Step, after: After, when: Condition, concurrency: int = 0) -> Self:
        joins = not isinstance(after, str | None)
        if after is None:
            needs = tuple(itertools.islice(reversed(self._steps), 1))
        elif isinstance(after, set | frozenset):  # Its order differs between processes.
            needs = tuple(sorted(require_names("after", after)))
        else:
            needs = tuple(dict.fromkeys(require_names("after", after if joins else [after])))
        if when is not None and not callable(when):
            raise TercelConfigError(f"when must be a function, not {type(when).__name__}.")
        self._steps[step.name] = replace(
            step,
            needs=needs,
            joins=joins,
            condition=None if when is None else _action(when, "when"),
            is_map=concurrency > 0,
            concurrency=concurrency or 1,
        )
        return self

    def _change(self, method: str, **changes: Any) -> Self:
        if not self._steps:
            raise TercelConfigError(f"{method} is for the latest step, and there is none yet.")
        step = next(reversed(self._steps.values()))
        if step.kind == "approval":
            raise TercelConfigError(
                f'{method} does not go with the approval "{step.name}", which waits for an answer.'
            )
        self._steps[step.name] = replace(step, **changes)
        return self


def require_name(what: str, name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise TercelConfigError(f"{what} must be one line of text, not {name!r}.")
    if len(name) > _MAX_NAME_CHARS:
        raise TercelConfigError(f"{what} is longer than {_MAX_NAME_CHARS} characters.")
    return name


def require_wait(name: str, value: object) -> float:
    """As `require_seconds`, but a wait may be 0."""
    if not is_number(value) or not 0 <= value < math.inf:
        raise TercelConfigError(f"{name} must be a number of seconds, not {value!r}.")
    return float(value)


def _loaded_sdk() -> Any:
    """`tercel.client`, or `None`. Whoever has one of its objects has paid for the import."""
    return sys.modules.get("tercel.client")


def _read_retry(retries: Any, on: Kinds, backoff_seconds: float | None) -> Retry:
    kinds, sdk = on if isinstance(on, tuple) else (on,), _loaded_sdk()
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TercelConfigError(f"on must be an exception class or a tuple of them, not {on!r}.")
    config = retries if sdk and isinstance(retries, sdk.RetryConfig) else None
    if config and backoff_seconds is not None:
        hint = "set its initial_backoff."
        raise TercelConfigError("backoff_seconds does not go with a RetryConfig.", hint=hint)
    count = config.max_retries if config else require_count("retries", retries, 0)
    first = 0.25 if backoff_seconds is None else require_wait("backoff_seconds", backoff_seconds)

    def wait_seconds(error: BaseException | None, done: int) -> Any:
        if done >= count or not isinstance(error, on):
            return None
        if config is None:
            return retry_delay(None, done, first_seconds=first, max_seconds=max(first, 30.0))
        if not isinstance(error, sdk.HawkAPIError):
            return config.delay(done)
        return config.delay(done, error.retry_after) if config._covers(error) else None

    return wait_seconds


def _action(function: Callable[..., Any], what: str) -> Action:
    takes_input, is_tainted = _takes_input(function, what), declared(function, "untrusted")
    # An async function is cancelled, so only a sync one can be left running.
    is_free = not declared(function, "side_effects") or inspect.iscoroutinefunction(function)

    def guarded(abandoned: threading.Event, *arguments: Any) -> Any:
        wait_for_abandoned(what)
        with side_effect(what, abandoned):
            return function(*arguments)

    async def call(task: Task, log: Log) -> TaskResult:
        arguments, abandoned = [task.value] * takes_input, threading.Event()
        if task.is_condition:
            return Done(bool(await call_either(function, *arguments)))
        try:
            with effects_of(log.run):
                work = function if is_free else partial(guarded, abandoned)
                return Done(await call_either(work, *arguments), is_tainted)
        finally:
            abandoned.set()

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


async def _run_approval(reason: str | None, task: Task, _: Log) -> TaskResult:
    if task.answers is None:
        return Asked.about(task, reason)
    if all(task.answers.values()):
        return Done(task.value)
    return Failed("was not approved.", "E_STEP_DENIED")


async def _run_nested(plan: Plan, task: Task, log: Log) -> TaskResult:
    if task.saved is None:
        state = RunState(plan, task.value, is_input_tainted=task.is_tainted)
    else:
        state = read_state(plan, task.saved, task.answers)
    try:
        return Done(await Scheduler(state, log).run(), state.is_any_tainted(plan.last))
    except WorkflowPaused as pause:
        return Asked(pause.pending, pause.state)
    except WorkflowError as error:  # A retry would run its finished steps again.
        return replace(Failed.of(error), is_final=True, saved=error.state)


def _run_agent(agent: Agent, values: dict[str, Any], task: Task, log: Log) -> TaskResult:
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
        return Asked([_question(call) for call in result.paused["pending"]], result.paused)
    if (failed := _failure(result.status, result.text, result.error)) is None:
        return Done(result.text, any(message.untrusted for message in result.messages))
    if not progress.revision:  # It has had no effect, so it can start over.
        return failed
    # A side effect that failed may be half done, so `with_retry` does not make it again.
    is_final = any(agent.tools.get(one.name).side_effects for one in progress.step_failures)
    is_final |= bool(progress.proposed)
    return replace(failed, is_final=is_final, saved=run.checkpoint(retry=True))


async def _run_remote(template: Any, task: Task, _: Log) -> TaskResult:
    # A remote agent is one conversation. Runs and items must not read each other's.
    agent = copy.copy(template)
    agent.session_id, agent._approval_id = task.saved or (template._memory.session_id, None)
    if task.answers is not None:
        reply = await call_either(agent.resume, [key for key, yes in task.answers.items() if yes])
    elif isinstance(task.value, str):
        reply = await call_either(agent.chat, task.value)
    else:
        return _not_text(task)
    if failed := _failure(reply.status, reply.response, None):
        # Another attempt would start from the request, and repeat any effect.
        return replace(failed, is_final=bool(reply.calls or agent.config.tools))
    if reply.approval_id is None:
        return Done(reply.response)
    try:
        approvals = await call_either(agent._client.approvals, reply.session_id)
    except TercelError as error:
        return replace(Failed.of(error), is_final=True)
    calls = [call for one in approvals if one.id == reply.approval_id for call in one.calls]
    if not calls:
        return Failed("waited for an approval that was answered at the daemon.", is_final=True)
    return Asked([_question(dict(call)) for call in calls], [reply.session_id, reply.approval_id])


def _question(call: Mapping[str, Any]) -> dict[str, Any]:
    shown = {"name": call["name"], "arguments": call["arguments"]}
    return {"id": call["id"], "reason": call.get("reason"), "input": None, "call": shown}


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
