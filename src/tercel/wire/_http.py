"""What every HTTP client of tercel needs: an address, a pool, JSON, events and retries."""

from __future__ import annotations

import ipaddress
import json
import random
import re
import sys
from base64 import b64encode
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urlsplit

from tercel._settings import is_seconds
from tercel.errors import TercelConfigError
from tercel.messages import well_formed

if TYPE_CHECKING:
    import httpx2

_SCHEME_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"[\w-]+(\.[\w-]+)*\.?")
Client = TypeVar("Client", bound="httpx2.Client | httpx2.AsyncClient")

CONNECT_SECONDS = 10.0
DEFAULT_MAX_REPLY_BYTES = 32 << 20

_END_OF_EVENT = b"\r\n\r\n"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")
_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")


@dataclass(frozen=True)
class Address:
    """Where a server is. Its text leaves out the `credentials`, so it is safe to show."""

    scheme: str
    host: str
    port: int
    path: str = ""
    credentials: tuple[str, str] | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str, *, default_port: int, drop: tuple[str, ...] = ()) -> Address:
        """Read an address as Ollama reads `OLLAMA_HOST`.

        Args:
            default_port: for an address with no scheme; one with a scheme gets the scheme's.
            drop: endings to take off the path, because they belong to a route.
        """
        if not isinstance(text, str):
            raise TercelConfigError(f"an address must be text, not {type(text).__name__}.")
        text = text.strip().strip("\"'").strip()
        scheme, has_scheme, rest = text.partition("://")
        scheme, rest = (scheme.lower(), rest) if has_scheme else ("http", text)
        if scheme not in _SCHEME_PORTS:
            raise _unusable("its scheme must be http or https")
        if re.search(r"[\s?#]", rest) or not rest.isprintable():
            raise _unusable("it must hold no spaces, query or fragment")
        authority, slash, path = rest.partition("/")
        if isinstance(as_ip(authority), ipaddress.IPv6Address):
            authority = f"[{authority}]"
        try:
            parts = urlsplit(f"//{authority}")
            port = parts.port
        except ValueError:
            raise _unusable("its host or its port is malformed") from None
        if port is None:
            port = _SCHEME_PORTS[scheme] if has_scheme else default_port
        path = re.sub("/+", "/", slash + path).rstrip("/")
        for ending in drop:
            path = path.removesuffix(ending)
        credentials = unquote(parts.username or ""), unquote(parts.password or "")
        host = _reachable(parts.hostname or "127.0.0.1")
        return cls(scheme, host, port, path, credentials if any(credentials) else None)

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def basic_auth(self) -> str | None:
        """The `credentials` as the value of an `Authorization` header."""
        if self.credentials is None:
            return None
        return f"Basic {b64encode(':'.join(self.credentials).encode()).decode()}"

    @property
    def origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == _SCHEME_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{host}{port}"

    def __str__(self) -> str:
        return self.origin + self.path


def _reachable(host: str) -> str:
    """A server told to listen on every interface is reached through loopback."""
    if (ip := as_ip(host)) is None:
        if not _HOST_NAME.fullmatch(host):
            raise _unusable("its host is malformed")
        return host
    if ip.is_unspecified:
        return "127.0.0.1" if ip.version == 4 else "::1"
    return str(ip)


def is_loopback(host: str) -> bool:
    if (ip := as_ip(host)) is None:
        return host.rstrip(".") == "localhost"
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _unusable(reason: str) -> TercelConfigError:
    # The address is not quoted: where it cannot be read, a password in it cannot be found.
    return TercelConfigError(
        f"the server's address cannot be used: {reason}.",
        hint="write it as HOST:PORT or http://HOST:PORT.",
    )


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
    kind: type[Client], address: Address, *, transport: Any = None, **options: Any
) -> Client:
    """An HTTP client for `address`. It uses the environment's proxy, but never for loopback."""
    import httpx2

    try:
        if transport is None and address.is_loopback:
            # Given a transport, the client ignores the proxy variables.
            is_async = issubclass(kind, httpx2.AsyncClient)
            direct = httpx2.AsyncHTTPTransport if is_async else httpx2.HTTPTransport
            pool = {name: value for name, value in options.items() if name == "limits"}
            transport = direct(verify=address.scheme == "https", **pool)
        return kind(transport=transport, **options)
    except (ValueError, ImportError, OSError, httpx2.InvalidURL) as error:
        raise TercelConfigError(
            f"the proxy or certificate settings cannot be used ({type(error).__name__}).",
            hint="check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE.",
        ) from None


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
    date = date.replace(tzinfo=date.tzinfo or UTC)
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
