"""The workflows of test_workers.py. As a program, a worker for them until its input closes."""

import os
import sys
import time
from pathlib import Path

from tercel import tool
from tercel.workflow import DurableRunner, Workflow


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Scene:
    """Each step that starts leaves a file named after it and its process."""

    def __init__(self, folder, is_stuck=False):
        self.folder, self.is_stuck = Path(folder), is_stuck
        self.line = (
            Workflow("line")
            .step(
                "first", lambda n: self.mark("first") or list(range(1, n + 1)), when=self.condition
            )
            .map("each", tool(self.item, side_effects=False), concurrency=1 if is_stuck else 2)
            .step(sum)
        )
        self.spread = Workflow("spread").map("each", self.share)

    def mark(self, name):
        with (self.folder / f"{name}.{os.getpid()}.mark").open("a") as file:
            file.write("x")

    def marks(self, name):
        """How often each process has started it."""
        found = self.folder.glob(f"{name}.*.mark")
        return {int(path.suffixes[0][1:]): len(path.read_text()) for path in found}

    def condition(self, _):
        self.mark("condition")
        return True

    def item(self, number):
        self.mark(f"item{number}")
        until(lambda: not (self.is_stuck and number == 2))
        return number * 10

    def share(self, number):
        self.mark("share")
        until(lambda: len(self.marks("share")) == 2)
        return [number, os.getpid()]


if __name__ == "__main__":
    database, folder, *closes = sys.argv[1:]
    scene = Scene(folder, is_stuck=True)
    runner = DurableRunner([scene.line, scene.spread], database=database, concurrency=1)
    scene.mark("ready")
    sys.stdin.read()
    if closes:
        runner.close()
