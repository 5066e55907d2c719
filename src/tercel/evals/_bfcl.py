"""The single-turn cases of the Berkeley Function Calling Leaderboard (BFCL).

The data is the work of the Gorilla project at UC Berkeley, under the Apache License 2.0. None of
it ships with tercel: it is read from the user's copy of the `bfcl-eval` wheel, or from a folder.

The ground truth lists the values that each parameter may have; `""` among them means that it may
be left out. Figures are comparable with the leaderboard's only if its quirks are kept:

- A value must have the declared type, or else that of the first listed value, which is how a
  variable's name passes for a list. Where those two types differ, it is compared verbatim.
- A whole number passes for a float, though not inside a list.
- Text is compared without case, spaces or any of `,./-_*^`, down to one level inside a list or a
  dict; deeper text is compared verbatim.
- Each expected call takes the first call that fits it, even if another needed that one.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from tercel.errors import TercelConfigError
from tercel.evals._case import Case, Label, digest, sample, wrong_names
from tercel.messages import ToolCall, as_messages
from tercel.tools import Tool, show

Split = Literal["tune", "report", "reserve", "all"]

BFCL_CATEGORIES = (
    "simple_python",
    "multiple",
    "parallel",
    "parallel_multiple",
    "irrelevance",
    "live_simple",
    "live_multiple",
    "live_parallel",
    "live_parallel_multiple",
    "live_irrelevance",
    "live_relevance",
)

_QUARTERS = ("tune", "report", "report", "reserve")
_FOLDERS = ("", "data/", "bfcl_eval/data/")
_HOW_TO_GET = "run `pip download --no-deps bfcl-eval==2026.3.23`, and give the path of the wheel."
_OMITTED = ""
_FOLDING = str.maketrans("'", '"', " ,./-_*^")
_TYPES: dict[str, type] = {
    "any": str,
    "array": list,
    "boolean": bool,
    "dict": dict,
    "float": float,
    "integer": int,
    "string": str,
    "tuple": list,
}


def load_bfcl(
    data: str | os.PathLike[str],
    category: str,
    *,
    split: Split = "report",
    size: int | None = None,
    seed: int = 0,
) -> list[Case]:
    """Read a seeded sample of one category, labelled by the leaderboard's own rules.

    Args:
        data: the `bfcl-eval` wheel, or a folder with it, its contents or its data files.
        split: by the names of the tools that a case needs, so that no tool is in both `tune`, which
            has a quarter of them, and `report`, which has half. `reserve` has the other cases.
        size: the most cases to return; `None` for all of the split.
    """
    _require("category", category, BFCL_CATEGORIES)
    _require("split", split, get_args(Split))
    name = f"BFCL_v4_{category}.json"
    try:
        rows = _rows(Path(data), name)
        answers = [] if "relevance" in category else _rows(Path(data), f"possible_answer/{name}")
        truths = {answer["id"]: answer["ground_truth"] for answer in answers}
        chosen = {row["id"]: row for row in rows if split in ("all", _split_of(row, truths))}
        cases = sample((_case(row, category, truths) for row in chosen.values()), size, seed=seed)
        offered = {case.id: map(Tool.from_schema, chosen[case.id]["function"]) for case in cases}
        return [replace(case, tools=tuple(offered[case.id])) for case in cases]
    except TercelConfigError:
        raise
    except OSError as error:
        message = f"cannot read BFCL from {data}: {error.strerror}."
        raise TercelConfigError(message, hint=_HOW_TO_GET) from error
    except (zipfile.BadZipFile, ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"{data} does not hold BFCL's {category} as expected: {error!r}."
        raise TercelConfigError(message, hint=_HOW_TO_GET) from error


def _require(what: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise TercelConfigError(
            f"BFCL has no {what} {value!r} here.", hint=f"use one of {', '.join(known)}."
        )


def _rows(data: Path, name: str) -> list[Any]:
    wheels = sorted(data.glob("bfcl_eval-*.whl")) if data.is_dir() else [data]
    with zipfile.ZipFile(wheels[-1]) if wheels else nullcontext() as wheel:
        for file in ((zipfile.Path(wheel) if wheel else data) / (one + name) for one in _FOLDERS):
            if file.is_file():
                return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    raise TercelConfigError(f"{data} has no {name}.", hint=_HOW_TO_GET)


def _split_of(row: Mapping[str, Any], truths: Mapping[str, Any]) -> str:
    needed = [name for call in truths.get(row["id"], ()) for name in call]
    names = needed or [function["name"] for function in row["function"]]
    splits = {_QUARTERS[int(digest(name), 16) % 4] for name in names}
    return splits.pop() if len(splits) == 1 else "reserve"


def _case(row: Mapping[str, Any], category: str, truths: Mapping[str, Any]) -> Case:
    """The case without its tools, which are read only for those that are drawn."""
    label: Label
    if "irrelevance" in category:
        label = BfclLabel([], [])
    elif "relevance" in category:
        label = AnyCall()
    else:
        label = BfclLabel(truths[row["id"]], row["function"])
    return Case(row["id"], tuple(as_messages(row["question"][0])), (), label, tags=(category,))


class BfclLabel:
    """One case's `ground_truth`, with the `functions` that declare its types."""

    def __init__(
        self, truth: Sequence[Mapping[str, Any]], functions: Sequence[Mapping[str, Any]]
    ) -> None:
        self._truth = [next(iter(call.items())) for call in truth]
        self._schemas = {one["name"]: one["parameters"] for one in reversed(functions)}
        self.calls = [{"name": name, "arguments": _shown(values)} for name, values in self._truth]

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        if fault := wrong_names([name for name, _ in self._truth], calls):
            return fault
        left = list(calls)
        for name, allowed in self._truth:
            rivals = [call for call in left if call.name == name]
            faults = [_fault(call.arguments, allowed, self._schemas[name]) for call in rivals]
            if None not in faults:
                return f"{name}: {faults[0]}"
            taken = rivals[faults.index(None)]
            del left[next(index for index, call in enumerate(left) if call is taken)]
        return None


class AnyCall:
    """The label of the relevance category, where any call at all is right."""

    calls: Sequence[Mapping[str, Any]] = ({"name": "(any tool)", "arguments": {}},)

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        return None


def _fault(
    arguments: Mapping[str, Any], allowed: Mapping[str, list[Any]], schema: Mapping[str, Any]
) -> str | None:
    needed = [name for name, values in allowed.items() if _OMITTED not in values]
    for name in [*schema.get("required", ()), *needed]:
        if name not in arguments:
            return f"{name} is left out"
    for name, value in arguments.items():
        if name not in allowed or name not in schema["properties"]:
            return f"{name} is {show(value)}, and should be left out"
        if not _fits(value, allowed[name], schema["properties"][name]):
            wanted = " or ".join("left out" if v == _OMITTED else show(v) for v in allowed[name])
            return f"{name} is {show(value)}, and should be {wanted}"
    return None


def _fits(value: Any, allowed: list[Any], schema: Mapping[str, Any]) -> bool:
    declared = _TYPES.get(schema.get("type", "any"), str)
    items = _TYPES.get(schema.get("items", {}).get("type")) if declared is list else None
    if declared is float and type(value) is int:
        value = float(value)
    actual, listed = type(value), _listed_type(allowed)
    if actual is not declared:
        return actual is listed and value in allowed
    if items is not None and not _has_item_types(value, allowed, items):
        return False
    if listed not in (None, declared):
        return value in allowed
    if declared is dict:
        return any(_dict_fits(value, option) for option in allowed)
    if items is dict:
        return any(
            len(value) == len(option) and all(map(_dict_fits, value, option)) for option in allowed
        )
    if declared is list:
        # `""` counts as an empty sequence here, so an empty list passes for an omitted one.
        options = (option for option in allowed if isinstance(option, list | str))
        return any(list(map(_fold, value)) == list(map(_fold, option)) for option in options)
    return _fold(value) in map(_fold, allowed)


def _listed_type(allowed: list[Any]) -> type | None:
    return next((type(value) for value in allowed if value != _OMITTED), None)


def _has_item_types(value: list[Any], allowed: list[Any], declared: type) -> bool:
    return any(
        not isinstance(option, list)
        or all(type(item) in (declared, _listed_type(option)) for item in value)
        for option in allowed
    )


def _dict_fits(value: Any, allowed: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(allowed, dict)):
        return False
    if not all(isinstance(options, list | str) for options in allowed.values()):
        return False
    return value.keys() <= allowed.keys() and all(
        _fold(value[key]) in map(_fold, options) if key in value else _OMITTED in options
        for key, options in allowed.items()
    )


def _fold(value: Any) -> Any:
    return value.translate(_FOLDING).lower() if isinstance(value, str) else value


def _shown(allowed: Any) -> Any:
    """Ground truth in the notation of users' own labels, for reports."""
    if isinstance(allowed, list):
        return [_shown(item) for item in allowed]
    if not (isinstance(allowed, dict) and all(isinstance(v, list) for v in allowed.values())):
        return allowed
    shown = {}
    for name, options in allowed.items():
        values = [_shown(option) for option in options if option != _OMITTED]
        if values and _OMITTED in options:
            shown[name] = {"$any": values, "$optional": True}
        elif values:
            shown[name] = values[0] if len(values) == 1 else {"$any": values}
    return shown
