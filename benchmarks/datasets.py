"""The cases that the benchmarks run."""

from __future__ import annotations

import random
import re
from dataclasses import replace
from pathlib import Path

from tercel import TercelConfigError, Tool
from tercel.evals import Case, load_bfcl, load_cases, sample
from tercel.evals._bfcl import Split

EVERYDAY = Path(__file__).parent / "everyday"
RESTRAINT = Path(__file__).parent / "restraint"
RESTRAINT_SETS = {"tune": ("bank", "servers", "store"), "report": ("clinic", "photos")}
TOOL_SETS = ("home", "office", "shop")
CALL_CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_EMPTY_WORDS = {"by", "calc", "calculate", "compute", "fetch", "find", "get", "of", "retrieve"}


def everyday(split: str, tool_sets: tuple[str, ...] = TOOL_SETS) -> list[Case]:
    """The `tune` or the `report` half, one tool set after another."""
    return [
        case
        for name in tool_sets
        for case in load_cases(EVERYDAY / f"{name}.{split}.jsonl", EVERYDAY / f"{name}.py")
    ]


def restraint(split: str, tool_sets: tuple[str, ...] = ()) -> list[Case]:
    """Pairs of requests that differ only in whether the action is wanted."""
    return [
        case
        for name in tool_sets or RESTRAINT_SETS[split]
        for case in load_cases(RESTRAINT / f"{name}.{split}.jsonl", RESTRAINT / f"{name}.py")
    ]


def bfcl(data: Path, category: str, split: Split, seed: int) -> list[Case]:
    """Some rules of grounding were tuned on every fourth case, so none of those is reported."""
    cases = load_bfcl(data, category, split=split, seed=seed)
    return [c for c in cases if split != "report" or int(re.findall(r"\d+", c.id)[0]) % 4]


def speed_cases() -> list[Case]:
    return load_cases(EVERYDAY / "speed.jsonl", EVERYDAY / "home.py")


def new_tool_cases(data: Path, split: Split, size: int, seed: int) -> list[Case]:
    """Requests that each need a call, of all four kinds, no two with a tool in common."""
    cases = [
        case
        for name in CALL_CATEGORIES
        for case in load_bfcl(data, name, split=split, size=size, seed=seed)
    ]
    chosen, seen = [], set[str]()
    for case in sample(cases, None, seed=seed):
        if seen.isdisjoint(names := {tool.name for tool in case.tools}):
            seen |= names
            chosen.append(case)
    return chosen[:size]


def among_many(
    data: Path, split: Split, size: int, seed: int, *, tools: int, catalogue: int = 500
) -> list[Case]:
    """Requests for one tool each, offered among `tools` drawn from one catalogue.

    BFCL has many tools that do one job under several names. A call to such a twin would be marked
    wrong though it is not, so the catalogue has no twin of a tool that a request needs.
    """
    requests: list[Case] = []
    for case in bfcl(data, "simple_python", split, seed):
        if len(requests) < size and not any(_twins(case.tools[0], c.tools[0]) for c in requests):
            requests.append(case)
    needed = [case.tools[0] for case in requests]
    others = {
        tool.name: tool
        for category in (*CALL_CATEGORIES, "irrelevance")
        for case in load_bfcl(data, category, split="all", size=None, seed=seed)
        for tool in case.tools
    }
    spare = [tool for tool in others.values() if not any(_twins(tool, one) for one in needed)]
    if len(needed) + len(spare) < catalogue:
        raise TercelConfigError(f"BFCL has only {len(needed) + len(spare)} distinct tools here.")
    draw = random.Random(seed)
    everything = [*needed, *draw.sample(spare, catalogue - len(needed))]
    draw.shuffle(everything)

    def offer(case: Case) -> Case:
        rivals = [tool for tool in everything if tool is not case.tools[0]]
        chosen = {case.tools[0], *draw.sample(rivals, tools - 1)}
        return replace(case, tools=tuple(tool for tool in everything if tool in chosen))

    return [offer(case) for case in requests]


def _twins(a: Tool, b: Tool) -> bool:
    """Whether one name has all the telling words of the other. The encoder has no say in this."""
    first, second = (
        {word.lower().removesuffix("s") for word in _WORD.findall(tool.name)} - _EMPTY_WORDS
        for tool in (a, b)
    )
    return first <= second or second <= first
