r"""A cursor over a reply that reads JSON, Python and Gemma literals alike.

Running out of text is always `E_TRUNCATED` and wrong text is always `E_BAD_SYNTAX`. So more text
would change no other outcome than `E_TRUNCATED`, which streaming relies on. A repair turn shows
the errors to a small model, so they are short.

Escapes are JSON's, and `\'`. One escape outside that set shows that the model was not escaping
at all, so every backslash of that string is kept: `D:\Work\new` has no newline in it. Python's
`\x41`, `\a` and `\0` are left out on purpose, as they are far likelier to be part of a path.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tercel.errors import CallError

BARE_KEY = re.compile(r"""[^\s()\[\]{}<>"',=:\ud800-\udfff]++""")

_MAX_NESTING = 128  # Bounds the recursion, whatever limit the caller puts on arguments.
_MAX_DIGITS = 4300  # Python refuses to convert longer integers, to text or from it.
_MAX_EXCERPT_CHARS = 24

_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.+-]++")
_INTEGER = re.compile(r"[+-]?(?:0|[1-9][0-9]*+(?:_[0-9]{3})*+)")
_FLOAT = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_CONSTANTS = {spell(value): value for value in (True, False, None) for spell in (json.dumps, repr)}

_QUOTES = ('"', "'", '"""', "'''")
_GEMMA_QUOTES = ("<escape>", '<|"|>')
_OPENING_QUOTE = re.compile(r"""r?(?:"{3}|'{3}|"|')|<escape>|<\|"\|>""")
_BODIES = {q: re.compile(rf"(?s:[^\\{q[0]}]++|\\.|(?!{q}){q[0]})*+(?={q})") for q in _QUOTES}
_BODIES |= {q: re.compile(rf"(?s:.*?)(?={re.escape(q)})") for q in _GEMMA_QUOTES}
# As in `"D:\Work\"`, whose last backslash does not escape the quote.
_WINDOWS_FOLDERS = {
    q: re.compile(rf"[A-Za-z]:\\[^{q}\n]*+(?<=[^\\]\\)(?={q}\s*+[,)\]}}])") for q in "\"'"
}
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|["'\\/bfnrt])""")
_WELL_ESCAPED = re.compile(rf"(?:[^\\]++|{_ESCAPE.pattern})*+")


def truncated(inside: str = "a tool call") -> CallError:
    hint = "allow the model more output tokens, or ask for less at once."
    return CallError("E_TRUNCATED", f"the reply was cut off inside {inside}.", hint=hint)


def bad_syntax(problem: str) -> CallError:
    return CallError("E_BAD_SYNTAX", f"the tool call cannot be read: {problem}.")


def too_deep(max_depth: int) -> CallError:
    return CallError("E_LIMIT", f"the arguments are nested more than {max_depth} levels deep.")


def excerpt(text: str, start: int = 0) -> str:
    """Quote a little of the model's text, on one printable line."""
    return repr(text[start : start + _MAX_EXCERPT_CHARS])


@dataclass
class Reader:
    text: str
    position: int

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def skip_space(self) -> None:
        self.match(_SPACE)

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def match(self, pattern: re.Pattern[str]) -> str:
        """Step over `pattern` if it is right at the cursor, and return what it matched."""
        matched = found[0] if (found := self.peek(pattern)) else ""
        self.position += len(matched)
        return matched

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

    def ends_within(self, *tokens: str) -> bool:
        """Whether all that is left of the text is one of `tokens`, or a beginning of one."""
        start = self.position
        return any(token.startswith(self.text[start : start + len(token) + 1]) for token in tokens)

    def unexpected(self, wanted: str, *tokens: str) -> CallError:
        """The error for not finding `wanted`, which could have begun with any of `tokens`."""
        if self.at_end or self.ends_within(*tokens):
            return truncated()
        return bad_syntax(f"expected {wanted} at {excerpt(self.text, self.position)}")

    def items(self, closer: str) -> Iterator[None]:
        """Stop before each item of a comma-separated sequence, then step over `closer`."""
        while not self.take(closer):
            yield
            if not self.take(",") and not self.sees(closer):
                raise self.unexpected(f"',' or '{closer}'")

    def value(self, depth: int = 0) -> Any:
        if depth > _MAX_NESTING:
            raise too_deep(_MAX_NESTING)
        if self.take("{"):
            return self._object(depth + 1)
        if self.take("["):
            return [self.value(depth + 1) for _ in self.items("]")]
        if self.take("("):
            return self._tuple(depth + 1)
        return self._string() if self.peek(_OPENING_QUOTE) else self._scalar()

    def key(self) -> str | None:
        """Read a key, quoted or not, if one is right at the cursor."""
        return self._string() if self.peek(_OPENING_QUOTE) else self.match(BARE_KEY) or None

    def _object(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for _ in self.items("}"):
            if (key := self.key()) is None:
                raise self.unexpected("a key", *_GEMMA_QUOTES)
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

    def _string(self) -> str:
        opening = self.match(_OPENING_QUOTE)
        quote = opening.removeprefix("r")
        body = self.peek(_WINDOWS_FOLDERS[quote]) if len(quote) == 1 else None
        if body is None or _WELL_ESCAPED.fullmatch(body[0][:-1]):
            body = self.peek(_BODIES[quote])
        if body is None:
            raise truncated()
        self.position = body.end() + len(quote)
        is_escaped = opening in _QUOTES and _WELL_ESCAPED.fullmatch(body[0])
        return join_surrogates(_ESCAPE.sub(_unescape, body[0]) if is_escaped else body[0])

    def _scalar(self) -> bool | int | float | None:
        if not (word := self.match(_WORD)) or self.at_end:
            raise self.unexpected("a value", *_GEMMA_QUOTES)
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
    """Add a member. A key may be repeated only with the same value, and 1 is not 1.0 or True."""
    if key in members and len({json.dumps(v, sort_keys=True) for v in (members[key], value)}) > 1:
        raise bad_syntax(f"{excerpt(key)} is given twice, with different values")
    members[key] = value


def join_surrogates(value: str) -> str:
    """Join surrogate pairs, and refuse half of one: no file, socket or terminal would take it."""
    try:
        return value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise bad_syntax("a string holds half of a surrogate pair") from None


def _unescape(escape: re.Match[str]) -> str:
    return "'" if escape[0] == r"\'" else str(json.loads(f'"{escape[0]}"'))
