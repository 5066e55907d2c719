"""Which daemon to talk to, and with which key."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal
from urllib.parse import unquote

from tercel._settings import require_count, require_type
from tercel.client._connection import Connection, RetryConfig, Transport
from tercel.client._errors import HawkAPIError
from tercel.client._twins import run
from tercel.errors import TercelConfigError
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, Address, read_run_file, require_header
from tercel.wire.hawk import HealthResponse

Source = Literal["argument", "environment", "run_file", "port"]

_PORT, _MAX_PORT = 4590, 65535


@dataclass(frozen=True)
class DaemonInfo:
    """A daemon that answered. `base_url` leaves out any credentials, so it is safe to show."""

    base_url: str
    _: KW_ONLY
    api_key: str | None = field(repr=False)
    source: Source
    health: HealthResponse


def discover(
    base_url: str | None = None,
    api_key: str | None = None,
    *,
    ports: Iterable[int] = (_PORT,),
    timeout: float = 2.0,
    transport: Transport | None = None,
) -> DaemonInfo | None:
    """Return the first daemon whose health is good, or `None`. No key is sent on the way.

    An address in `base_url`, or else in `HAWK_BASE_URL`, is the only one tried: prompts meant for
    one daemon must not go to another. Without one, the run file's is tried, then each of `ports`
    on 127.0.0.1, for `timeout` seconds each.
    """
    return run(_discover(base_url, api_key, ports, timeout, transport, is_async=False))


async def adiscover(
    base_url: str | None = None,
    api_key: str | None = None,
    *,
    ports: Iterable[int] = (_PORT,),
    timeout: float = 2.0,
    transport: Transport | None = None,
) -> DaemonInfo | None:
    """`discover` for asyncio."""
    return await _discover(base_url, api_key, ports, timeout, transport, is_async=True)


async def _discover(
    base_url: str | None,
    api_key: str | None,
    ports: Iterable[int],
    timeout: float,
    transport: Transport | None,
    is_async: bool,
) -> DaemonInfo | None:
    require_type("ports", ports, Iterable, "a list of ports")
    guesses, found = list(map(loopback, ports)), find_address(base_url)
    candidates = dict([found] if found else [])
    for address in guesses if found is None or found[1] == "run_file" else ():
        candidates.setdefault(address, "port")
    for address, source in candidates.items():
        key, once = find_key(address, base_url, api_key), RetryConfig(max_retries=0)
        connection = Connection(
            address, lambda: None, once, timeout, transport, DEFAULT_MAX_REPLY_BYTES, is_async
        )
        try:
            health = await connection.health()
        except HawkAPIError:
            continue
        finally:
            if transport is None:  # The caller's own stays open.
                await connection.close()
        # Many servers say {"status": "ok"}. On a port that is only a guess, that is not enough.
        is_daemon = source != "port" or health.model_fields_set & {"uptime", "active_sessions"}
        if health.status == "ok" and is_daemon:
            return DaemonInfo(str(address), api_key=key, source=source, health=health)
    return None


def loopback(port: int = _PORT) -> Address:
    if require_count("a port", port) > _MAX_PORT:
        raise TercelConfigError(f"a port must be at most {_MAX_PORT}, not {port}.")
    return Address("http", "127.0.0.1", port)


def find_address(base_url: str | None) -> tuple[Address, Source] | None:
    if base_url is not None:
        return _read_link("base_url", base_url)[0], "argument"
    if link := os.environ.get("HAWK_BASE_URL", "").strip():
        return _read_link("HAWK_BASE_URL", link)[0], "environment"
    return next(((address, "run_file") for address in _announced()), None)


def find_key(address: Address, base_url: str | None, api_key: str | None) -> str | None:
    """The user's key, where `""` sends none; or else the run file's, if this is its address."""
    if api_key is not None:
        return require_header("api_key", api_key)
    link = os.environ.get("HAWK_BASE_URL", "").strip() if base_url is None else base_url
    if link and (linked := _read_link("base_url", link))[0] == address and linked[1]:
        return linked[1]
    key = require_header("HAWK_API_KEY", os.environ.get("HAWK_API_KEY", ""))
    return key or _announced().get(address)


def _announced() -> dict[Address, str | None]:
    with suppress(TercelConfigError):  # A damaged file is no file.
        if file := read_run_file():
            return {_read_link("addr", file.addr)[0]: require_header("key", file.key or "") or None}
    return {}


def _read_link(name: str, link: str) -> tuple[Address, str]:
    """An address, and the key after it in the link that `tercel serve` prints."""
    require_type(name, link, str, "text")
    url, _, key = link.strip().strip("\"'").partition("#key=")
    try:
        if not url.strip().rpartition("://")[2].partition("/")[0]:
            raise TercelConfigError("the address has no host.", hint="write http://HOST:PORT.")
        address = Address.parse(url, default_port=_PORT, drop=("/v1",))
        return address, require_header("its key", unquote(key))
    except TercelConfigError as error:
        raise TercelConfigError(f"{name}: {error.message}", hint=error.hint) from None
