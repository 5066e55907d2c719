"""The HTTP conventions that tercel's clients and its daemon share. Nothing here is public.

The protocol's types are in `tercel.wire.hawk`, which loads pydantic.
"""

from tercel.wire._http import CONNECT_SECONDS as CONNECT_SECONDS
from tercel.wire._http import DEFAULT_MAX_REPLY_BYTES as DEFAULT_MAX_REPLY_BYTES
from tercel.wire._http import Address as Address
from tercel.wire._http import as_ip as as_ip
from tercel.wire._http import backoff as backoff
from tercel.wire._http import event_source as event_source
from tercel.wire._http import is_loopback as is_loopback
from tercel.wire._http import library_of as library_of
from tercel.wire._http import open_client as open_client
from tercel.wire._http import parse_retry_after as parse_retry_after
from tercel.wire._http import read_json as read_json
from tercel.wire._http import require_header as require_header
from tercel.wire._http import require_seconds as require_seconds
from tercel.wire._http import retry_delay as retry_delay
from tercel.wire._http import unsaid as unsaid
from tercel.wire._run_file import RunFile as RunFile
from tercel.wire._run_file import read_run_file as read_run_file
from tercel.wire._run_file import remove_run_file as remove_run_file
from tercel.wire._run_file import write_run_file as write_run_file
