"""What outlasts a run, kept in the metadata of its responses. No model reads that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from tercel.connectors._shared import read_call, read_saved, write_call
from tercel.connectors.pydantic_ai._messages import tail_start, user_prompts
from tercel.messages import ToolCall

_KEY = "tercel"
_TAINT_KEY = "tercel_untrusted"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Paused:
    """What a step needs in order to go on.

    Attributes:
        turn: from `TurnState.save`.
        proposed: the calls as the model made them.
        schemas: their tools' parameters. A resumed run checks its calls before it has its tools.
    """

    turn: dict[str, Any]
    proposed: list[ToolCall]
    schemas: dict[str, Any]


def write_paused(response: ModelResponse, history: Sequence[ModelMessage], paused: Paused) -> None:
    response.metadata = (response.metadata or {}) | {
        _KEY: {
            "version": _FORMAT_VERSION,
            "turn": paused.turn,
            "proposed": [write_call(call) for call in paused.proposed],
            "schemas": paused.schemas,
            # Tools can add these, and they must not be taken for a new message of the user.
            "prompts": len(user_prompts(history[tail_start(history) :])),
        }
    }


def read_paused(history: Sequence[ModelMessage]) -> Paused | None:
    """The turn that `history` ends on, unless the user has spoken since."""
    start = tail_start(history)
    if not start or (saved := (history[start - 1].metadata or {}).get(_KEY)) is None:
        return None

    def read(saved: Any) -> Paused | None:
        calls = [read_call(call) for call in saved["proposed"]]
        schemas = {call.name: dict(saved["schemas"][call.name]) for call in calls}
        paused = Paused(dict(saved["turn"]), calls, schemas)
        return None if len(user_prompts(history[start:])) > saved["prompts"] else paused

    return read_saved("the paused run", saved, _FORMAT_VERSION, read)


def without_paused(history: Sequence[ModelMessage]) -> list[ModelMessage]:
    """`history` with a copy of the waiting response, so that the caller's own stays as it is."""
    messages, index = list(history), tail_start(history) - 1
    rest = {key: value for key, value in (messages[index].metadata or {}).items() if key != _KEY}
    messages[index] = replace(messages[index], metadata=rest or None)
    return messages


def with_taint(response: ModelResponse) -> ModelResponse:
    """Every response after an untrusted result says so, since a processor may drop that result."""
    return replace(response, metadata=(response.metadata or {}) | {_TAINT_KEY: True})


def has_taint(history: Sequence[ModelMessage]) -> bool:
    return any((message.metadata or {}).get(_TAINT_KEY) for message in history)
