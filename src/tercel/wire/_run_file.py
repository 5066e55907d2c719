"""The files through which a running daemon tells the user's programs its address and its key."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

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
    return _chosen_state_dir() or _config_dir() / "hawk" / "state"


def write_run_file(run: RunFile, folder: Path | None = None) -> Path:
    """Announce `run` in the state directory, in place of any other daemon. Returns the JSON's path.

    Only the user can read the files, and a reader never sees a part of one.
    """
    folder = folder or state_dir()
    (folder / _INFO).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # First, so that the last daemon's address never stands beside this one's key.
    (folder / _INFO).unlink(missing_ok=True)
    if run.key:
        _replace(folder / _KEY, run.key)
    else:
        (folder / _KEY).unlink(missing_ok=True)
    info = {
        "version": _VERSION,
        "pid": run.pid,
        "addr": run.addr,
        "started_at": run.started_at,
        "auth_required": bool(run.key),
    }
    _replace(folder / _INFO, json.dumps(info, indent=2) + "\n")
    return folder / _INFO


def read_run_file(folder: Path | None = None) -> RunFile | None:
    """The daemon that was announced last; `None` if the file is missing or cannot be read."""
    if folder := folder or _chosen_state_dir():
        return _read(folder)
    try:
        return _read(state_dir()) or _read(Path.home() / ".hawk")  # Where early builds wrote it.
    except RuntimeError:  # A service account may have no home.
        return None


def remove_run_file(run: RunFile, folder: Path | None = None) -> None:
    """Take back the announcement of `run`, unless a later daemon has replaced it."""
    folder = folder or state_dir()
    if (found := _read(folder)) and (found.pid, found.addr) == (run.pid, run.addr):
        (folder / _INFO).unlink(missing_ok=True)
        (folder / _KEY).unlink(missing_ok=True)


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
                    key = _read_key(folder / _KEY).strip() or None
            return RunFile(addr, key, info.get("pid") or 0, info.get("started_at") or "")
    return None


def _read_key(path: Path) -> str:
    data = path.read_bytes()  # Not through `tercel._text`, whose library the client does without.
    return data.decode(json.detect_encoding(data))


def _replace(path: Path, text: str) -> None:
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # Mode 0600.
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(text.encode())
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _chosen_state_dir() -> Path | None:
    if folder := _folder_in("HAWK_STATE_DIR"):
        return folder
    folder = _folder_in("XDG_STATE_HOME")
    return folder / "hawk" if folder else None


def _config_dir() -> Path:
    # Go's `os.UserConfigDir`. The client must work without platformdirs.
    if sys.platform == "win32":
        return _folder_in("APPDATA") or Path.home() / "AppData" / "Roaming"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Application Support"
    return _folder_in("XDG_CONFIG_HOME") or Path.home() / ".config"


def _folder_in(variable: str) -> Path | None:
    text = os.environ.get(variable, "").strip()
    return Path(text).expanduser().absolute() if text else None
