"""What the engine gives back: a decision for each check and step, and a report for each turn.

Text appears in a report only as far as `capture_content` allows.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, Literal

from tercel.guards._orbital import Action, ErrorPolicy, Side
from tercel.messages import CallResult, ToolCall, well_formed
from tercel.tools import Tool, jsonable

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


@dataclass(frozen=True)
class OrbitalResult:
    """One check. `kind` is the orbital's class, and `observed` says that it was not acted on."""

    name: str
    side: Side
    action: Action
    reason: str | None
    call_id: str | None
    kind: str = "Engine"
    fingerprint: str = ""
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

    def keep(self, value: Any) -> Any:
        """What may be kept of a text, or of the texts in a JSON value."""
        if self.capture == "none":
            return None
        if isinstance(value, dict):
            return {key: self.keep(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.keep(item) for item in value]
        if not isinstance(value, str):
            return value
        if self.capture == "hash":
            return hashlib.sha256(well_formed(value).encode()).hexdigest()
        try:
            return value if self.redactor is None else self.redactor(value)
        except Exception as error:
            _log.warning("the redactor raised %s; the text is left out", type(error).__name__)
            return None


@dataclass(frozen=True)
class InputDecision:
    """`message` is what the history and the model get in the place of the user's text.

    `proceed` and `guided_refusal` call the model with `guidance`; `reply` says `reply` instead.
    `redact_user_message` says that `message` is the placeholder.
    """

    kind: Literal["proceed", "reply", "guided_refusal"]
    message: str
    _: KW_ONLY
    guidance: tuple[str, ...] = ()
    reply: str | None = None
    redact_user_message: bool = False


@dataclass(frozen=True)
class OutputDecision:
    """`accept` and `replace` say `text`. `regenerate` calls the model again with `guidance`."""

    kind: OutputKind
    text: str | None = None
    guidance: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallDecision:
    """`run` and `ask` are about `call`, rewrites included. `skip` puts `result` in its place.

    `reason` says why a person is asked. `tool` has the atom's marks, and is for `run_result`.
    """

    kind: Literal["run", "skip", "ask"]
    call: ToolCall
    result: CallResult | None = None
    reason: str | None = None
    tool: Tool | None = None

    @property
    def has_effects(self) -> bool:
        """Whether the call is still to run, and may change something."""
        return self.kind != "skip" and (self.tool is None or self.tool.side_effects)


@dataclass(frozen=True)
class ResultDecision:
    """`result` is what the caller may see, and `text` is the same for the model, uncut.

    `tool_error` is the code of the tool's own error, which an orbital may have replaced.
    """

    kind: Literal["accept", "replace"]
    result: CallResult
    text: str
    tool_error: str | None = None


@dataclass
class Step:
    """What the guards made of one response's calls. Every connector takes a step the same way.

    1. All of its calls are checked before any runs.
    2. If one asks, none runs. The caller stores `turn.save()` and the calls, and finishes the turn.
    3. To resume, all are checked again, with the answers. One that asks only now pauses the step
       again, and the answers that were given stand.
    4. The calls run in the model's order. Only those without side effects may overlap.

    Attributes:
        calls: as the model made them.
        decisions: by the calls' ids, in their order.
    """

    calls: Sequence[ToolCall] = ()
    decisions: dict[str, CallDecision] = field(default_factory=dict)
    _queue: dict[str, Future[None]] = field(default_factory=dict, repr=False)

    @property
    def asked(self) -> list[CallDecision]:
        """Those that wait for a person. While there is any, no call of the step may run."""
        return [one for one in self.decisions.values() if one.kind == "ask"]

    @property
    def pending(self) -> list[dict[str, Any]]:
        """`asked` as plain JSON: each call as it would run, and its `reason`."""
        return [write_call(one.call) | {"reason": one.reason} for one in self.asked]

    @property
    def has_effects(self) -> bool:
        return any(one.has_effects for one in self.decisions.values())

    def reserve(self) -> None:
        """Queue all that may run, for a framework that will start each, but in any order."""
        self._queue = {key: _place() for key, one in self.decisions.items() if one.kind == "run"}

    @contextmanager
    def queued(self, call_id: str) -> Iterator[list[Future[None]]]:
        """For a framework that starts calls at once: what this one must wait for before it runs.

        Unless places are reserved, a call is behind those that came before it, so one that the
        framework never starts holds up no other.
        """
        done = self._queue.setdefault(call_id, _place())
        keys = list(self._queue)
        changes = {key for key, one in self.decisions.items() if one.has_effects}
        ahead = [key for key in keys[: keys.index(call_id)] if changes & {key, call_id}]
        try:
            yield [self._queue[key] for key in ahead]
        finally:
            if not done.done():
                done.set_result(None)


def _place() -> Future[None]:
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()  # So that no one who waits for it cancels it.
    return done


def write_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "arguments": jsonable(call.arguments)}


def read_call(data: Mapping[str, Any]) -> ToolCall:
    return ToolCall(str(data["name"]), dict(data["arguments"]), str(data["id"]))
