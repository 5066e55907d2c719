"""A workflow's definition, and the ways to run it in this process."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tercel._runtime import call_either, wait
from tercel._settings import require_count, require_names, require_type
from tercel.agent import Agent
from tercel.errors import TercelConfigError
from tercel.tools import declared
from tercel.workflow._plan import Plan, Step, draw
from tercel.workflow._retry import Kinds, read_retry, require_seconds
from tercel.workflow._scheduler import run_here
from tercel.workflow._state import Approved, RunState, read_state
from tercel.workflow._steps import (
    asking,
    calling,
    is_remote,
    nesting,
    prompting,
    prompting_remotely,
    testing,
)
from tercel.workflow._tasks import Log

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from tercel.client import RetryConfig
    from tercel.workflow._steps import Remote

StepLike: TypeAlias = "Callable[..., Any] | Agent | Remote | Workflow"
After = str | Iterable[str] | None
Condition = Callable[..., Any] | None
Context = Mapping[str, Any] | None

_MAX_NAME_CHARS = 200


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
        step = Step(self._name(name, "approval"), "approval", asking(reason), approves=True)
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
        return self._change("with_retry", retry=read_retry(retries, on, backoff_seconds))

    def with_timeout(self, seconds: float) -> Self:
        """Fail the latest step if it has not finished in this time, retries and waits included.

        An async function or an agent is cancelled. A sync function cannot be, and runs on.
        """
        if not require_seconds("the timeout", seconds):
            raise TercelConfigError("the timeout must be more than 0 seconds.")
        return self._change("with_timeout", timeout_seconds=float(seconds))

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
        return await run_here(first, Log(first.id))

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
            return await run_here(saved, Log(saved.id, journal))

    def to_mermaid(self) -> str:
        """The steps as a Mermaid flowchart."""
        return draw(self._plan())

    def _plan(self) -> Plan:
        return Plan(self.name, self.version, list(self._steps.values()), self._tracer_provider)

    def _step(self, name: Any, fn: Any, context: Context) -> Step:
        if fn is None and not isinstance(name, str):
            name, fn = None, name
        if isinstance(fn, Agent):
            return Step(self._name(name, "agent"), "agent", prompting(fn, context))
        if context is not None:
            raise TercelConfigError("context is only for a step that is an Agent.")
        if is_remote(fn):
            return Step(self._name(name, "agent"), "remote", prompting_remotely(fn), True)
        if isinstance(fn, Workflow):
            approves = any(step.approves for step in fn._steps.values())
            return Step(self._name(name, fn.name), "workflow", nesting(fn._plan()), False, approves)
        own = getattr(getattr(fn, "func", fn), "__name__", None)  # A partial has no name.
        name = self._name(name, own if isinstance(own, str) and own.isidentifier() else "step")
        if not callable(fn):
            raise TercelConfigError(
                f'step "{name}" must be a function, an agent or a workflow, '
                f"not {type(fn).__name__}.",
                hint="pass the function itself, without calling it.",
            )
        return Step(name, "function", calling(fn, f'step "{name}"'), declared(fn, "side_effects"))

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

    def _add(
        self,
        step: Step,
        after: After,
        when: Condition,
        concurrency: int | None = None,
    ) -> Self:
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
            condition=None if when is None else testing(when),
            is_map=concurrency is not None,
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
