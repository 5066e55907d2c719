"""A workflow as a Mermaid flowchart."""

from __future__ import annotations

import re

from tercel.workflow._plan import Plan, Step

_BRACKETS = {"agent": ("([", "])"), "remote": ("([", "])"), "approval": ("{{", "}}")}
_MARKUP = re.compile(r"[^\w .,-]|(?<![^\W_])_|_(?![^\W_])")


def draw(plan: Plan) -> str:
    # A name cannot be a node's id: it may be "end", or hold anything.
    ids = {name: f"s{index}" for index, name in enumerate(plan.steps)}
    lines = [f"{ids[name]}{_node(step)}" for name, step in plan.steps.items()]
    for name, step in plan.steps.items():
        arrow = "-.->" if step.condition else "-->"
        lines += [f"{ids[need]} {arrow} {ids[name]}" for need in step.needs]
    return "\n    ".join(["flowchart TD", *lines])


def _node(step: Step) -> str:
    label = _MARKUP.sub(lambda found: f"#{ord(found[0])};", step.name)
    notes = ["each item"] * step.is_map + ["conditional"] * bool(step.condition)
    label += f" ({', '.join(notes)})" if notes else ""
    left, right = _BRACKETS.get(step.kind, ("[", "]"))
    return f'{left}"{label}"{right}'
