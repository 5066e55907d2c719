import io
import json
import sys
from dataclasses import dataclass

import pytest

from tercel.backends import open_backend
from tercel.cli import main
from tercel.testing import ScriptedBackend

TOOLS = '''
import pathlib

def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b

def echo(text: str) -> str:
    """Repeat a text."""
    print("chatter from the tool")
    return text

def touch() -> str:
    """Leave a mark on disk."""
    pathlib.Path("mark").touch()
    return "touched"

def explode(why: str) -> str:
    """Fail."""
    raise RuntimeError(why)
'''


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, which holds tools.py and an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    for name in ("TERCEL_MODEL", "TERCEL_ENCODER", "TERCEL_CONTEXT", "TERCEL_DEBUG"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path


@pytest.fixture
def script(monkeypatch):
    """Make a backend, or one that gives these replies, the default model."""

    def install(*replies, backend=None):
        backend = backend or ScriptedBackend(replies)
        monkeypatch.setattr(
            "tercel.routing._router.open_backend", lambda model: open_backend(model or backend)
        )
        return backend

    return install


@pytest.fixture
def tercel(folder, script, capsys, monkeypatch):
    """Run the command in this process. `stdin` is piped bytes; without it, a terminal."""
    script()

    def invoke(*args, stdin=None, encoding="utf-8", typed=""):
        piped = io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin or b"")), encoding)
        monkeypatch.setattr(sys, "stdin", Keyboard(typed) if stdin is None else piped)
        code = main(args)
        return Outcome(code, *capsys.readouterr())

    return invoke
