"""Recording a real run to a file, and playing it back with no model.

A recording is JSON Lines, one decision a line. A line is found by what the user said and by how
many steps of calls have followed, not by the prompt, so that a recording outlives changes to
tercel's prompts and to tools whose results vary.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tercel._files import private, writing
from tercel._settings import user_path
from tercel._text import decode_text
from tercel.backends._base import Backend, Capabilities, Chunk, Request
from tercel.errors import BackendError, TercelConfigError
from tercel.messages import Message

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Moment:
    """Where in a conversation something was decided, and what was being asked for."""

    task: str
    said: tuple[str, ...]
    step: int

    @classmethod
    def of(cls, task: str, conversation: Sequence[Message]) -> Moment:
        said: list[str] = []
        step = 0
        for message in conversation:
            if message.role == "user":
                said.append(message.content)
                step = 0
            step += bool(message.calls)
        return cls(task, tuple(said), step)


@dataclass(frozen=True)
class RecordedCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Recorded:
    """What was decided, and the raw replies that led there."""

    kind: Literal["calls", "answer", "clarify"]
    text: str = ""
    calls: list[RecordedCall] = field(default_factory=list)
    confidence: float | None = None
    truncated: bool = False
    replies: list[str] = field(default_factory=list)
    pending: list[RecordedCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        if bool(self.calls) != (self.kind == "calls"):
            raise ValueError('the kind must be "calls" exactly when there are calls')


@dataclass(frozen=True)
class _Line:
    version: int
    moment: Moment
    outcome: Recorded


class Recorder:
    """Appends to a recording. A line is written whole or not at all."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = user_path(path).absolute()
        self._lock = threading.Lock()
        if self._path.is_file():
            # Refuse to append to what is not a recording, or has been saved in another encoding.
            _read(self._path, only_utf8=True)
        self._append(b"")

    def write(self, moment: Moment, outcome: Recorded) -> None:
        line = json.dumps(asdict(_Line(FORMAT_VERSION, moment, outcome)), ensure_ascii=False)
        self._append(f"{line}\n".encode(errors="backslashreplace"))

    def _append(self, data: bytes) -> None:
        # Unbuffered, or closing would write again what a failure has just taken back.
        with self._lock, writing(self._path), open(self._path, "ab+", 0, opener=private) as file:
            if (size := file.tell()) and data:
                file.seek(-1, os.SEEK_END)
                data = data if file.read(1) == b"\n" else b"\n" + data
            try:
                while data:
                    data = data[file.write(data) :]
            except BaseException:
                with suppress(OSError):
                    file.truncate(size)
                raise


class ReplayBackend(Backend):
    """Plays back a file written with `record=`. Its calls are validated and run as usual."""

    capabilities = Capabilities(scripted=True)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = user_path(path)
        self._outcomes = _read(self._path)

    @property
    def name(self) -> str:
        return f"replay:{self._path}"

    def recall(self, *moments: Moment) -> Recorded:
        """What was decided at the first of `moments` that the file holds."""
        for moment in moments:
            if moment in self._outcomes:
                return self._outcomes[moment]
        raise self._unrecorded()

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        raise self._unrecorded()

    def _unrecorded(self) -> BackendError:
        detail = f"{self._path.name} holds no reply to this request."
        hint = "record it first, with record= or --record on a real model."
        return BackendError("E_BACKEND_PROTOCOL", detail, hint=hint)


def _read(path: Path, *, only_utf8: bool = False) -> dict[Moment, Recorded]:
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(_Line)
    outcomes = {}
    try:
        data = path.read_bytes()
        lines = (data.decode("utf-8-sig") if only_utf8 else decode_text(data, path)).split("\n")
    except (OSError, UnicodeError) as error:
        raise TercelConfigError(f"cannot read the recording {path}: {error}") from error
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        where = f"{path}, line {number},"
        try:
            raw = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise TercelConfigError(f"{where} is not JSON, so not a recording: {error}") from error
        version = raw.get("version") if isinstance(raw, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise TercelConfigError(
                f"{where} has format version {version}, and this tercel reads {FORMAT_VERSION}.",
                hint="upgrade tercel.",
            )
        try:
            line = adapter.validate_python(raw)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
            raise TercelConfigError(f"{where} is not a recorded decision ({cause}).") from error
        outcomes[line.moment] = line.outcome
    return outcomes
