"""A run, and the file that keeps it.

The file is JSON Lines: a header, then one outcome a line, each flushed as soon as it is known. A
process that dies can therefore damage only the last line, which the reader drops.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tercel._files import private, write_whole, writing
from tercel.errors import TercelConfigError
from tercel.evals._summary import Outcome, Summary, summarise

_FORMAT = "tercel-eval"
_VERSION = 1


@dataclass(frozen=True)
class Run:
    """One model's outcomes, in the order of the cases.

    Attributes:
        settings: what else the outcomes depend on. A run is resumed only under the same.
        cases: how many cases there were to run; more than `outcomes` if it was cut short.
    """

    model: str
    outcomes: tuple[Outcome, ...] = field(repr=False)
    _: KW_ONLY
    settings: dict[str, Any] = field(default_factory=dict)
    cases: int = 0

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.outcomes)

    @property
    def failures(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.outcomes if not outcome.is_right)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run file, whole or not at all."""
        header = {
            "format": _FORMAT,
            "version": _VERSION,
            "model": self.model,
            "settings": self.settings,
            "cases": max(self.cases, len(self.outcomes)),
        }
        write_whole(Path(path), _lines([header, *map(asdict, self.outcomes)]))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a run file, finished or not."""
    from pydantic import TypeAdapter, ValidationError

    try:
        first, *lines = Path(path).read_bytes().split(b"\n")
    except OSError as error:
        raise TercelConfigError(f"cannot read the run {path}: {error.strerror}.") from error
    header = _header(first, path)
    reader = TypeAdapter(Outcome)
    outcomes = []
    for number, line in enumerate(lines, 2):
        try:
            if line.strip():
                outcomes.append(reader.validate_python(json.loads(line)))
        except (ValueError, RecursionError) as error:
            is_torn = number > len(lines) and not isinstance(error, ValidationError)
            if not is_torn:
                raise TercelConfigError(
                    f"{path}, line {number}: this is not an outcome.",
                    hint="delete the line, and resume the run.",
                ) from error
    return Run(header["model"], tuple(outcomes), settings=header["settings"], cases=header["cases"])


def holds_run(path: Path) -> bool:
    """Whether a run is at `path`. Raises if anything else is, so that a slip cannot destroy it."""
    if not path.exists():
        return False
    if path.is_file():
        with path.open("rb") as file:
            first = file.readline()
        if not first or _as_header(first):
            return bool(first)
    raise TercelConfigError(
        f"{path} is not a run file, so it will not be replaced.", hint="choose another name."
    )


def append(path: Path, outcome: Outcome) -> None:
    with writing(path), open(path, "ab", opener=private) as file:
        file.write(_lines([asdict(outcome)]))


def _as_header(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(header := json.loads(line), dict) and header.get("format") == _FORMAT:
            return header
    return None


def _header(line: bytes, path: object) -> dict[str, Any]:
    if not (header := _as_header(line)):
        raise TercelConfigError(
            f"{path} is not a run file.", hint="make one with tercel eval --out FILE."
        )
    if header.get("version") != _VERSION:
        raise TercelConfigError(
            f"{path} is a run file of version {header.get('version')}, "
            f"and this tercel reads version {_VERSION}.",
            hint="upgrade tercel, or run the cases again into another file.",
        )
    shape = {"model": str, "settings": dict, "cases": int}
    if not all(isinstance(header.get(key), kind) for key, kind in shape.items()):
        raise TercelConfigError(f"{path}, line 1: the header is damaged.")
    return header


def _lines(records: Iterable[object]) -> bytes:
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    # A lone surrogate becomes the same escape that JSON has for it.
    return text.encode(errors="backslashreplace")
