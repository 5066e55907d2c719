"""What RE2 does not tell about a pattern: how long a match can be, and what it cannot do."""

from __future__ import annotations

import re

_TOKEN = re.compile(
    r"""
    \\Q(?P<quoted>.*?)(?:\\E|\Z)
  | (?P<nothing>\(\?[a-zA-Z-]*\))
  | (?P<backreference>\\[1-9](?![0-7])|\\[gk]|\(\?P=)
  | (?P<look_around>\(\?<?[=!])
  | (?P<byte>\\C)
  | (?P<open>\((?:\?P?<[^>]*>|\?[a-zA-Z-]*:)?)
  | (?:(?P<endless>[*+]|\{(?:0|[1-9][0-9]*),\})
      |\{(?:(?:0|[1-9][0-9]*),)?(?P<most>0|[1-9][0-9]*)\}
      |(?P<optional>\?))\??
  | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]
  | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
_UNSUPPORTED = {
    "backreference": "a backreference",
    "look_around": "a look-around",
    "byte": r"\C, which matches part of a character",
}


def unsupported(pattern: str) -> str | None:
    """The first thing in `pattern` that a guard cannot use, in words."""
    kinds = (token.lastgroup for token in _TOKEN.finditer(pattern))
    return next((_UNSUPPORTED[kind] for kind in kinds if kind in _UNSUPPORTED), None)


def longest_match(pattern: str) -> int | None:
    """A length that no match of a valid `pattern` exceeds, if there is one."""
    # For each open group, its alternatives; for each of those, the lengths of its items.
    groups: list[list[list[int]]] = [[[]]]
    for token in _TOKEN.finditer(pattern):
        kind, items = token.lastgroup, groups[-1][-1]
        if kind == "quoted":
            items += [1] * len(token["quoted"])
        elif kind == "endless":
            return None
        elif kind == "most":
            items[-1] *= int(token["most"])
        elif kind == "open":
            groups.append([[]])
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == ")":
            longest = max(map(sum, groups.pop()))
            groups[-1][-1].append(longest)
        elif kind is None:
            items.append(1)
    return max(map(sum, groups[0]))
