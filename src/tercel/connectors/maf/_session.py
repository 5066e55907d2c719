"""What the connector keeps in a session's state. It is plain JSON, and no model reads it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import agent_framework as af

from tercel.connectors._shared import read_saved

_KEY = "tercel"
_FORMAT_VERSION = 1


@dataclass
class Paused:
    """A step that waits for a person.

    Attributes:
        turn: from `TurnState.save`.
        step: the model's calls as it made them, and the reasoning that belongs to them.
        requests: those that the person was shown. Each has the id of its call.
        answers: those given so far, by that id.
    """

    atom: str
    turn: dict[str, Any]
    step: list[af.Content]
    requests: list[af.Content]
    answers: dict[str, bool] = field(default_factory=dict)

    @property
    def unanswered(self) -> list[af.Content]:
        return [request for request in self.requests if request.id not in self.answers]


@dataclass
class SessionState:
    """`is_tainted` outlives the untrusted result, which compaction may turn into a summary."""

    is_tainted: bool = False
    pause: Paused | None = None

    @classmethod
    def load(cls, session: af.AgentSession | None) -> SessionState:
        if session is None or (saved := session.state.get(_KEY)) is None:
            return cls()

        def read(saved: Any) -> SessionState:
            return cls(bool(saved["tainted"]), saved["pause"] and _read(deepcopy(saved["pause"])))

        return read_saved(f'the session\'s state "{_KEY}"', saved, _FORMAT_VERSION, read)

    def save(self, session: af.AgentSession | None) -> None:
        if session is not None:
            session.state[_KEY] = {
                "version": _FORMAT_VERSION,
                "tainted": self.is_tainted,
                "pause": self.pause and deepcopy(_write(self.pause)),
            }


def _write(pause: Paused) -> dict[str, Any]:
    return {
        "atom": pause.atom,
        "turn": pause.turn,
        "step": [content.to_dict() for content in pause.step],
        "requests": [request.to_dict() for request in pause.requests],
        "answers": dict(pause.answers),
    }


def _read(saved: dict[str, Any]) -> Paused:
    return Paused(
        str(saved["atom"]),
        dict(saved["turn"]),
        [af.Content.from_dict(content) for content in saved["step"]],
        [af.Content.from_dict(request) for request in saved["requests"]],
        {key: answer is True for key, answer in saved["answers"].items()},
    )
