"""Everything that one decision depends on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tercel._settings import Limits
from tercel.backends import Backend
from tercel.learning import Adviser
from tercel.messages import Message
from tercel.models import Encoder
from tercel.tools import Registry

Choice = Literal["auto", "none", "required"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A router's own settings; see `Router`."""

    backend: Backend
    fallback: Backend | None
    encoder: Encoder
    limits: Limits
    max_repairs: int
    min_confidence: float | None
    grounding: bool
    learned: Adviser | None
    answers: dict[int, Any] = field(default_factory=dict, repr=False)  # To the latest checks.


@dataclass(frozen=True, kw_only=True)
class Job:
    """One request to a router; see `Router.decide`.

    `private` says that the request brought instructions or tools, so its prompt stays off the disk.
    """

    conversation: Sequence[Message]
    registry: Registry
    choice: Choice
    answer: bool
    chain: bool
    private: bool
    max_tokens: int | None = None
