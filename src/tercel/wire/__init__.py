"""The HTTP conventions that tercel's clients and its daemon share. Nothing here is public.

The protocol's types are in `tercel.wire.hawk`, which loads pydantic.
"""

from tercel.wire._address import Address
from tercel.wire._http import (
    CONNECT_SECONDS,
    DEFAULT_MAX_REPLY_BYTES,
    backoff,
    event_source,
    library_of,
    open_client,
    parse_retry_after,
    read_json,
    require_header,
    require_seconds,
    retry_delay,
    unsaid,
)
from tercel.wire._run_file import RunFile, read_run_file, remove_run_file, write_run_file

__all__ = [
    "CONNECT_SECONDS",
    "DEFAULT_MAX_REPLY_BYTES",
    "Address",
    "RunFile",
    "backoff",
    "event_source",
    "library_of",
    "open_client",
    "parse_retry_after",
    "read_json",
    "read_run_file",
    "remove_run_file",
    "require_header",
    "require_seconds",
    "retry_delay",
    "unsaid",
    "write_run_file",
]
