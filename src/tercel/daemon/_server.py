"""Running the app on a socket: announced in the run file while it lasts, and drained at the end."""

from __future__ import annotations

import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from tercel.daemon._access import is_loopback
from tercel.errors import TercelConfigError, TercelError
from tercel.wire._run_file import RunFile, remove_run_file, write_run_file

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 120  # Past clients' own, so that it is they who close an idle connection.
_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_log = logging.getLogger("tercel.daemon")


def listen(host: str, port: int, *, keyless: bool = False) -> socket.socket:
    """Take the address, ahead of anything slow. Port 0 is any free one."""
    host = host.strip("[]")
    if keyless and not is_loopback(host):
        raise TercelConfigError(
            f'a daemon with no key cannot listen on "{host}", which is not loopback.',
            hint="use a key, or 127.0.0.1.",
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise TercelError(
            f"cannot listen on {host}, port {port}: {error}.",
            code="E_IO",
            hint="stop whatever uses it, or choose another --port or --host.",
        ) from error
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(
    app: FastAPI, listener: socket.socket, drain_seconds: int, announce: Callable[[str], object]
) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` is given the URL once clients can find it."""
    host, port = listener.getsockname()[:2]
    host = _ANY.get(host, host)
    daemon = RunFile(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", app.state.api_key)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        http="h11",  # It bounds a request's headers, whatever else is installed.
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    with _stopping_on_signals(server):
        try:
            write_run_file(daemon)
        except (OSError, RuntimeError) as error:
            _log.warning("clients must be given the address and the key: %s", error)
        try:
            announce(f"http://{daemon.addr}")
            server.run([listener])
        finally:
            with suppress(OSError, RuntimeError):
                remove_run_file(daemon)


@contextmanager
def _stopping_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """Uvicorn raises the signal again once it has drained, which would skip our clean-up."""

    def stop(*_: object) -> None:
        server.should_exit = True

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
