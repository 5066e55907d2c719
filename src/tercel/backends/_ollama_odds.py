"""Ollama's `logprobs`, as one chunk for each token.

They differ from llama.cpp's. One event may hold several tokens. A token that is part of a letter
has U+FFFD for its text and even for its bytes, so only the event's own text shows the letter.
Control tokens are spelled out, and the token that ends the reply is not reported at all.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import groupby

from tercel.backends._base import Candidate, Chunk
from tercel.backends._framing import Json, logprob, objects, optional

_BROKEN = "\ufffd"
_LETTER = re.compile(r"[^\x00-\x7f]")
_CONTROL = re.compile(r"<[|｜][^<>]+>|<\w+\|>|</?s>|<(bos|eos|pad|unk|(start|end)_of_\w+)>")


def split_tokens(text: str, entries: list[Json], ends: Collection[str]) -> Iterator[Chunk]:
    """Share an event's `text` among its `entries`. `ends` are the model's end-of-turn tokens."""
    groups: list[list[Json]] = []
    for broken, run in groupby(entries, lambda entry: _BROKEN in _token(entry)):
        members = list(run)
        groups += [members] if broken else [[entry] for entry in members]
    if (texts := _share(text, [_token(group[0]) for group in groups])) is None:
        yield Chunk(text)  # The cap fell inside a letter, and the server dropped its bytes.
        return

    def shown(token: str) -> str:
        return "" if token in ends or _CONTROL.fullmatch(token) else token

    for group, written in zip(groups, texts, strict=True):
        chosen = Candidate(shown(written), sum(logprob(entry) for entry in group))
        # The rivals of a letter's first token are alternatives to the letter.
        rivals = (
            Candidate(shown(token), logprob(rival))
            for rival in objects(group[0], "top_logprobs")
            if _BROKEN not in (token := _token(rival)) and token != written
        )
        yield Chunk(chosen.text, odds=(chosen, *rivals))


def _share(text: str, tokens: list[str]) -> list[str] | None:
    """Cut `text` into `tokens`, of which a broken one stands for at least one whole letter."""
    texts, start = [], 0
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if _BROKEN not in token:
            end = start + len(token) if text.startswith(token, start) else -1
        elif letter := _LETTER.search(text, start):
            end = len(text) if following is None else text.find(following, letter.end())
        else:
            end = -1
        if end < 0:
            return None
        texts.append(text[start:end])
        start = end
    return texts if start == len(text) else None


def _token(entry: Json) -> str:
    return optional(entry, "token", str)
