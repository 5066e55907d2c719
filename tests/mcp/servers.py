"""What the tests of both directions share."""

import os
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import uvicorn

from tercel import ToolCall
from tercel.tools import Registry, execute

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def config(**servers):
    return {"mcpServers": servers}


def call(tools, name, /, **arguments):
    return execute(Registry(tools).get(name), ToolCall(name, arguments))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")  # In a container, nobody may reap an orphan.
        return stat.exists() and ") Z " in stat.read_text()
    except (ProcessLookupError, FileNotFoundError):
        return True


@contextmanager
def serving(app, port=0):
    """Run an ASGI app on loopback, and yield its port."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(60)
