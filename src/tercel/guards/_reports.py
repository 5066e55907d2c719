"""What is told about a turn. Text appears only as far as `capture_content` allows."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from tercel.guards._orbital import ErrorPolicy, Side
from tercel.guards._verdict import Action
from tercel.messages import well_formed
from tercel.tools import jsonable

Capture = Literal["none", "hash", "full"]
OutputKind = Literal["accept", "replace", "regenerate"]
FinalAction = Literal[
    "answered",
    "blocked",
    "guided_refusal",
    "fallback_refusal",
    "orbital_response",
    "paused",
    "aborted",
]

_log = logging.getLogger("tercel.guards")


@dataclass(frozen=True, kw_only=True)
class OrbitalResult:
    """One check. `kind` is the orbital's class, and `observed` says that it was not acted on."""

    name: str
    side: Side
    kind: str
    fingerprint: str
    action: Action
    reason: str | None = None
    has_guidance: bool = False
    escalate: bool = False
    attempt: int = 1
    duration_ms: float = 0.0
    error_type: str | None = None
    error_message: str | None = None
    error_policy: ErrorPolicy | None = None
    guidance: str | None = None
    reply: str | None = None
    annotations: Mapping[str, Any] | None = None
    call_id: str | None = None
    observed: bool = False


@dataclass(frozen=True)
class OutputAttempt:
    """One draft. `decision` is `None` if the turn was aborted while it was being checked."""

    nucleus_reply: str | None
    results: tuple[OrbitalResult, ...]
    decision: OutputKind | None


@dataclass(frozen=True, kw_only=True)
class TurnReport:
    """`calls` holds the checks of the call and result sides, each with its `call_id`."""

    turn_id: str
    conversation_id: str
    atom_name: str
    started_at: datetime
    duration_ms: float
    final_action: FinalAction
    escalated: bool
    input: tuple[OrbitalResult, ...]
    output: tuple[OutputAttempt, ...]
    calls: tuple[OrbitalResult, ...]
    user_message: str | None
    final_reply: str | None
    error_type: str | None
    error_message: str | None


@dataclass(frozen=True)
class Recorder:
    """Turns content into what a report may hold of it."""

    capture: Capture = "none"
    redactor: Callable[[str], str] | None = None

    def text(self, text: str | None) -> str | None:
        if text is None or self.capture == "none":
            return None
        if self.capture == "hash":
            return hashlib.sha256(well_formed(text).encode()).hexdigest()
        try:
            return text if self.redactor is None else self.redactor(text)
        except Exception as error:
            _log.warning("the redactor raised %s; the text is left out", type(error).__name__)
            return None

    def annotations(self, annotations: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return None if self.capture == "none" else self._texts_in(jsonable(annotations))

    def _texts_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._texts_in(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._texts_in(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
