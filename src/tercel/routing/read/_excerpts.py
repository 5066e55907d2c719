"""Long results, and long lists in the instructions, cut to what a request is about."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tercel.messages import Message
from tercel.models import Encoder
from tercel.routing.english import FUNCTION_WORDS, WORD, stems
from tercel.routing.read._vectors import encode_once
from tercel.tools import cut

_LINES = re.compile(r"\n|(?<=\}), (?=\{)")
_PHRASES = re.compile(r"\n|(?<=[.;,]) ")
_MIN_RESULT_CHARS = 400
_MARK_CHARS = 50
# Lines with no empty one between them. An indented line belongs to the one above it.
_LIST = re.compile(r"(?:^\S.{0,200}(?:\n[ \t]+\S.{0,200})*(?:\n|\Z)){32,}", re.MULTILINE)
_ENTRY = re.compile(r"\S.*(?:\n[ \t].*)*\n?")
# A shorter list is cheaper whole, since it then stays in the KV cache.
_MAX_LIST_CHARS = 3000
_SHORTLISTED_ENTRIES = 16
_PROSE_SHARE = 0.15


def excerpt(text: str, size: int, request: str) -> str:
    """At most `size` characters of `text`: the lines most like `request`, in their order."""
    if len(text) <= size:
        return text
    lines = _LINES.split(text)
    lines = lines if max(map(len, lines)) < size / 2 else _PHRASES.split(text)
    scores = shared_words(lines, request)
    kept, room = [], size - _MARK_CHARS
    for index in sorted(range(len(lines)), key=lambda index: -scores[index]):
        if (room := room - len(lines[index]) - 1) < 0:
            break
        kept.append(index)
    if kept == list(range(len(kept))):
        return cut(text, size)
    shown = "\n".join(lines[index] for index in sorted(kept))
    return f"{shown}\n… [cut: {len(kept)} of {len(lines)} lines]"


def with_excerpts(conversation: Sequence[Message], size: int, total: int) -> list[Message]:
    """Cut each result to `size`, which is halved until they have about `total` in all."""
    lengths = [len(message.content) for message in conversation if message.role == "tool"]
    while size >= 2 * _MIN_RESULT_CHARS and sum(min(one, size) for one in lengths) > total:
        size //= 2
    shown, request = [], ""
    for message in conversation:
        request = message.content if message.role == "user" else request
        is_long = message.role == "tool" and len(message.content) > size
        shown.append(
            replace(message, content=excerpt(message.content, size, request))
            if is_long
            else message
        )
    return shown


def with_shortlists(instructions: str, said: str, encoder: Encoder) -> str:
    """Cut each long list of things to those most like what was `said`. Rules are left whole."""

    def shortlist(match: re.Match[str]) -> str:
        entries = _ENTRY.findall(match[0])
        things = [entry for entry in entries if not _is_prose(entry)]
        if sum(map(len, things)) <= _MAX_LIST_CHARS or len(things) < 0.8 * len(entries):
            return match[0]
        left_out = set(things) - {
            things[i] for i in likeliest(things, said, encoder, _SHORTLISTED_ENTRIES)
        }
        kept = "".join(entry for entry in entries if entry not in left_out)
        return f"{kept.rstrip()}\n… and {len(left_out)} more\n"

    return _LIST.sub(shortlist, instructions)


def likeliest(texts: Sequence[str], said: str, encoder: Encoder, count: int) -> set[int]:
    """The places of the `texts` that are most like what was `said`, in meaning and in words."""
    shared = shared_words(texts, said)
    scores = encode_once(encoder, texts) @ encoder.encode([said])[0]
    scores += [one / (max(shared) or 1) for one in shared]
    return set((-scores).argsort()[:count].tolist())


def shared_words(texts: Sequence[str], request: str) -> list[float]:
    """A word counts for more, the fewer of `texts` have it."""
    wanted = stems(request)
    shared = [stems(text) & wanted for text in texts]
    counts = Counter(word for words in shared for word in words)
    return [sum(math.log(len(texts) / counts[word]) for word in words) for words in shared]


def _is_prose(entry: str) -> bool:
    words = WORD.findall(entry.lower())
    is_sentence = entry.rstrip().endswith((".", ":", "!", "?", "。"))
    return is_sentence or sum(w in FUNCTION_WORDS for w in words) > _PROSE_SHARE * len(words)
