"""Starter cases that the model writes, for a user to correct."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tercel._files import json_lines, write_whole
from tercel._settings import require_count
from tercel.backends import ModelLike
from tercel.errors import CallError, TercelConfigError
from tercel.evals._case import written
from tercel.messages import Message
from tercel.routing import Router
from tercel.tools import Registry, Tool, ToolLike

_WANTED = (
    "Write {} varied messages in which a user asks an assistant for this, in everyday words. "
    "Give each its own real-looking values. Never name the function."
)
_NEAR_MISSES = (
    "Write {} short messages on the same topic that do not ask for it to be done: the user "
    "says that it is done already, wonders about it, or does not want it."
)
_TAG = "model-labelled"
_ITEM = re.compile(r"^\s*(?:\d+[.)]|[-*•])\s+[\"“]?(.+?)[\"”]?\s*$", re.MULTILINE)


def draft_cases(
    tools: Iterable[ToolLike],
    router: Router | ModelLike = None,
    *,
    out: str | os.PathLike[str],
    count: int = 5,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> int:
    """Write up to `count` requests for each tool, and half as many near misses; say how many."""
    path, offered, rows = Path(out), list(Registry(tools)), dict[str, object]()
    require_count("count", count)
    if path.exists():
        raise TercelConfigError(f"{path} is there already.", hint="choose another name.")
    router = router if isinstance(router, Router) else Router(router)
    for done, tool in enumerate(offered):
        on_progress(done, len(offered))
        for task, size in ((_WANTED, count), (_NEAR_MISSES, (count + 1) // 2)):
            asked = f"{router.describe(tool)}\n\n{task.format(size)} Reply with a numbered list."
            for query in _ITEM.findall(router.decide([Message("user", asked)]).text)[:size]:
                if (calls := _label(router, query, tool) if task is _WANTED else []) is not None:
                    rows.setdefault(query, {"query": query, "calls": calls, "tags": [_TAG]})
        write_whole(path, json_lines(rows.values()))
    on_progress(len(offered), len(offered))
    return len(rows)


def _label(router: Router, query: str, tool: Tool) -> list[dict[str, Any]] | None:
    """`None` for a request that lacks a value, which is left out."""
    with suppress(CallError):
        made = router.decide(query, [tool], answer=False, choice="required")
        return written(made.calls or made.pending) or None
    return None
