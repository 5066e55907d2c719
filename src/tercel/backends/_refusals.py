"""What a server means by an error, whichever of the many shapes it comes in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tercel._redaction import redact
from tercel.backends._framing import Json, parse
from tercel.errors import BackendError

_MAX_COMPLAINT_CHARS = 4096
_SUGGESTED_FIELDS = frozenset({"max_completion_tokens"})
_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum (context|model) length"
    r"|(exceeds?|greater than|longer than|overflows?) [\w' ]{0,30}context (length|size|window)"
    r"|context (length|size|window) (has been |is )?exceeded|context length of only",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(
    r"model_not_found|\bmodel\b.{0,200}(not found|does not exist)", re.IGNORECASE
)
_LOADING = re.compile(r"loading model|model is loading", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What to tell the user of one kind of server."""

    unreachable: str
    no_model: str
    overflow: str


class Refusal(BackendError):
    """The server answered with an error.

    Attributes:
        status: the HTTP status, which is 200 for an error inside a reply.
        fields: the top-level fields that the server objected to, or asked for in their place.
        no_model: the server does not have the model.
    """

    status = 0
    fields: frozenset[str] = frozenset()
    no_model = False

    @property
    def no_route(self) -> bool:
        return self.status in (404, 405, 501) and not self.no_model


def holds_error(event: Json) -> bool:
    return event.get("error") not in (None, False) or event.get("object") == "error"


def is_loading(status: int, body: bytes) -> bool:
    return status == 503 and bool(_LOADING.search(body.decode(errors="replace")))


def refusal(
    status: int, reply: Json | bytes, hints: Hints, fields: Iterable[str], private: Iterable[str]
) -> Refusal:
    """The error for a `reply` to a request that had these `fields` and `private` texts."""
    if isinstance(reply, bytes):
        reply = parse(reply) or {"error": reply.decode(errors="replace")}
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
        hint = hints.no_model if no_model else _hint(status)
        error = Refusal("E_BACKEND_HTTP", f"{opening}: {quoted}", hint=hint)
    error.status, error.no_model = status, no_model
    error.fields = _SUGGESTED_FIELDS.union(fields).intersection(re.findall(r"\w+", said))
    return error


def _complaint(reply: Json) -> tuple[str, str]:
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
    return _join(texts), _join(labels)


def _join(values: Iterable[object]) -> str:
    return "; ".join(value for value in values if isinstance(value, str))[:_MAX_COMPLAINT_CHARS]


def _hint(status: int) -> str:
    if status in (401, 403):
        return "give the server's key as api_key=, or in TERCEL_BACKEND_API_KEY."
    if status in (404, 405):
        return "check the address, and that it belongs to this kind of server."
    if status in (429, 503):
        return "the server is busy: try again later."
    if 300 <= status < 400:
        return "redirects are not followed: give the address that the server redirects to."
    return "read the server's log."
