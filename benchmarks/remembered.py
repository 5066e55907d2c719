"""A model whose replies are kept on disk, so that a long job resumes and a rerun is quick."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Generator
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from tercel import Usage
from tercel.backends import Candidate, Chunk, EmbeddedBackend, Request
from tercel.evals import digest
from tercel.routing.decode._passes import HIDDEN_DEPTH

FILE = Path(__file__).parent / "runs" / "replies.sqlite"


class RememberedBackend(EmbeddedBackend):
    """Only a prompt that is new goes to the model. No time that it takes means anything."""

    def __init__(self, spec: str, file: Path = FILE) -> None:
        super().__init__(spec)
        file.parent.mkdir(exist_ok=True)
        self._database = sqlite3.connect(
            file, timeout=60, isolation_level=None, check_same_thread=False
        )
        self._database.execute("PRAGMA synchronous = OFF")
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, chunks, state)"
        )

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        key = digest([self.name, request.prompt, request.max_tokens, request.odds, request.stop])
        found = self._database.execute("SELECT chunks, state FROM replies WHERE key = ?", [key])
        if (row := found.fetchone()) is None:
            # A reply's first token needs a pass in any case, so its hidden state comes free.
            is_first = self.capabilities.hidden and (request.prompt or "").endswith("\n")
            asked = replace(request, private=(), hidden_layer=HIDDEN_DEPTH if is_first else None)
            chunks = list(super().generate(asked))
            kept = [(chunk.text, list(map(astuple, chunk.odds)), chunk.finish) for chunk in chunks]
            state = chunks[-1].hidden
            row = [json.dumps(kept), None if state is None else state.tobytes()]
            self._database.execute("REPLACE INTO replies VALUES (?, ?, ?)", [key, *row])
        hidden = row[1] and np.frombuffer(row[1], np.float32)
        for text, odds, finish in json.loads(row[0]):
            rivals = tuple(Candidate(*rival) for rival in odds)
            yield Chunk(text, odds=rivals, finish=finish, usage=finish and Usage(), hidden=hidden)
