"""The files through which a running daemon tells the user's programs its address and its key."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tercel._files import private
from tercel._settings import user_path

_VERSION = 1  # The original daemon writes the same fields, and no version.
_INFO = Path("run", "daemon.json")
_KEY = Path("run", "daemon.key")


@dataclass(frozen=True)
class RunFile:
    """A daemon that was started; it may have crashed since.

    Attributes:
        addr: `host:port`, with no scheme.
        key: `None` for a daemon that needs none. It is to be sent only to `addr`.
    """

    addr: str
    key: str | None = field(default=None, repr=False)
    pid: int = field(default_factory=os.getpid)
    started_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


def state_dir() -> Path:
    """`HAWK_STATE_DIR`, else `$XDG_STATE_HOME/hawk`, else `hawk/state` in the config folder."""
    if folder := _chosen_state_dir():
        return folder
    # Go's `os.UserConfigDir`. The client must work without platformdirs.
    if sys.platform == "win32":
        config = _folder_in("APPDATA") or Path.home() / "AppData" / "Roaming"
    elif sys.platform == "darwin":
        config = Path.home() / "Library" / "Application Support"
    else:
        config = _folder_in("XDG_CONFIG_HOME") or Path.home() / ".config"
    return config / "hawk" / "state"


def write_run_file(run: RunFile) -> Path:
    """Announce `run` to the user alone, in place of any other daemon. Returns the JSON's path."""
    folder = state_dir()
    (folder / _INFO).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove(folder)  # First, so that the last daemon's address never stands beside this one's key.
    info = {"version": _VERSION, "pid": run.pid, "addr": run.addr, "started_at": run.started_at}
    text = json.dumps(info | {"auth_required": bool(run.key)}, indent=2) + "\n"
    for name, content in ((_KEY, run.key), (_INFO, text)):  # Half of the JSON reads as no file.
        if content:
            with open(folder / name, "wb", opener=private) as file:
                file.write(content.encode())
    return folder / _INFO


def read_run_file() -> RunFile | None:
    """The daemon that was announced last; `None` if the file is missing or cannot be read."""
    try:
        found = _read(state_dir())
        # Early builds of the original daemon wrote it in the home folder.
        return found if found or _chosen_state_dir() else _read(Path.home() / ".hawk")
    except RuntimeError:  # A service account may have no home.
        return None


def remove_run_file(run: RunFile) -> None:
    """Take back the announcement of `run`, unless a later daemon has replaced it."""
    if (found := _read(state_dir())) and (found.pid, found.addr) == (run.pid, run.addr):
        _remove(state_dir())


def _remove(folder: Path) -> None:
    for name in (_INFO, _KEY):
        (folder / name).unlink(missing_ok=True)


def _read(folder: Path) -> RunFile | None:
    try:
        info = json.loads((folder / _INFO).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    match info:
        case {"addr": str(addr)} if addr.strip() and info.get("version", _VERSION) == _VERSION:
            key = None
            if info.get("auth_required", True):
                with suppress(OSError, ValueError):
                    data = (folder / _KEY).read_bytes()  # The client does without `tercel._text`.
                    key = data.decode(json.detect_encoding(data)).strip() or None
            return RunFile(addr, key, info.get("pid") or 0, info.get("started_at") or "")
    return None


def _chosen_state_dir() -> Path | None:
    shared = _folder_in("XDG_STATE_HOME")
    return _folder_in("HAWK_STATE_DIR") or (shared and shared / "hawk")


def _folder_in(variable: str) -> Path | None:
    text = os.environ.get(variable, "").strip()
    return user_path(text).absolute() if text else None
