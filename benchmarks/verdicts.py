"""The baseline's verdicts, kept so that nobody waits for them twice. They hold no case's text."""

from __future__ import annotations

import csv
import hashlib
import threading
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from benchmarks.baseline import Baseline
from tercel import BackendError, Usage
from tercel.evals import Case
from tercel.evals._case import digest
from tercel.models import fetch_model

FOLDER = Path(__file__).parent / "baseline-verdicts"


@dataclass(frozen=True)
class Record:
    """`key` is a digest of the whole prompt and the label, so a changed case is run again."""

    id: str
    key: str
    verdict: str
    prompt_tokens: int
    completion_tokens: int


class Verdicts:
    """One CSV file, for one model's weights."""

    def __init__(self, path: Path, baseline: Baseline) -> None:
        self._path = path
        self._baseline = baseline
        self._writing = threading.Lock()
        self._records: dict[str, Record] = {}
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        for name, key, verdict, read, written in csv.reader(lines[1:]):
            self._records[key] = Record(name, key, verdict, int(read), int(written))

    def get(self, case: Case) -> Record | None:
        return self._records.get(self._key(case))

    def run(self, case: Case) -> Record:
        """Put `case` to the baseline, and keep the verdict."""
        try:
            decision = self._baseline.decide(case.messages, case.tools)
            verdict, usage = case.verdict(decision.calls), decision.usage
        except BackendError as error:
            if error.code != "E_CONTEXT_OVERFLOW":
                raise
            verdict, usage = "error", Usage()
        key = self._key(case)
        record = Record(case.id, key, verdict, usage.prompt_tokens, usage.completion_tokens)
        self._records[key] = record
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._writing, self._path.open("a", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not file.tell():
                writer.writerow(field.name for field in fields(Record))
            writer.writerow(astuple(record))
        return record

    def _key(self, case: Case) -> str:
        prompt = [one.to_dict() for one in self._baseline.messages(case.messages, case.tools)]
        return digest([prompt, case.key])


def path_for(spec: str, prompt: str) -> Path:
    return FOLDER / f"weights-{_weights(spec)[:12]}.prompt-{digest(prompt)[:8]}.csv"


def _weights(spec: str) -> str:
    scheme, _, name = spec.partition(":")
    if scheme == "ollama":
        import ollama

        digests = {model.model: model.digest for model in ollama.list().models}
        return digests.get(name) or digests.get(f"{name}:latest") or digest(spec)
    if scheme in ("llamacpp", "openai"):  # Such a server does not tell.
        return digest(spec)
    with fetch_model(spec).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
