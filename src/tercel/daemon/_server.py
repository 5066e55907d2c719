"""Running the app on a socket, beside a program or as the whole process, and draining it."""

from __future__ import annotations

import asyncio
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Self

import uvicorn
from starlette.applications import Starlette

from tercel._settings import require_count, require_type
from tercel.daemon._http import log
from tercel.daemon._jobs import LAST_WRITES_SECONDS, Jobs
from tercel.errors import StorageError, TercelConfigError, TercelError
from tercel.wire import RunFile, is_loopback, remove_run_file, write_run_file

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 120  # Past clients' own, so that it is they who close an idle connection.
_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_POLL_SECONDS = 0.1
_START_POLL_SECONDS = 0.005
_FAREWELL_SECONDS = 1.0
# Windows has Ctrl-Break, and the others a terminal that closes.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP")

_OPEN_FILES = 4096
_M_ARENA_MAX = -8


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
    except (OSError, OverflowError, TypeError) as error:
        raise TercelError(
            f"cannot listen on {host}, port {port}: {error}.",
            code="E_IO",
            hint="stop whatever uses it, or choose another port or host.",
        ) from error
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    """Serves an app from `create_app` on a thread of its own, until `stop` or the end of a `with`.

    It answers once it is made. Signals and the run file are left to the program.

    Args:
        port: 0 takes any free one.
        drain_seconds: how long `stop` lets turns go on, before it cancels them.

    Attributes:
        url: such as `http://127.0.0.1:4590`.
        api_key: what clients must send; `None` if the app is keyless.
    """

    def __init__(
        self, app: Starlette, *, host: str = "127.0.0.1", port: int = 0, drain_seconds: int = 30
    ) -> None:
        require_type("app", app, Starlette, "the result of create_app")
        self._server = _Uvicorn(app, require_count("drain_seconds", drain_seconds, 0))
        self.api_key: str | None = getattr(app.state, "api_key", None)
        listener = listen(host, port, keyless=self.api_key is None)
        self.url = f"http://{_address(listener)}"

        def serve() -> None:
            with listener, suppress(SystemExit):  # That is how uvicorn gives up.
                self._server.run([listener])

        self._thread = threading.Thread(target=serve, name="tercel-server", daemon=True)
        self._thread.start()
        while not self._server.started:
            self._thread.join(_START_POLL_SECONDS)
            if not self._thread.is_alive():
                raise TercelError("the app failed to start.", code="E_IO", hint="see the log.")

    def stop(self) -> None:
        """Close the port, and return once every turn has ended and is stored."""
        self._server.should_exit = True
        self._thread.join()
        _check_stored(self._server.config.app)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def run(
    app: Starlette, listener: socket.socket, drain_seconds: int, announce: Callable[[str], object]
) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` is given the URL once clients can find it."""
    daemon, server = RunFile(_address(listener), app.state.api_key), _Uvicorn(app, drain_seconds)
    allow_open_files()
    share_one_heap()
    with stopping_on_signals(server):
        try:
            write_run_file(daemon)
        except (OSError, RuntimeError) as error:
            log.warning("clients must be given the address and the key: %s", error)
        try:
            announce(f"http://{daemon.addr}")
            server.run([listener])
        finally:
            with suppress(OSError, RuntimeError):
                remove_run_file(daemon)
    _check_stored(app)


def _check_stored(app: Any) -> None:
    if (daemon := getattr(app.state, "daemon", None)) and daemon.turns.unstored:
        raise StorageError(
            f"the end of a turn could not be stored in {', '.join(daemon.turns.unstored)}.",
            hint="its messages show each call that ran, or may have.",
        )


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = _ANY.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Uvicorn(uvicorn.Server):
    """Lets turns drain, and then ends the rest so that each is stored and its client is told."""

    def __init__(self, app: Starlette, drain_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            http="h11",  # It bounds a request's headers, whatever else is installed.
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            # Only for what is no job, since uvicorn ends a request with a bare 500 and a traceback.
            timeout_graceful_shutdown=drain_seconds + round(2 * LAST_WRITES_SECONDS),
        )
        super().__init__(config)
        self._jobs: Jobs = app.state.daemon.jobs if hasattr(app.state, "daemon") else Jobs(1, 0)
        self._drain_seconds = drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the drain, and a third the process."""
        if self.should_exit and sig == signal.SIGINT:
            self._drain_seconds = 0
            signal.signal(sig, signal.SIG_DFL)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cutting = asyncio.create_task(self._cut_off())
        try:
            await super().shutdown(sockets)
        finally:
            cutting.cancel()

    async def _cut_off(self) -> None:
        started = time.monotonic()
        if self._drain_seconds and self._jobs.running + self._jobs.waiting:
            log.warning("running turns have %d s to end; Ctrl-C stops them", self._drain_seconds)
        while time.monotonic() - started < self._drain_seconds:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(self._jobs.stop_all)
        await asyncio.sleep(_FAREWELL_SECONDS)
        # These clients have stopped reading, or stopped half-way through a request.
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextmanager
def stopping_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """Uvicorn listens for fewer of them, and only once the run file is written."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _SIGNALS if is_main and hasattr(signal, name)]
    # One that is ignored is meant to be, as under nohup.
    heard = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, server.handle_exit) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def allow_open_files() -> None:
    """macOS starts a process with 256, which is fewer than the requests that may wait."""
    if sys.platform != "win32":
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if most == resource.RLIM_INFINITY else min(_OPEN_FILES, most)
        if 0 <= allowed < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def share_one_heap() -> None:
    """glibc gives threads up to eight heaps for each core, and each keeps what it once needed.

    As threads come and go, the process then grows although nothing leaks. Python's threads take
    turns anyway, so they lose nothing by sharing.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        with suppress(AttributeError, OSError):  # Another C library.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
