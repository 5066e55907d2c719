"""A case: a request, the tools on offer, and what should come of it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

from tercel._settings import require_count
from tercel.messages import Message, ToolCall
from tercel.tools import Tool

Verdict = Literal["right", "wrong_call", "refusal", "error", "not_done"]


class Label(Protocol):
    """What counts as right for one case."""

    @property
    def calls(self) -> Sequence[Mapping[str, Any]]:
        """The expected calls as JSON, each with `name` and `arguments`. Empty if none may be."""

    def fault(self, calls: Sequence[ToolCall]) -> str | None:
        """Why one or more `calls` are wrong, or `None` if they are right."""


@dataclass(frozen=True)
class Case:
    """One request to evaluate. `messages` ends with the request itself."""

    id: str
    messages: tuple[Message, ...]
    tools: Sequence[Tool] = field(repr=False)
    label: Label = field(repr=False)
    _: KW_ONLY
    tags: tuple[str, ...] = ()

    @property
    def query(self) -> str:
        return self.messages[-1].content

    @property
    def needs_call(self) -> bool:
        return bool(self.label.calls)

    @property
    def key(self) -> str:
        """A digest of the conversation and the label. It outlives a new id and reworded tools."""
        said = [
            (message.role, message.content, [(call.name, call.arguments) for call in message.calls])
            for message in self.messages
        ]
        return digest([said, list(self.label.calls)])

    def fault(self, calls: Iterable[ToolCall]) -> str | None:
        """Why `calls` are wrong, or `None` if they are right."""
        made = tuple(calls)
        if not made:
            return "no call was made" if self.needs_call else None
        return self.label.fault(made) if self.needs_call else "no call may be made"

    def verdict(self, calls: Iterable[ToolCall]) -> Verdict:
        """`right`, `wrong_call`, or `refusal` if a call was needed and none was made."""
        made = tuple(calls)
        if self.is_right(made):
            return "right"
        return "wrong_call" if made else "refusal"

    def is_right(self, calls: Iterable[ToolCall]) -> bool:
        return not self.fault(calls)


def digest(value: object) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sample(cases: Iterable[Case], size: int | None, *, seed: int = 0) -> list[Case]:
    """Draw `size` cases, or all for `None`, in an order that depends only on `seed` and their ids.

    A smaller sample is the start of a larger one, so a run can be extended, and one that was cut
    short is still a fair sample.
    """
    if size is not None:
        require_count("size", size)
    return sorted(cases, key=lambda case: digest([seed, case.id]))[:size]


def wrong_names(expected: Sequence[str], calls: Sequence[ToolCall]) -> str | None:
    """The fault, if `calls` are not to the `expected` tools, once each."""
    made = [call.name for call in calls]
    if sorted(made) == sorted(expected):
        return None
    return f"called {', '.join(made)} in place of {', '.join(expected)}"
