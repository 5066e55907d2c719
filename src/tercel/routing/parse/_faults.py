"""The parser's errors. A repair turn shows their messages to a small model, so they are short."""

from __future__ import annotations

from tercel.errors import CallError

TRUNCATED = "E_TRUNCATED"
BAD_SYNTAX = "E_BAD_SYNTAX"

_MAX_EXCERPT_CHARS = 24


def truncated(inside: str = "a tool call") -> CallError:
    return CallError(
        TRUNCATED,
        f"the reply was cut off inside {inside}.",
        hint="allow the model more output tokens, or ask for less at once.",
    )


def bad_syntax(problem: str) -> CallError:
    return CallError(BAD_SYNTAX, f"the tool call cannot be read: {problem}.")


def too_deep(max_depth: int) -> CallError:
    return CallError("E_LIMIT", f"the arguments are nested more than {max_depth} levels deep.")


def excerpt(text: str, start: int = 0) -> str:
    """Quote a little of the model's text, on one printable line."""
    return repr(text[start : start + _MAX_EXCERPT_CHARS])
