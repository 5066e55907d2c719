"""A workflow's definition, and the ways to run it in this process."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tercel._runtime import wait
from tercel._settings import require_count, require_names, require_type
from tercel.agent import Agent
from tercel.errors import TercelConfigError
from tercel.workflow._actions import asking, calling, nesting
from tercel.workflow._agents import is_remote, prompting, prompting_remotely
from tercel.workflow._flow import run_here
from tercel.workflow._mermaid import draw
from tercel.workflow._plan import Action, Kind, Plan, Step
from tercel.workflow._progress import Approved, Progress, read_state
from tercel.workflow._retry import Kinds, read_retry, require_seconds

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from tercel.client import RetryConfig
    from tercel.workflow._agents import Remote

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
        tracer_provider: gets the spans, in the place of the global provider.
    """

    def __init__(
        self,
        name: str = "workflow",
        *,
        version: str | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        require_type("version", version, str | None, "text")
        self.name = require_name("the workflow's name", name)
        self.version = version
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
        return self._add(*self._action(name, fn, context), after, when)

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
        return self._add(*self._action(name, fn, context), after, when, concurrency)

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
        return self._add(self._name(name, "approval"), "approval", asking(reason), after, when)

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
        return await run_here(Progress(self._plan(), input))

    def resume(self, state: Mapping[str, Any], *, approved: Approved | None = None) -> Any:
        """Go on with a run that paused or failed, in this process or another. Ends as `run` does.

        Args:
            state: that error's `state`. Each resumption runs the remaining steps, so use it once.
            approved: the answer to all that is pending; or the ids to approve, which denies the
                rest; or a dict of answers by id, which leaves the rest waiting.
        """
        return wait(self.aresume(state, approved=approved))

    async def aresume(self, state: Mapping[str, Any], *, approved: Approved | None = None) -> Any:
        return await run_here(read_state(self._plan(), state, approved))

    def to_mermaid(self) -> str:
        """The steps as a Mermaid flowchart."""
        return draw(self._plan())

    def _plan(self) -> Plan:
        return Plan(self.name, self.version, list(self._steps.values()), self._tracer_provider)

    def _action(self, name: Any, fn: Any, context: Context) -> tuple[str, Kind, Action]:
        if fn is None and not isinstance(name, str):
            name, fn = None, name
        if isinstance(fn, Agent):
            return self._name(name, "agent"), "agent", prompting(fn, context)
        if context is not None:
            raise TercelConfigError("context is only for a step that is an Agent.")
        if is_remote(fn):
            return self._name(name, "agent"), "remote", prompting_remotely(fn)
        if isinstance(fn, Workflow):
            return self._name(name, fn.name), "workflow", nesting(fn._plan())
        own = getattr(getattr(fn, "func", fn), "__name__", None)  # A partial has no name.
        name = self._name(name, own if isinstance(own, str) and own.isidentifier() else "step")
        if not callable(fn):
            raise TercelConfigError(
                f'step "{name}" must be a function, an agent or a workflow, '
                f"not {type(fn).__name__}.",
                hint="pass the function itself, without calling it.",
            )
        return name, "function", calling(fn, f'step "{name}"')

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
        name: str,
        kind: Kind,
        action: Action,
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
        condition = None if when is None else calling(when, "when", as_truth=True)
        is_map = concurrency is not None
        step = Step(name, kind, action, needs, joins, condition, is_map, concurrency or 1)
        self._steps[name] = step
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
