"""Find a daemon that is running."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field

from tercel._settings import require_count, require_type
from tercel.client._connection import Connection, Transport
from tercel.client._endpoint import (
    DEFAULT_PORT,
    Source,
    announced_key,
    find_address,
    given_key,
    loopback,
)
from tercel.client._errors import HawkAPIError
from tercel.client._flow import Flow, arun, run
from tercel.client._retry import RetryConfig
from tercel.errors import TercelConfigError
from tercel.wire import Address
from tercel.wire.hawk import HealthResponse

_MAX_PORT = 65535
_TIMEOUT_SECONDS = 2.0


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
    ports: Iterable[int] = (DEFAULT_PORT,),
    timeout: float = _TIMEOUT_SECONDS,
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
    ports: Iterable[int] = (DEFAULT_PORT,),
    timeout: float = _TIMEOUT_SECONDS,
    transport: Transport | None = None,
) -> DaemonInfo | None:
    """`discover` for asyncio."""
    return await arun(_discover(base_url, api_key, ports, timeout, transport, is_async=True))


def _discover(
    base_url: str | None,
    api_key: str | None,
    ports: Iterable[int],
    timeout: float,
    transport: Transport | None,
    *,
    is_async: bool,
) -> Flow[DaemonInfo | None]:
    key = given_key(api_key, base_url)
    for address, source in _candidates(base_url, ports).items():
        connection = Connection(
            address,
            is_async=is_async,
            api_key="",
            retry=RetryConfig(max_retries=0),
            timeout=timeout,
            transport=transport,
        )
        try:
            health = yield from connection.health()
        except HawkAPIError:
            continue
        finally:
            if transport is None:  # The caller's own stays open.
                yield from connection.close()
        # Many servers say {"status": "ok"}. On a port that is only a guess, that is not enough.
        is_daemon = source != "port" or health.model_fields_set & {"uptime", "active_sessions"}
        if health.status == "ok" and is_daemon:
            found_key = announced_key(address) if key is None else key
            return DaemonInfo(str(address), api_key=found_key, source=source, health=health)
    return None


def _candidates(base_url: str | None, ports: Iterable[int]) -> dict[Address, Source]:
    require_type("ports", ports, Iterable, "a list of ports")
    guesses = [loopback(_require_port(port)) for port in ports]
    found = find_address(base_url)
    candidates = dict([found] if found else [])
    if found is None or found[1] == "run_file":
        for address in guesses:
            candidates.setdefault(address, "port")
    return candidates


def _require_port(port: int) -> int:
    if require_count("a port", port) > _MAX_PORT:
        raise TercelConfigError(f"a port must be at most {_MAX_PORT}, not {port}.")
    return port
