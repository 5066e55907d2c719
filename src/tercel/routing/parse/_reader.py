"""A cursor over a reply that reads JSON and Python literals alike.

Running out of text is always `E_TRUNCATED` and wrong text is always `E_BAD_SYNTAX`. So any other
outcome than `E_TRUNCATED` is settled: more text would not change it. Streaming relies on that.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from tercel.errors import CallError
from tercel.routing.parse._faults import bad_syntax, excerpt, too_deep, truncated
from tercel.routing.parse._strings import GEMMA_QUOTES, OPENING_QUOTE, read_string

BARE_KEY = re.compile(r"""[^\s()\[\]{}<>"',=:\ud800-\udfff]++""")

# Bounds the recursion, whatever limit the caller puts on arguments.
MAX_NESTING = 128

_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.+-]++")
_INTEGER = re.compile(r"[+-]?(?:0|[1-9][0-9]*+(?:_[0-9]{3})*+)")
_FLOAT = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "True": True,
    "False": False,
    "None": None,
}
# Python refuses to convert longer integers, to text or from it.
_MAX_DIGITS = 4300


class Reader:
    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def skip_space(self) -> None:
        self.match(_SPACE)

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Step over `pattern` if it is right at the cursor."""
        if found := self.peek(pattern):
            self.position = found.end()
        return found

    def sees(self, *tokens: str) -> bool:
        """Whether one of `tokens` comes next, after any space."""
        self.skip_space()
        return self.text.startswith(tokens, self.position)

    def take(self, token: str) -> bool:
        """Step over `token` if it comes next, after any space."""
        if found := self.sees(token):
            self.position += len(token)
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self.unexpected(f"'{token}'", token)

    def ends_within(self, token: str) -> bool:
        """Whether all that is left of the text is `token` or a beginning of it."""
        return token.startswith(self.text[self.position : self.position + len(token) + 1])

    def unexpected(self, wanted: str, *tokens: str) -> CallError:
        """The error for not finding `wanted`, which could have begun with any of `tokens`."""
        if self.at_end or any(map(self.ends_within, tokens)):
            return truncated()
        return bad_syntax(f"expected {wanted} at {excerpt(self.text, self.position)}")

    def items(self, closer: str) -> Iterator[None]:
        """Stop before each item of a comma-separated sequence, then step over `closer`."""
        while not self.take(closer):
            yield
            if not self.take(",") and not self.sees(closer):
                raise self.unexpected(f"',' or '{closer}'")

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise too_deep(MAX_NESTING)
        if self.take("{"):
            return self._object(depth + 1)
        if self.take("["):
            return [self.value(depth + 1) for _ in self.items("]")]
        if self.take("("):
            return self._tuple(depth + 1)
        string = self.string()
        return self._scalar() if string is None else string

    def string(self) -> str | None:
        """Read a string if one is right at the cursor."""
        opening = self.match(OPENING_QUOTE)
        if opening is None:
            return None
        string, self.position = read_string(self.text, self.position, opening[0])
        return string

    def key(self) -> str | None:
        """Read a key, quoted or not, if one is right at the cursor."""
        string = self.string()
        if string is None and (bare := self.match(BARE_KEY)):
            return bare[0]
        return string

    def _object(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for _ in self.items("}"):
            key = self.key()
            if key is None:
                raise self.unexpected("a key", *GEMMA_QUOTES)
            self.expect(":")
            put(members, key, self.value(depth))
        return members

    def _tuple(self, depth: int) -> Any:
        if self.take(")"):
            return []
        first = self.value(depth)
        if self.take(","):
            return [first, *(self.value(depth) for _ in self.items(")"))]
        self.expect(")")
        return first

    def _scalar(self) -> bool | int | float | None:
        found = self.match(_WORD)
        if found is None or self.at_end:
            raise self.unexpected("a value", *GEMMA_QUOTES)
        word = found[0]
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if _INTEGER.fullmatch(word):
            if len(word) > _MAX_DIGITS:
                raise CallError("E_LIMIT", f"a number has more than {_MAX_DIGITS} digits.")
            return int(word)
        if not _FLOAT.fullmatch(word):
            raise bad_syntax(f"{excerpt(word)} is not a value; put text in double quotes")
        if not math.isfinite(number := float(word)):
            raise bad_syntax(f"the number {excerpt(word)} is too large")
        return number


def put(members: dict[str, Any], key: str, value: Any) -> None:
    """Add a member. A key may be repeated only with the same value."""
    # Compared as JSON, since `==` takes 1, 1.0 and True for the same value.
    if key in members and _as_json(members[key]) != _as_json(value):
        raise bad_syntax(f"{excerpt(key)} is given twice, with different values")
    members[key] = value


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
