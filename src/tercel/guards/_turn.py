"""The state of one turn. The engine has none of its own, so it serves many at once."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from tercel.errors import TercelConfigError
from tercel.guards._reports import FinalAction, OrbitalResult, OutputKind, TurnReport
from tercel.guards._verdict import Annotations
from tercel.messages import ToolCall
from tercel.tools import jsonable
from tercel.tracing import Span

Phase = Literal["started", "checking", "open", "settled", "closed"]

_FORMAT_VERSION = 1


def new_id() -> str:
    return secrets.token_hex(16)


@dataclass
class Attempt:
    draft: str
    results: list[OrbitalResult] = field(default_factory=list)
    decision: OutputKind | None = None


@dataclass(eq=False)
class TurnState:
    """A connector passes this back to the engine, and reads what has no underscore.

    Attributes:
        guidance: all that the turn's next model call should be given.
        report: set once the turn has ended.
    """

    turn_id: str
    conversation_id: str
    guidance: tuple[str, ...] = ()
    report: TurnReport | None = None
    _span: Span = field(default_factory=Span)
    _phase: Phase = "started"
    _started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    _started: float = field(default_factory=time.perf_counter)
    _message: str | None = None
    _reply: str | None = None
    _action: FinalAction | None = None
    _is_refusing: bool = False
    _is_tainted: bool = False
    _retries: int = 0
    _annotations: dict[str, Annotations] = field(default_factory=dict)
    _input: list[OrbitalResult] = field(default_factory=list)
    _attempts: list[Attempt] = field(default_factory=list)
    _checks: list[OrbitalResult] = field(default_factory=list)
    _done: list[ToolCall] = field(default_factory=list)
    # All of these are keyed by a call's id.
    _calls: dict[str, ToolCall] = field(default_factory=dict)
    _call_annotations: dict[str, dict[str, Annotations]] = field(default_factory=dict)
    _asked: dict[str, ToolCall] = field(default_factory=dict)
    _answers: dict[str, bool] = field(default_factory=dict)
    _vetoed: set[str] = field(default_factory=set)

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for a person's answer."""
        return tuple(call for key, call in self._asked.items() if key not in self._answers)

    def save(self) -> dict[str, Any]:
        """What `Engine.resume_turn` needs after a pause, as plain JSON."""
        return {
            "version": _FORMAT_VERSION,
            "turn_id": self.turn_id,
            "conversation_id": self.conversation_id,
            "guidance": list(self.guidance),
            "annotations": jsonable(self._annotations),
            "tainted": self._is_tainted,
            "done": [write_call(call) for call in self._done],
            "calls": [write_call(call) for call in self._calls.values()],
            "asked": [write_call(call) for call in self._asked.values()],
            "answers": dict(self._answers),
        }

    def _expect(self, step: str, *phases: Phase) -> None:
        if self._phase not in phases:
            raise RuntimeError(f"{step} was called out of order: the turn is {self._phase}.")


def load_turn(saved: Mapping[str, Any]) -> TurnState:
    try:
        if saved["version"] != _FORMAT_VERSION:
            raise TercelConfigError(
                f"the paused turn is in format {saved['version']!r}.", hint="upgrade tercel."
            )
        return TurnState(
            str(saved["turn_id"]),
            str(saved["conversation_id"]),
            tuple(map(str, saved["guidance"])),
            _annotations=dict(saved["annotations"]),
            _is_tainted=bool(saved["tainted"]),
            _done=list(map(read_call, saved["done"])),
            _calls={call.id: call for call in map(read_call, saved["calls"])},
            _asked={call.id: call for call in map(read_call, saved["asked"])},
            _answers={key: answer is True for key, answer in dict(saved["answers"]).items()},
        )
    except TercelConfigError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise TercelConfigError(f"the paused turn is damaged: {error!r}.") from error


def write_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "arguments": jsonable(call.arguments)}


def read_call(data: Mapping[str, Any]) -> ToolCall:
    return ToolCall(str(data["name"]), dict(data["arguments"]), str(data["id"]))
