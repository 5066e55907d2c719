"""A program that runs one server, and sees that nothing of it outlives its owner.

A server should leave when its input closes. Not all do, or take their own children along, and an
owner that was killed can do nothing about it. This leads the server's process group, and ends the
group once either the server or the owner has gone. It is for POSIX: on Windows the SDK's job
object does the same.

Usage: python -I -S _keeper.py OWNER_PID COMMAND [ARGUMENT...]
"""

import os
import signal
import subprocess
import sys
import threading
import time

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 2.0
_LEFTOVER_SECONDS = 0.1


def main(owner: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # The server would inherit SIG_IGN.
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    os.close(0)  # The pipes must close when the server closes them.
    os.close(1)
    threading.Thread(target=_watch, args=(owner,), daemon=True).start()
    server.wait()
    _end_group(_LEFTOVER_SECONDS)


def _watch(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    time.sleep(_GRACE_SECONDS)
    _end_group(_GRACE_SECONDS)


def _end_group(grace_seconds: float) -> None:
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(grace_seconds)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
