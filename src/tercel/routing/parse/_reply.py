"""Parse a finished reply."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tercel.routing.parse._faults import too_deep
from tercel.routing.parse._scanner import Scanner
from tercel.routing.parse._types import RawCall, Reply


def parse_reply(
    text: str, names: Collection[str], *, thinking: bool = False, max_depth: int = 32
) -> Reply:
    """Read `text` as calls or as an answer, in time linear in its length.

    `names` are the registered tools. They only help to tell calls from prose: a clear call to any
    other name is returned too. `thinking` says that the prompt ended in `<think>`; without it, a
    `</think>` that nothing opened still marks what came before as reasoning. `max_depth` counts
    the arguments themselves as the first level; no call is read past 128 levels in all.

    Raises `CallError` and nothing else: `E_TRUNCATED` if the text ends inside a call or inside
    reasoning, `E_BAD_SYNTAX` for an attempt at a call that cannot be read, and `E_LIMIT` for
    arguments too deep or a number too long.
    """
    scanner = Scanner(names, thinking=thinking)
    scanner.scan(text)
    if not scanner.calls:
        return Reply("".join(scanner.prose).strip(), ())
    if max(map(_depth_of_call, scanner.calls)) > max_depth:
        raise too_deep(max_depth)
    return Reply("", tuple(scanner.calls))


def _depth_of_call(call: RawCall) -> int:
    return max(_depth(call.arguments), _depth(list(call.positional)))


def _depth(value: Any) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
