"""The file of marked decisions: one case a line, each with the `session` that it came from.

Users may edit it, so a line that is not one of ours is kept as it is.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tercel._files import write_whole, writing
from tercel._text import decode_text
from tercel.storage._database import data_dir


def marks_file() -> Path:
    """The JSON Lines file of the decisions that users have marked. The first mark makes it."""
    return data_dir() / "marks.jsonl"


def put_mark(case: dict[str, Any]) -> None:
    """Store `case`, in the place of any that has its `id`."""
    _rewrite("id", [case["id"]], json.dumps(case, ensure_ascii=False))


def drop_marks(session_ids: Collection[str]) -> None:
    if session_ids and marks_file().exists():
        _rewrite("session", list(session_ids))


def _rewrite(field: str, dropped: list[str], *added: str) -> None:
    def is_dropped(line: str) -> bool:
        with suppress(ValueError, LookupError, TypeError):
            return json.loads(line)[field] in dropped
        return False

    path = marks_file()
    with writing(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            text = decode_text(path.read_bytes(), path) if path.exists() else ""
            old = list(filter(None, text.split("\n")))
            if (new := [*(line for line in old if not is_dropped(line)), *added]) != old:
                # A lone surrogate becomes the same escape that JSON has for it.
                content = "".join(f"{line}\n" for line in new).encode(errors="backslashreplace")
                write_whole(path, content)
