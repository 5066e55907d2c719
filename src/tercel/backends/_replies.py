"""Reading a server's reply: its JSON objects, their typed fields, and what an error means.

An error quotes a reply only through `redact`, since a reply may quote the prompt.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar, cast

from tercel._redaction import redact
from tercel.backends._base import Chunk
from tercel.errors import BackendError
from tercel.messages import Usage, well_formed
from tercel.wire import event_source, read_json

T = TypeVar("T")
Json = dict[str, Any]

# Token counts come only with a reply's own end, which is usually this near.
_PATIENCE_CHUNKS = 3
_MAX_COMPLAINT_CHARS = 4096
_OVERFLOW = re.compile(
    r"(?i)exceed_context_size|context_length_exceeded|maximum (context|model) length"
    r"|(exceeds?|greater than|longer than|overflows?) [\w' ]{0,30}context (length|size|window)"
    r"|context (length|size|window) (has been |is )?exceeded|context length of only"
)
_NO_MODEL = re.compile(r"(?i)model_not_found|\bmodel\b.{0,200}(not found|does not exist)")
_STATUS_HINTS = {
    (401, 403): "give the server's key as api_key=, or in TERCEL_BACKEND_API_KEY.",
    (404, 405): "check the address, and that it belongs to this kind of server.",
    (429, 503): "the server is busy: try again later.",
    range(300, 400): "redirects are not followed: give the address that the server redirects to.",
}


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
    return filter(None, (event.data.strip() for event in event_source(chunks)))


def parse(text: str | bytes) -> Json | None:
    """The object in `text`, or `None` if it holds anything else."""
    with suppress(ValueError):
        value = read_json(text if isinstance(text, str) else text.decode("utf-8-sig"))
        return value if isinstance(value, dict) else None
    return None


def malformed(what: str) -> BackendError:
    hint = "check that the address belongs to this kind of server, and read the server's log."
    return BackendError("E_BACKEND_PROTOCOL", f"the server's reply {what}.", hint=hint)


def required(data: Json, name: str, kind: type[T], items: type | None = None) -> T:
    """A field of a reply. A list's `items` are checked too."""
    value: Any = data.get(name)
    is_valid = type(value) is kind and not (kind is int and cast(int, value) < 0)
    if not is_valid or (items and any(type(item) is not items for item in value)):
        raise malformed(f'has no valid "{name}"')
    return cast(T, well_formed(value) if kind is str else value)


def optional(data: Json, name: str, kind: type[T], items: type | None = None) -> T:
    """A field that gives the empty value of its `kind` if it is absent or null."""
    return kind() if data.get(name) is None else required(data, name, kind, items)


def objects(data: Json, name: str) -> list[Json]:
    return optional(data, name, list, dict)


def logprob(entry: Json) -> float:
    """The logprob in an entry. JSON has no infinity, so an impossible token's arrives as null."""
    if (value := entry.get("logprob", "")) is None:
        return float("-inf")
    if type(value) not in (int, float) or not -1e300 < value < 1:
        raise malformed('has no valid "logprob"')
    return float(value)


@dataclass
class ValueScanner:
    """Finds the end of a JSON value that comes in pieces, reading each character once."""

    opening: str = ""
    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def find_end(self, text: str) -> int | None:
        """Read on, and give the index after the object, array or string, if it ends in `text`."""
        for index, character in enumerate(text):
            self.opening = self.opening or character.strip()
            if self.opening not in ("{", "[", '"'):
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
    scanner = ValueScanner()
    with closing(chunks):
        for count, chunk in enumerate(chunks, 1):
            if (end := scanner.find_end(chunk.text)) is None:
                yield chunk
                continue
            yield replace(chunk, text=chunk.text[:end], finish=None, usage=None)
            usage = Usage(completion_tokens=count)
            rest = chain([chunk], islice(chunks, _PATIENCE_CHUNKS))
            try:
                usage = next((later.usage for later in rest if later.usage), usage)
            except BackendError as error:
                if error.code == "E_CONTEXT_OVERFLOW":  # Any other failure leaves the value sound.
                    raise
            yield Chunk(finish="stop", usage=usage)
            return


class Hints(NamedTuple):
    """What to tell the user of one kind of server."""

    unreachable: str
    no_model: str
    overflow: str


class Refusal(BackendError):
    """The server answered with an error.

    Attributes:
        fields: the top-level fields that the server objected to, or asked for in their place.
        no_route: it does not serve this route at all.
        is_rejection: it turned down the request's form, and might take another.
    """

    fields: Set[str] = frozenset()
    no_route = is_rejection = False


def refusal(status: int, reply: Json, hints: Hints, fields: Json, private: list[str]) -> Refusal:
    """The error for a request with these `fields` and `private` texts. `status` may be 200."""
    complaint, labels = _complaint(reply)
    if complaint.lstrip().startswith("<"):
        complaint = "a web page"
    said = f"{labels} {complaint}"
    no_model = status in (200, 400, 404) and bool(_NO_MODEL.search(said))
    quoted = redact(complaint, private) or "no reason given"
    if _OVERFLOW.search(said):
        detail = f"the prompt does not fit the context window: {quoted}"
        error = Refusal("E_CONTEXT_OVERFLOW", detail, hint=hints.overflow)
    else:
        opening = "the server reported an error" if status == 200 else f"HTTP {status}"
        advice = (hint for statuses, hint in _STATUS_HINTS.items() if status in statuses)
        hint = hints.no_model if no_model else next(advice, "read the server's log.")
        error = Refusal("E_BACKEND_HTTP", f"{opening}: {quoted}", hint=hint)
        error.is_rejection = status in (200, 400, 415, 422, 500, 501) and not no_model
    error.no_route = status in (404, 405, 501) and not no_model
    error.fields = {*fields, "max_completion_tokens"}.intersection(re.findall(r"\w+", said))
    return error


def _complaint(reply: Json) -> list[str]:
    """An error's text for people, and its labels for programs."""
    error = reply.get("error") or reply.get("detail") or reply
    if isinstance(error, str) and (inner := parse(error)):  # Ollama passes llama-server's along.
        error = inner.get("error") or inner
    texts, labels = [], []
    for item in error[:8] if isinstance(error, list) else [error]:
        if not isinstance(item, Mapping):
            item = {"message": item}
        texts.append(item.get("message") or item.get("msg"))
        labels += [item.get(name) for name in ("type", "code", "param")]
        labels += item["loc"] if isinstance(item.get("loc"), list) else []
    joined = ("; ".join(one for one in found if isinstance(one, str)) for found in (texts, labels))
    return [text[:_MAX_COMPLAINT_CHARS] for text in joined]
