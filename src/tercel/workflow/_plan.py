"""A workflow's steps, checked, put in order and drawn."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Literal

from tercel.errors import TercelConfigError
from tercel.workflow._tasks import Log, Task, TaskResult

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

Action = Callable[[Task, Log], Awaitable[TaskResult]]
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


def draw(plan: Plan) -> str:
    """The plan as a Mermaid flowchart. A node's id is its rank, since a name may be "end"."""
    nodes, arrows = [], []
    for rank, step in enumerate(plan.steps.values()):
        label = _MARKUP.sub(lambda found: f"#{ord(found[0])};", step.name)
        notes = ["each item"] * step.is_map + ["conditional"] * bool(step.condition)
        label += f" ({', '.join(notes)})" if notes else ""
        left, right = _BRACKETS.get(step.kind, ("[", "]"))
        nodes.append(f's{rank}{left}"{label}"{right}')
        arrow = "-.->" if step.condition else "-->"
        arrows += [f"s{plan.ranks[need]} {arrow} s{rank}" for need in step.needs]
    return "\n    ".join(["flowchart TD", *nodes, *arrows])
