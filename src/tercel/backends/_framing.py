"""From the bytes of a reply to JSON objects, and from those to values of a known type.

Nothing here quotes a reply in an error, since a reply may quote the prompt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar, cast

from tercel.errors import BackendError
from tercel.messages import well_formed
from tercel.wire import event_source, read_json

T = TypeVar("T")
Json = dict[str, Any]
Framing = Callable[[Iterable[bytes]], Iterator[str | bytes]]
"""Cuts a stream of bytes into JSON texts."""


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
    """The log-odds in an entry. JSON has no infinity, so an impossible token's arrive as null."""
    value = entry.get("logprob", "")
    if value is None:
        return float("-inf")
    if type(value) not in (int, float) or not -1e300 < value < 1:
        raise malformed('has no valid "logprob"')
    return float(value)
