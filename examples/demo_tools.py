"""Tools that do real work: dates, units, searching files, and a to-do list on disk.

    tercel run "Convert 5 miles to kilometers" --tools examples/demo_tools.py

The model reads each name, signature and docstring, so they are short and literal. The search
reads the current folder, or TERCEL_DEMO_FILES. The to-do list is kept in the user's data folder,
or in TERCEL_DEMO_DATA.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime
from itertools import islice
from pathlib import Path
from typing import Literal

from filelock import FileLock
from platformdirs import user_data_path

from tercel import tool

Unit = Literal[
    "kilometers",
    "miles",
    "meters",
    "feet",
    "centimeters",
    "inches",
    "kilograms",
    "pounds",
    "liters",
    "gallons",
    "celsius",
    "fahrenheit",
]

# What each unit measures, its size in the metric unit, and its reading at the metric zero.
_UNITS: dict[Unit, tuple[str, float, float]] = {
    "kilometers": ("length", 1000, 0),
    "miles": ("length", 1609.344, 0),
    "meters": ("length", 1, 0),
    "feet": ("length", 0.3048, 0),
    "centimeters": ("length", 0.01, 0),
    "inches": ("length", 0.0254, 0),
    "kilograms": ("mass", 1, 0),
    "pounds": ("mass", 0.45359237, 0),
    "liters": ("volume", 1, 0),
    "gallons": ("volume", 3.785411784, 0),
    "celsius": ("temperature", 1, 0),
    "fahrenheit": ("temperature", 5 / 9, 32),
}
_MAX_FILES = 5000
_MAX_FILE_BYTES = 1_000_000
_MAX_MATCHES = 10
_MAX_LINE_CHARS = 120


@tool(side_effects=False)
def current_time() -> str:
    """Get the time and date right now."""
    return datetime.now().astimezone().strftime("%A %Y-%m-%d %H:%M %Z")


@tool(side_effects=False)
def day_of_week(day: date) -> str:
    """Find which weekday a date falls on."""
    return day.strftime("%A")


@tool(side_effects=False)
def days_between(start: date, end: date) -> int:
    """Count the days between two dates."""
    return abs((end - start).days)


@tool(side_effects=False)
def convert_units(value: float, from_unit: Unit, to_unit: Unit) -> str:
    """Convert a length, weight, volume or temperature to another unit."""
    from_kind, from_size, from_zero = _UNITS[from_unit]
    to_kind, to_size, to_zero = _UNITS[to_unit]
    if from_kind != to_kind:
        raise ValueError(f"cannot convert {from_unit} ({from_kind}) to {to_unit} ({to_kind})")
    converted = (value - from_zero) * from_size / to_size + to_zero
    return f"{round(converted, 10):.6g} {to_unit}"


@tool(side_effects=False, untrusted=True)
def search_files(text: str) -> list[str]:
    """Search the files in this folder for a text."""
    if not (wanted := text.strip().casefold()):
        raise ValueError("the text to search for is empty")
    root = Path(os.environ.get("TERCEL_DEMO_FILES") or ".")
    matches = (
        f"{path.relative_to(root).as_posix()}:{number}: {line.strip()[:_MAX_LINE_CHARS]}"
        for path in islice(_visible_files(root), _MAX_FILES)
        for number, line in enumerate(_lines(path), 1)
        if wanted in line.casefold()
    )
    return list(islice(matches, _MAX_MATCHES))


@tool
def add_todo(task: str) -> str:
    """Add a task to the to-do list."""
    if not (task := task.strip()):
        raise ValueError("the task is empty")
    with _editing_todos() as todos:
        todos.append(task)
    return f"Added: {task}"


@tool(side_effects=False)
def list_todos() -> list[str]:
    """Show what is on the to-do list."""
    with suppress(FileNotFoundError):
        return list(json.loads(_todo_file().read_bytes()))
    return []


@tool
def mark_done(task: str) -> str:
    """Mark a task as done."""
    wanted = task.strip().casefold()
    with _editing_todos() as todos:
        exact = [todo for todo in todos if todo.casefold() == wanted]
        found = exact[:1] or [todo for todo in todos if wanted and wanted in todo.casefold()]
        if len(found) != 1:
            raise ValueError(f"{len(found)} tasks match {task!r}; the list is {todos}")
        todos.remove(found[0])
    return f"Done: {found[0]}"


def _visible_files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _lines(path: Path) -> list[str]:
    """The lines of a small text file, and none for anything else. A link may lead anywhere."""
    with suppress(OSError, UnicodeError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _MAX_FILE_BYTES:
            text = path.read_text(encoding="utf-8-sig")
            return [] if "\0" in text else text.split("\n")
    return []


def _todo_file() -> Path:
    folder = os.environ.get("TERCEL_DEMO_DATA") or user_data_path("tercel", appauthor=False)
    return Path(folder, "demo-todo.json")


@contextmanager
def _editing_todos() -> Iterator[list[str]]:
    """The list, saved whole or not at all, with other processes kept out meanwhile."""
    file = _todo_file()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        todos = list_todos()
        yield todos
        draft = file.with_suffix(".new")
        draft.write_text(json.dumps(todos, indent=2), encoding="utf-8")
        draft.replace(file)
