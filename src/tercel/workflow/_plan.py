"""A workflow's steps, checked, put in order and drawn; and the tasks that they are run as."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, Literal

from tercel.errors import TercelConfigError, TercelError
from tercel.tools import describe_exception

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from tercel.storage import Journal

Place = tuple[str, int | None]
Entries = dict[str, Any]
Action = Callable[["Task", "Log"], Awaitable["TaskResult"]]
# Given the error and the number of earlier retries: the seconds to wait, or `None` to give up.
Retry = Callable[[BaseException | None, int], float | None]
Kind = Literal["function", "agent", "remote", "workflow", "approval"]

_BRACKETS = {"agent": ("([", "])"), "remote": ("([", "])"), "approval": ("{{", "}}")}
_MARKUP = re.compile(r"[^\w .,-]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Step:
    """One step of a plan.

    Attributes:
        side_effects: it must not start twice unasked. Agents and workflows keep their own record.
        joins: it is given a dict of the outputs that it `needs`, not the only one.
    """

    name: str
    kind: Kind
    action: Action
    side_effects: bool = False
    needs: tuple[str, ...] = ()
    joins: bool = False
    condition: Action | None = None
    is_map: bool = False
    concurrency: int = 1
    retry: Retry | None = None
    timeout_seconds: float | None = None


class Plan:
    """A workflow that can run.

    Attributes:
        steps: by name, each after those that it needs.
        ranks: each step's place in that order.
        followers: the steps that need each one.
        last: the steps that no other needs, whose outputs are the workflow's.
        fingerprint: the same for two plans if one can go on with a run that the other began.
    """

    def __init__(
        self, name: str, version: str | None, steps: Sequence[Step], provider: TracerProvider | None
    ) -> None:
        self.name = name
        self.tracer_provider = provider
        self.steps = _in_order({step.name: step for step in steps})
        self.concurrency = {step.name: step.concurrency for step in steps}
        self.ranks = {name: rank for rank, name in enumerate(self.steps)}
        self.followers: dict[str, list[str]] = {name: [] for name in self.steps}
        for step in steps:
            for need in step.needs:
                self.followers[need].append(step.name)
        self.last = [step.name for step in steps if not self.followers[step.name]]
        shape = [(s.name, s.kind, s.needs, s.joins, s.is_map, bool(s.condition)) for s in steps]
        described = json.dumps([name, version, shape])
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()[:16]

    def draw(self) -> str:
        """The plan as a Mermaid flowchart. A node's id is its rank, since a name may be "end"."""
        nodes, arrows = [], []
        for rank, step in enumerate(self.steps.values()):
            label = _MARKUP.sub(lambda found: f"#{ord(found[0])};", step.name)
            notes = ["each item"] * step.is_map + ["conditional"] * bool(step.condition)
            label += f" ({', '.join(notes)})" if notes else ""
            left, right = _BRACKETS.get(step.kind, ("[", "]"))
            nodes.append(f's{rank}{left}"{label}"{right}')
            arrow = "-.->" if step.condition else "-->"
            arrows += [f"s{self.ranks[need]} {arrow} s{rank}" for need in step.needs]
        return "\n    ".join(["flowchart TD", *nodes, *arrows])


def _in_order(steps: dict[str, Step]) -> dict[str, Step]:
    if not steps:
        raise TercelConfigError("the workflow has no steps.", hint="add one with step(name, fn).")
    for step in steps.values():
        for name in step.needs:
            if name not in steps:
                near = get_close_matches(name, steps.keys() - {step.name}, 1)
                raise TercelConfigError(
                    f'step "{step.name}" comes after "{name}", which is not a step.',
                    hint=f'did you mean "{near[0]}"?' if near else None,
                )
    graph = TopologicalSorter({step.name: step.needs for step in steps.values()})
    try:
        return {name: steps[name] for name in graph.static_order()}
    except CycleError as error:
        cycle = " -> ".join(f'"{name}"' for name in error.args[1])
        raise TercelConfigError(
            f"the steps form a cycle: {cycle}.",
            hint="a step without after= follows the one before it; after=[] follows none.",
        ) from None


@dataclass(frozen=True)
class Task:
    """One step, one item of a map, or a step's condition.

    It goes on from what it `saved` when it failed, or when it asked the questions that `answers`
    has by their ids. `is_tainted` says that `value` may hold text from an untrusted result.
    `log` is the `Log.entries` that it left then.
    """

    step: str
    value: Any
    item: int | None = None
    is_condition: bool = False
    answers: dict[str, bool] | None = None
    saved: Any = None
    is_tainted: bool = False
    log: Entries = field(default_factory=dict)

    @property
    def place(self) -> Place:
        return self.step, self.item


@dataclass(frozen=True)
class Log:
    """How far a task has come: `{"saved": ...}` to go on from, or its finished result.

    A run's state is written only when the run stops, and may be resumed twice. So a task that
    changes things also keeps a log, which outlasts its timeout and, with a `journal`, its process.

    Attributes:
        run: the id that all of the run's states have.
        key: the path to the task through nested workflows; empty for the run itself.
        entries: a revision and its data, by key, for an outermost task and those inside it.
    """

    run: str
    journal: Journal | None = None
    key: str = ""
    entries: Entries = field(default_factory=dict)
    is_nested: bool = False

    @property
    def revision(self) -> int:
        return int(self.entries.get(self.key, [0])[0])

    def of(self, task: Task) -> Log:
        key = self.key + json.dumps([task.step, task.item, task.is_condition])
        entries = self.entries if self.key else dict(task.log)
        return replace(self, key=key, entries=entries, is_nested=bool(self.key))

    def read(self) -> Any:
        if self.journal and (later := self.journal.read(self.run, self.key, self.revision)):
            self.entries[self.key] = list(later)
        return self.entries.get(self.key, [0, None])[1]

    def write(self, data: Any) -> None:
        """Raises `StorageError` if it is not on the disk, or another resumption wrote first."""
        if self.journal:
            self.journal.write(self.run, self.key, self.revision + 1, data)
        self.entries[self.key] = [self.revision + 1, data]

    def amend(self, data: Any) -> None:
        """Replace what was written last, but only for whoever is given this run's state."""
        if self.revision:
            self.entries[self.key] = [self.revision, data]


@dataclass(frozen=True)
class Done:
    """`is_tainted` if the task met an untrusted result. Its input's taint passes on anyway."""

    value: Any
    is_tainted: bool = False


@dataclass(frozen=True)
class Asked:
    """The task waits for the answers to `questions`, each as in `WorkflowPaused.pending`.

    A question's `id` tells it from the task's others, and is empty if there can be none.
    """

    questions: list[dict[str, Any]]
    saved: Any = None
    log: Entries = field(default_factory=dict)

    @classmethod
    def about(cls, task: Task, reason: str | None, saved: Any = None) -> Asked:
        return cls([{"id": "", "reason": reason, "input": task.value, "call": None}], saved)


@dataclass(frozen=True)
class Failed:
    """`problem` completes a sentence that starts with the step's name.

    `is_final` bars a retry. `saved` is what a resumption can go on from.
    """

    problem: str
    code: str = "E_STEP_FAILED"
    hint: str | None = None
    raised: BaseException | None = None
    is_final: bool = False
    saved: Any = None
    log: Entries = field(default_factory=dict)

    @classmethod
    def of(cls, error: BaseException) -> Failed:
        if not isinstance(error, TercelError):
            return cls(f"raised {describe_exception(error)}", raised=error)
        may_have_run = not getattr(error, "safe_to_repeat", True)  # As the SDK's errors say.
        return cls(f"failed: {error.message}", hint=error.hint, raised=error, is_final=may_have_run)


TaskResult = Done | Asked | Failed
