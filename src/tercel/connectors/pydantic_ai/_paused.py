"""A paused turn, kept in the metadata of the response whose calls wait. No model reads that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from tercel.connectors.pydantic_ai._messages import tail_start, user_prompts
from tercel.errors import TercelConfigError
from tercel.guards._turn import read_call, write_call
from tercel.messages import ToolCall

_KEY = "tercel"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Paused:
    """`turn` is what `TurnState.save` gave, and `proposed` the calls as the model made them."""

    turn: dict[str, Any]
    proposed: list[ToolCall]


def write_paused(response: ModelResponse, history: Sequence[ModelMessage], paused: Paused) -> None:
    response.metadata = (response.metadata or {}) | {
        _KEY: {
            "version": _FORMAT_VERSION,
            "turn": paused.turn,
            "proposed": [write_call(call) for call in paused.proposed],
            # Tools can add these, and they must not be taken for a new message of the user.
            "prompts": len(user_prompts(history[tail_start(history) :])),
        }
    }


def read_paused(history: Sequence[ModelMessage]) -> Paused | None:
    """The turn that `history` ends on, unless the user has spoken since."""
    start = tail_start(history)
    if not start or (saved := (history[start - 1].metadata or {}).get(_KEY)) is None:
        return None
    try:
        if (version := saved["version"]) == _FORMAT_VERSION:
            paused = Paused(dict(saved["turn"]), [read_call(call) for call in saved["proposed"]])
            return None if len(user_prompts(history[start:])) > saved["prompts"] else paused
    except (LookupError, TypeError, ValueError) as error:
        raise TercelConfigError(f"the paused turn is damaged: {error!r}.") from error
    raise TercelConfigError(f"the paused turn is in format {version!r}.", hint="upgrade tercel.")


def without_paused(history: Sequence[ModelMessage]) -> list[ModelMessage]:
    """`history` with a copy of the waiting response, so that the caller's own stays as it is."""
    messages, index = list(history), tail_start(history) - 1
    rest = {key: value for key, value in (messages[index].metadata or {}).items() if key != _KEY}
    messages[index] = replace(messages[index], metadata=rest or None)
    return messages
