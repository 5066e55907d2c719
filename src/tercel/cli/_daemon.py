"""`--daemon`: finding the daemon, and refusing the options that cannot reach it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from tercel.cli._options import RouterOptions
from tercel.errors import TercelConfigError, TercelError

if TYPE_CHECKING:
    from tercel.client import HawkClient

_PATIENCE_SECONDS = 10
_ITS_OWN = "the daemon has its own model and settings.", 'give it to "tercel serve".'
_LOCAL = "leave out --daemon to use it."
_REASONS = {
    "agent": ("the daemon has its own agent.", _ITS_OWN[1]),
    "record": ("the decisions are made in the daemon.", _ITS_OWN[1]),
    "explain": ("the daemon does not tell how it decided.", _LOCAL),
    "trace": ("the spans are recorded in the daemon.", _LOCAL),
    "calibrate": ("the daemon withholds the calls that are under its own threshold.", _LOCAL),
    "against": (
        "the daemon serves one model.",
        'run each with --out FILE, and then "tercel eval compare".',
    ),
}


@dataclass(frozen=True)
class DaemonOptions:
    daemon: Annotated[
        bool,
        typer.Option("--daemon", help="Use the running daemon: HAWK_BASE_URL, or the run file's."),
    ] = False
    daemon_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Use the daemon at this address, or at serve's link."),
    ] = None

    @property
    def is_wanted(self) -> bool:
        return self.daemon or self.daemon_url is not None

    def check(self, options: RouterOptions, **flags: object) -> None:
        """Refuse each of `flags` that was given, and each of `options` but the instructions."""
        given = {name: value for name, value in options.given.items() if name != "instructions"}
        given |= {name: value for name, value in flags.items() if value not in (None, False)}
        for name, value in given.items():
            flag = ("--no-" if value is False else "--") + name.replace("_", "-")
            reason, hint = _REASONS.get(name, _ITS_OWN)
            message = f"{flag} cannot be used with a daemon: {reason}"
            raise TercelConfigError(message, code="E_USAGE", hint=hint)

    @contextmanager
    def connect(self) -> Iterator[HawkClient]:
        """A client of the daemon, which has answered. No port is guessed."""
        from tercel.client import HawkAPIError, HawkClient, discover
        from tercel.evals import as_local

        url = self.daemon_url
        found = discover(url, ports=(), timeout=_PATIENCE_SECONDS)
        if found is None:
            raise _no_answer(url)
        # Only the address as it was given still has the link's key and a proxy's credentials.
        url = found.base_url if found.source == "run_file" else url
        try:
            with HawkClient(url) as client:
                yield client
        except TercelError as error:
            if error.code == "unauthorized":  # The client's own hint is for Python.
                error.hint = "set HAWK_API_KEY, or give --daemon-url the link that serve printed."
            if isinstance(error, HawkAPIError):
                raise as_local(error) from None
            raise


def _no_answer(url: str | None) -> TercelError:
    from tercel.client import find_address

    message = "no daemon is running."
    if found := find_address(url):
        sources = {"environment": ", from HAWK_BASE_URL", "run_file": ", from the run file"}
        message = f"no daemon answers at {found[0]}{sources.get(found[1], '')}."
    hint = 'start one with "tercel serve --tools FILE.py", or name one with --daemon-url URL.'
    return TercelError(message, code="E_DAEMON_UNREACHABLE", hint=hint)
