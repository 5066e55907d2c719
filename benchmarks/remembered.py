"""A model whose replies are kept on disk, so that a long job resumes and a rerun is quick."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Generator
from dataclasses import astuple
from pathlib import Path

from tercel import Usage
from tercel.backends import Candidate, Chunk, EmbeddedBackend, Request
from tercel.evals._case import digest

FILE = Path(__file__).parent / "runs" / "replies.sqlite"


class RememberedBackend(EmbeddedBackend):
    """Only a prompt that is new goes to the model. No time that it takes means anything."""

    def __init__(self, spec: str, file: Path = FILE) -> None:
        super().__init__(spec)
        file.parent.mkdir(exist_ok=True)
        self._database = sqlite3.connect(file, timeout=60, isolation_level=None)
        self._database.execute("CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, chunks)")

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        key = digest([self.name, request.prompt, request.max_tokens, request.odds, request.stop])
        row = self._database.execute("SELECT chunks FROM replies WHERE key = ?", [key]).fetchone()
        if row is None:
            chunks = [
                (c.text, list(map(astuple, c.odds)), c.finish) for c in super().generate(request)
            ]
            row = [json.dumps(chunks)]
            self._database.execute("REPLACE INTO replies VALUES (?, ?)", [key, *row])
        for text, odds, finish in json.loads(row[0]):
            rivals = tuple(Candidate(*rival) for rival in odds)
            yield Chunk(text, odds=rivals, finish=finish, usage=finish and Usage())
