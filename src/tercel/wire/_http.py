"""What every HTTP client of tercel needs: checked settings, a pool, JSON, events and retries."""

from __future__ import annotations

import json
import random
import re
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from tercel._settings import is_seconds
from tercel.errors import TercelConfigError
from tercel.messages import well_formed
from tercel.wire._address import Address

if TYPE_CHECKING:
    import httpx2

Client = TypeVar("Client", bound="httpx2.Client | httpx2.AsyncClient")

CONNECT_SECONDS = 10.0
DEFAULT_MAX_REPLY_BYTES = 32 << 20

_END_OF_EVENT = b"\r\n\r\n"


def require_header(name: str, value: object) -> str:
    """Return `value`, trimmed, if it can stand in a header. The error does not quote it."""
    if not isinstance(value, str) or not (value.isascii() and value.strip().isprintable()):
        raise TercelConfigError(f"{name} must be one line of ASCII text.")
    return value.strip()


def require_seconds(name: str, value: object) -> float:
    if not is_seconds(value):
        raise TercelConfigError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return float(value)


def open_client(
    kind: type[Client],
    address: Address,
    *,
    transport: Any = None,
    limits: httpx2.Limits | None = None,
    **options: Any,
) -> Client:
    """An HTTP client for `address`. It uses the environment's proxy, but never for loopback."""
    import httpx2

    pool: dict[str, Any] = {"limits": limits} if limits else {}
    try:
        if transport is None and address.is_loopback:
            # Given a transport, the client ignores the proxy variables.
            is_async = issubclass(kind, httpx2.AsyncClient)
            direct = httpx2.AsyncHTTPTransport if is_async else httpx2.HTTPTransport
            transport = direct(verify=address.scheme == "https", **pool)
        client: Any = kind(transport=transport, **pool, **options)
    except (ValueError, ImportError, OSError, httpx2.InvalidURL) as error:
        raise TercelConfigError(
            f"the proxy or certificate settings cannot be used ({type(error).__name__}).",
            hint="check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE.",
        ) from None
    opened: Client = client
    return opened


def library_of(response: object) -> Any:
    """`httpx2`, or plain `httpx` for a caller's own response. The two have the same names."""
    import httpx2

    plain = sys.modules.get("httpx")
    return plain if plain and isinstance(response, plain.Response) else httpx2


def event_source(
    chunks: Iterable[bytes] | AsyncIterable[bytes], max_event_bytes: int | None = None
) -> httpx2.EventSource:
    """The server-sent events in `chunks`, even a last one with no blank line after it."""
    import httpx2

    response = httpx2.Response(
        200,
        headers={"Content-Type": "text/event-stream"},
        content=chain(chunks, [_END_OF_EVENT]) if isinstance(chunks, Iterable) else _ended(chunks),
        request=httpx2.Request("GET", "/"),
        default_encoding="utf-8-sig",
    )
    return httpx2.EventSource(response, max_event_size=max_event_bytes)


async def _ended(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield chunk
    yield _END_OF_EVENT


_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")


def read_json(text: str) -> Any:
    """The value in `text`, with U+FFFD for each lone surrogate, which no file or terminal takes.

    Raises `ValueError` if it is not JSON, or is nested too deeply to read.
    """
    try:
        value = json.loads(text)
        if _SURROGATE.search(text):
            return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def unsaid(streamed: str, response: str) -> str:
    """What a person who has read the `streamed` text must still be shown of a `response`."""
    if "".join(streamed.split()).endswith("".join(response.split())):  # Streams change line ends.
        return ""
    return f"\n\n{response}" if streamed else response


_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")


def parse_retry_after(header: str | None, *, now: datetime | None = None) -> float | None:
    """The seconds that a `Retry-After` header asks for; `None` if it is absent or unreadable."""
    from email.utils import parsedate_to_datetime

    text = (header or "").strip()
    if _SECONDS.fullmatch(text):
        return float(text)
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    if date.tzinfo is None:
        date = date.replace(tzinfo=UTC)
    return max(0.0, (date - (now or datetime.now(UTC))).total_seconds())


def retry_delay(
    header: str | None, retries: int, *, first_seconds: float = 0.25, max_seconds: float = 30.0
) -> float:
    """The seconds to wait after `retries` earlier retries, at most `max_seconds`.

    That is what `Retry-After` asks for, or else a backoff that doubles, less up to a quarter so
    that clients who failed together do not return together.
    """
    if (asked := parse_retry_after(header)) is not None:
        return min(asked, max_seconds)
    return backoff(retries, first_seconds, max_seconds) * random.uniform(0.75, 1.0)


def backoff(retries: int, first_seconds: float, max_seconds: float, factor: float = 2.0) -> float:
    """The longest wait after `retries` earlier retries."""
    try:
        return min(first_seconds * float(factor) ** retries, max_seconds)
    except OverflowError:
        return max_seconds if first_seconds else 0.0
