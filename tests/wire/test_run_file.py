import json
import sys
from pathlib import Path

import pytest

from tercel.wire._run_file import RunFile, read_run_file, remove_run_file, state_dir, write_run_file

RUN = RunFile("127.0.0.1:81", "sesame")


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    for name in ("HAWK_STATE_DIR", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Path, "home", lambda: tmp_path)


@pytest.mark.parametrize(
    ("platform", "config"),
    [("linux", ".config"), ("darwin", "Library/Application Support"), ("win32", "AppData/Roaming")],
)
def test_the_state_directory_is_the_original_daemons(monkeypatch, tmp_path, platform, config):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert state_dir() == tmp_path / config / "hawk" / "state"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    assert state_dir() == tmp_path / "xdg" / "hawk"
    monkeypatch.setenv("HAWK_STATE_DIR", str(tmp_path / "chosen"))
    assert state_dir() == tmp_path / "chosen"


def test_the_files_are_private_and_the_key_is_in_only_one():
    info = write_run_file(RUN)

    files = sorted(info.parent.iterdir())
    assert [file.name for file in files] == ["daemon.json", "daemon.key"]
    assert sys.platform == "win32" or {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert json.loads(info.read_text())["auth_required"] is True
    assert "sesame" not in info.read_text() + repr(RUN)
    assert read_run_file() == RUN


def test_a_keyless_daemon_does_not_inherit_a_key():
    write_run_file(RUN)

    info = write_run_file(RunFile("127.0.0.1:82"))

    assert list(info.parent.iterdir()) == [info]
    assert read_run_file().key is None


def test_a_daemon_removes_only_its_own_files():
    later = RunFile("127.0.0.1:82", "other")
    info = write_run_file(later)

    remove_run_file(RUN)
    assert read_run_file() == later
    remove_run_file(later)
    assert list(info.parent.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_early_builds_files_are_read_unless_a_folder_is_chosen(tmp_path, monkeypatch, encoding):
    (run := tmp_path / ".hawk" / "run").mkdir(parents=True)
    (run / "daemon.json").write_text('{"pid": 7, "addr": "127.0.0.1:81"}', encoding)
    (run / "daemon.key").write_text("sesame\r\n", encoding)

    assert read_run_file() == RunFile("127.0.0.1:81", "sesame", 7, "")
    monkeypatch.setenv("HAWK_STATE_DIR", str(tmp_path / "chosen"))
    assert read_run_file() is None


@pytest.mark.parametrize(
    "data", [b"", b"\xff", b"[]", b'{"addr": 7}', b'{"addr": "a", "version": 2}']
)
def test_a_damaged_or_newer_file_is_no_file(data):
    write_run_file(RUN).write_bytes(data)

    assert read_run_file() is None
