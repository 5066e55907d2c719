import sys

import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder. The to-do list is kept beside it."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("TERCEL_DEMO_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("TERCEL_DEMO_FILES", "")
    return tmp_path / "here"
