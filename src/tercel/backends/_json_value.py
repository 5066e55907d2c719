"""Ending a reply where its JSON value ends.

Under a schema, some servers go on writing whitespace until the token cap.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from tercel.backends._base import Chunk
from tercel.errors import BackendError
from tercel.messages import Usage

# Token counts come only with a reply's own end, which is usually this near.
_PATIENCE_CHUNKS = 3


@dataclass
class Scanner:
    """Finds the end of a JSON value that comes in pieces, reading each character once."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False
    started: bool = False
    lost: bool = False

    def find_end(self, text: str) -> int | None:
        """Read on, and give the index after the object, array or string, if it ends in `text`."""
        for index, character in enumerate(text):
            if not self.started and not character.isspace():
                self.started, self.lost = True, character not in '{["'
            if self.lost or not self.started:
                continue
            if self.escaped:
                self.escaped = False
            elif character == '"':
                self.quoted = not self.quoted
            elif self.quoted:
                self.escaped = character == "\\"
            else:
                self.depth += (character in "{[") - (character in "}]")
            if not self.depth and not self.quoted:
                return index + 1
        return None


def until_value_ends(chunks: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
    """`chunks`, up to the end of the JSON value. A reply that opens otherwise passes whole."""
    scanner = Scanner()
    with closing(chunks):
        for count, chunk in enumerate(chunks, 1):
            if (end := scanner.find_end(chunk.text)) is None:
                yield chunk
                continue
            yield replace(chunk, text=chunk.text[:end], finish=None, usage=None)
            usage = chunk.usage or _closing_usage(chunks) or Usage(completion_tokens=count)
            break
        else:
            return
    yield Chunk(finish="stop", usage=usage)


def _closing_usage(chunks: Generator[Chunk, None, None]) -> Usage | None:
    with suppress(BackendError):  # The value is whole, whatever befalls the rest.
        for _, chunk in zip(range(_PATIENCE_CHUNKS), chunks, strict=False):
            if chunk.usage:
                return chunk.usage
    return None
