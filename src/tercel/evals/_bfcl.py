"""The single-turn cases of the Berkeley Function Calling Leaderboard (BFCL).

The data is the work of the Gorilla project at UC Berkeley, under the Apache License 2.0. None of
it ships with tercel: it is read from the user's copy of the `bfcl-eval` wheel, or from a folder.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from tercel.errors import TercelConfigError
from tercel.evals._bfcl_label import AnyCall, BfclLabel
from tercel.evals._case import Case, Label, digest, sample
from tercel.messages import as_messages
from tercel.tools import Tool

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

_Read = Callable[[str], bytes | None]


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
        with _opened(Path(data)) as read:
            rows = _rows(read, name, data)
            answers = (
                [] if "relevance" in category else _rows(read, f"possible_answer/{name}", data)
            )
        truths = {answer["id"]: answer["ground_truth"] for answer in answers}
        chosen = {row["id"]: row for row in rows if split in ("all", _split_of(row, truths))}
        cases = sample((_case(row, category, truths) for row in chosen.values()), size, seed=seed)
        return [replace(case, tools=_tools(chosen[case.id])) for case in cases]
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


@contextmanager
def _opened(path: Path) -> Iterator[_Read]:
    if path.is_dir() and not (wheels := sorted(path.glob("bfcl_eval-*.whl"))):
        yield lambda name: (path / name).read_bytes() if (path / name).is_file() else None
        return
    with zipfile.ZipFile(wheels[-1] if path.is_dir() else path) as wheel:
        yield lambda name: wheel.read(name) if name in wheel.namelist() else None


def _rows(read: _Read, name: str, data: object) -> list[Any]:
    for folder in _FOLDERS:
        if (content := read(folder + name)) is not None:
            return [json.loads(line) for line in content.splitlines() if line.strip()]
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


def _tools(row: Mapping[str, Any]) -> tuple[Tool, ...]:
    return tuple(Tool.from_schema(function) for function in row["function"])
