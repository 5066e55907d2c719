"""Quoting a server's complaint without quoting what was sent to it.

Servers echo requests whole, cut short, escaped or partly masked, so looking for the exact text is
not enough. Every word of the complaint that also occurs in the request is taken out. The only
exception is a few of the commonest words in a row, without which no complaint could be read.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from urllib.parse import unquote

_OMITTED = "[…]"
_MAX_CHARS = 600
_MAX_COMMON_RUN = 3
_FRAGMENT_CHARS = 6
_WORD = re.compile(r"[A-Za-z0-9]+|[^\x00-\x7f]")
_ESCAPE = re.compile(r"(?:\\+u[0-9a-fA-F]{4})+|(?:\\+x[0-9a-fA-F]{2})+|\\+[nrt]")
_COMMON = re.compile(
    "an?|and|are|as|at|be|by|can|does|for|from|has|if|in|is|it|more|must|no|not|of|on|only|or|than"
    "|that|the|this|to|too|use|was|with|content|error|failed|format|function|input|invalid|json|key"
    "|model|name|object|request|required|role|schema|system|tools?|type|user|values?"
)


def redact(complaint: str, private: Iterable[str]) -> str:
    """The start of `complaint`, on one line, less whatever it shares with the `private` texts."""
    haystack = "\n".join(form for text in private for form in {text, _unescape(text)}).casefold()
    whole_words = set(_WORD.findall(haystack))
    text = _unescape(complaint[:_MAX_CHARS])
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())

    def is_shared(match: re.Match[str]) -> bool:
        word = match[0].casefold()
        if len(word) < 3:
            return word in whole_words
        starts = range(max(1, len(word) - _FRAGMENT_CHARS + 1))
        return any(word[start : start + _FRAGMENT_CHARS] in haystack for start in starts)

    kept, position = [], 0
    for shared, group in groupby(_WORD.finditer(text), is_shared):
        run = list(group)
        common = len(run) <= _MAX_COMMON_RUN and all(_COMMON.fullmatch(w[0].lower()) for w in run)
        if shared and not common:
            kept += [text[position : run[0].start()], _OMITTED]
            position = run[-1].end()
    return "".join([*kept, text[position:]])


def private_texts(value: object, depth: int = 0) -> Iterator[str]:
    """The strings of a request's body, less the model's name and the API's own field names."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if depth > 1:
                yield str(key)
            if depth or key != "model":
                yield from private_texts(item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from private_texts(item, depth + 1)


def _unescape(text: str) -> str:
    def decode(match: re.Match[str]) -> str:
        with suppress(ValueError):
            data = bytes.fromhex(re.sub(r"\\+[ux]", "", match[0]))
            return data.decode("utf-16-be" if "u" in match[0] else "utf-8")
        return " "

    return _ESCAPE.sub(decode, html.unescape(unquote(text)))
