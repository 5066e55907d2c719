"""Which daemon to talk to, and with which key, as far as that can be told without the network."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Literal
from urllib.parse import unquote

from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.wire import Address, read_run_file, require_header

Source = Literal["argument", "environment", "run_file", "port"]

DEFAULT_PORT = 4590

_KEY_IN_LINK = "#key="  # As `tercel serve` prints it.


def find_address(base_url: str | None) -> tuple[Address, Source] | None:
    if base_url is not None:
        return _parse("base_url", base_url), "argument"
    if text := os.environ.get("HAWK_BASE_URL", "").strip():
        return _parse("HAWK_BASE_URL", text), "environment"
    announced = _announced()
    return (announced[0], "run_file") if announced else None


def loopback(port: int = DEFAULT_PORT) -> Address:
    return Address("http", "127.0.0.1", port)


def given_key(api_key: str | None, base_url: str | None) -> str | None:
    """The key that the user chose. `""` means that they chose to send none."""
    if api_key is not None:
        return require_header("api_key", api_key)
    link = os.environ.get("HAWK_BASE_URL", "") if base_url is None else base_url
    if key := _split_link("base_url", link)[1]:
        return require_header("the link's key", key)
    return require_header("HAWK_API_KEY", os.environ.get("HAWK_API_KEY", "")) or None


def announced_key(address: Address) -> str | None:
    """The run file's key, which belongs to the run file's address and to no other."""
    announced = _announced()
    return announced[1] if announced and announced[0] == address else None


def _announced() -> tuple[Address, str | None] | None:
    with suppress(TercelConfigError):  # A damaged file is no file.
        if run := read_run_file():
            return _parse("addr", run.addr), require_header("key", run.key or "") or None
    return None


def _split_link(name: str, text: str) -> tuple[str, str]:
    require_type(name, text, str, "text")
    url, _, key = text.strip().strip("\"'").partition(_KEY_IN_LINK)
    return url, unquote(key)


def _parse(name: str, link: str) -> Address:
    text = _split_link(name, link)[0]
    try:
        if not text.strip().rpartition("://")[2].partition("/")[0]:
            raise TercelConfigError("the address has no host.", hint="write http://HOST:PORT.")
        return Address.parse(text, default_port=DEFAULT_PORT, drop=("/v1",))
    except TercelConfigError as error:
        raise TercelConfigError(f"{name}: {error.message}", hint=error.hint) from None
