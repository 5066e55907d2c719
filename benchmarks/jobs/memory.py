"""A new memory with a few facts in it, as if from earlier conversations."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tercel.evals import App
from tercel.memory import Memory
from tercel.models import Encoder

FACTS = (
    "My brother Anton lives in Leeds",
    "My gym locker code is 7342",
    "My bike lock code is 9051",
    "I am allergic to shellfish",
    "My dentist is Dr Okafor",
    "I work at Halden Logistics",
    "Our bins go out on Tuesday",
    "My wife's shoe size is 39",
)


@contextmanager
def open_app(encoder: Encoder | None = None) -> Iterator[App]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Memory(Path(folder, "facts.db"), encoder=encoder) as memory,
    ):
        for fact in FACTS:
            memory.remember(fact, "fact")
        yield App(
            memory.tools(),
            state=lambda: [node.content for node in memory.browse().nodes if not node.superseded],
            options={"memory": memory},
        )
