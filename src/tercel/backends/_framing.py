"""Reading a reply: from bytes to JSON objects, their typed fields, and where a value ends.

Nothing here quotes a reply in an error, since a reply may quote the prompt.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar, cast

from tercel.backends._base import Chunk
from tercel.errors import BackendError
from tercel.messages import Usage, well_formed
from tercel.wire import event_source, read_json

T = TypeVar("T")
Json = dict[str, Any]
Framing = Callable[[Iterable[bytes]], Iterator[str | bytes]]
"""Cuts a stream of bytes into JSON texts."""

# Token counts come only with a reply's own end, which is usually this near.
_PATIENCE_CHUNKS = 3


def ndjson(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The lines that are not blank."""
    pending: list[bytes] = []
    for chunk in chain(chunks, [b"\n"]):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            if line := b"".join([*pending, end]).strip():
                yield line
            pending.clear()
        pending.append(rest)


def sse(chunks: Iterable[bytes]) -> Iterator[str]:
    """The data of each server-sent event that has any."""
    for event in event_source(chunks):
        if data := event.data.strip():
            yield data


def malformed(what: str) -> BackendError:
    return BackendError(
        "E_BACKEND_PROTOCOL",
        f"the server's reply {what}.",
        hint="check that the address belongs to this kind of server, and read the server's log.",
    )


def parse(text: str | bytes) -> Json | None:
    """The object in `text`, or `None` if it holds anything else."""
    try:
        value = read_json(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def optional(data: Mapping[str, Any], name: str, kind: type[T]) -> T:
    """A field of a reply. One that is absent or null gives the empty value of its `kind`."""
    return kind() if data.get(name) is None else required(data, name, kind)


def required(data: Mapping[str, Any], name: str, kind: type[T]) -> T:
    value: Any = data.get(name)
    if type(data.get(name)) is not kind or (kind is int and value < 0):
        raise malformed(f'has no valid "{name}"')
    return cast(T, well_formed(value) if kind is str else value)


def objects(data: Mapping[str, Any], name: str) -> list[Json]:
    """An optional field that is a list of objects."""
    items = optional(data, name, list)
    if not all(isinstance(item, dict) for item in items):
        raise malformed(f'has no valid "{name}"')
    return items


def logprob(entry: Mapping[str, Any]) -> float:
    """The logprob in an entry. JSON has no infinity, so an impossible token's arrives as null."""
    value = entry.get("logprob", "")
    if value is None:
        return float("-inf")
    if type(value) not in (int, float) or not -1e300 < value < 1:
        raise malformed('has no valid "logprob"')
    return float(value)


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
    """`chunks`, up to the end of the JSON value. A reply that opens otherwise passes whole.

    Under a schema, some servers go on writing whitespace until the token cap.
    """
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
    try:
        for _, chunk in zip(range(_PATIENCE_CHUNKS), chunks, strict=False):
            if chunk.usage:
                return chunk.usage
    except BackendError as error:
        if error.code == "E_CONTEXT_OVERFLOW":  # Any other failure leaves the value sound.
            raise
    return None
