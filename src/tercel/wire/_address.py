"""A server's address, from the many ways that people write one."""

from __future__ import annotations

import ipaddress
import re
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tercel.errors import TercelConfigError

_SCHEME_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"[\w-]+(\.[\w-]+)*\.?")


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
        if isinstance(_as_ip(authority), ipaddress.IPv6Address):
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
        if (ip := _as_ip(self.host)) is None:
            return self.host.rstrip(".") == "localhost"
        return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback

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
    if (ip := _as_ip(host)) is None:
        if not _HOST_NAME.fullmatch(host):
            raise _unusable("its host is malformed")
        return host
    if ip.is_unspecified:
        return "127.0.0.1" if ip.version == 4 else "::1"
    return str(ip)


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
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
