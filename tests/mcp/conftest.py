import json
import sys
from pathlib import Path

import pytest


class Odd:
    """Makes entries for `odd_server.py`, and reads its log."""

    def __init__(self, log):
        self.log = log

    def __call__(self, *moods, tools=None, pages=None, env=(), **keys):
        pages = {"": {"tools": tools}} if tools is not None else pages
        return {
            "command": sys.executable,
            "args": ["-I", "-S", str(Path(__file__).with_name("odd_server.py")), *moods],
            "env": {"LOG": str(self.log), "PAGES": json.dumps(pages), **dict(env)},
            **keys,
        }

    def noted(self, kind):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [line.split()[1] for line in lines if line.startswith(kind)]

    @property
    def pids(self):
        return list(map(int, self.noted("start")))


@pytest.fixture
def odd(tmp_path):
    return Odd(tmp_path / "log")
