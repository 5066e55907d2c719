r"""String literals: JSON's, Python's and Gemma's.

Escapes are JSON's, and `\'`. One escape outside that set shows that the model was not escaping
at all, so every backslash of that string is kept: `D:\Work\new` has no newline in it. Python's
`\x41`, `\a` and `\0` are left out on purpose, as they are far likelier to be part of a path.
"""

from __future__ import annotations

import re

from tercel.routing.parse._faults import bad_syntax, truncated

GEMMA_QUOTES = ("<escape>", '<|"|>')

OPENING_QUOTE = re.compile(r"""r?(?:"{3}|'{3}|"|')|<escape>|<\|"\|>""")

_BODIES = {
    quote: re.compile(rf"(?:[^\\{quote[0]}]++|\\.|(?!{quote}){quote[0]})*+", re.DOTALL)
    for quote in ('"', "'", '"""', "'''")
}
_WINDOWS_FOLDERS = {
    quote: re.compile(rf"[A-Za-z]:\\[^{quote}\n]*+(?<=[^\\]\\)(?={quote}\s*+[,)\]}}])")
    for quote in "\"'"
}
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|["'\\/bfnrt])""")
_WELL_ESCAPED = re.compile(rf"(?:[^\\]++|{_ESCAPE.pattern})*+")
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def read_string(text: str, start: int, opening: str) -> tuple[str, int]:
    """Read the string that begins at `start`, just after `opening`. Return it and its end."""
    if opening in GEMMA_QUOTES:
        end = text.find(opening, start)
        if end < 0:
            raise truncated()
        return join_surrogates(text[start:end]), end + len(opening)

    quote = opening.removeprefix("r")
    body = _windows_folder(text, start, quote) or _body(text, start, quote)
    end = start + len(body) + len(quote)
    if opening == quote and _WELL_ESCAPED.fullmatch(body):
        body = _ESCAPE.sub(_unescape, body)
    return join_surrogates(body), end


def join_surrogates(value: str) -> str:
    """Join surrogate pairs, and refuse half of one: no file, socket or terminal would take it."""
    try:
        return value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise bad_syntax("a string holds half of a surrogate pair") from None


def _body(text: str, start: int, quote: str) -> str:
    body = _BODIES[quote].match(text, start)
    if body is None or not text.startswith(quote, body.end()):
        raise truncated()
    return body[0]


def _windows_folder(text: str, start: int, quote: str) -> str | None:
    r"""Match `"D:\Work\"`, whose last backslash does not escape the quote."""
    path = _WINDOWS_FOLDERS[quote].match(text, start) if len(quote) == 1 else None
    return path[0] if path and not _WELL_ESCAPED.fullmatch(path[0][:-1]) else None


def _unescape(match: re.Match[str]) -> str:
    escape = match[1]
    return chr(int(escape[1:], 16)) if escape[0] == "u" else _CONTROLS.get(escape, escape)
