"""A conversation in its three forms: the agent's, the stored one and the wire's.

A stored message has `role` and `content`, and where they apply `calls`, `call_id`, `is_error` and
`untrusted`. The assistant's last one in a turn has the turn's `outcome`. If the model did not end
the turn in words, that one is a `note` for people: the results, or the request for approval.
A long note has only its start as its `content`, and the whole in its `outcome`. A prompt is
`dropped` if its turn ended before anything came of it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tercel._settings import Limits
from tercel.agent import Window
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import Data, check_count
from tercel.guards import read_call, write_call
from tercel.messages import Message, ToolCall, as_messages
from tercel.routing import check_size
from tercel.storage import Session
from tercel.wire import hawk as wire

MAX_MESSAGES = 2048
"""An orbital may read all that came before each message, on the loop that all guards share."""

_RECENT_MESSAGES = 96
_NO_RESULT = "error: the client sent no result for this call."


def to_stored(message: Message, failed: Collection[str]) -> Data:
    """`failed` are the ids of the calls that have no result."""
    extras = {
        "calls": [write_call(call) for call in message.calls],
        "call_id": message.call_id,
        "is_error": message.call_id in failed,
        "untrusted": message.untrusted,
        "pending": [write_call(call) for call in message.pending],
    }
    present = {name: value for name, value in extras.items() if value}
    return {"role": message.role, "content": message.content, **present}


def from_stored(data: Data) -> Message:
    return Message(
        data["role"],
        data["content"],
        calls=tuple(map(read_call, data.get("calls", ()))),
        call_id=data.get("call_id"),
        untrusted=data.get("untrusted", False),
        pending=tuple(map(read_call, data.get("pending", ()))),
    )


@dataclass
class SessionWindow(Window):
    """A session's history, as far back as a turn needs it, and what the model is shown of that.

    Attributes:
        history: what was read, which ends at the stored position `end`.
        positions, withheld: by the identity of each message, its stored position, and whether its
            turn is kept from the model: it told a fact that is forgotten, or was dropped.
    """

    history: list[Message] = field(default_factory=list)
    end: int = 0
    positions: dict[int, int] = field(default_factory=dict)
    withheld: set[int] = field(default_factory=set)

    @classmethod
    def read(cls, daemon: Daemon, session: Session, end: int, *, whole: bool) -> SessionWindow:
        """The history before the position `end`. Only if `whole` does its cost grow with it."""
        about, window = session.about, cls(end=end)
        first = min(about.get("trimmed", 0), end) if about.get("model") == daemon.model else 0
        if end - first > 2 * _RECENT_MESSAGES:  # In steps, so that prompts keep their start.
            first = end - _RECENT_MESSAGES
        offset = 0 if whole else max(min(first, end - _RECENT_MESSAGES), 0)
        stored, withheld = daemon.sessions.history(session.id, offset, end)
        is_shown = is_withheld = False
        for position, message in _as_history(stored, offset):
            if message.role == "user":
                is_shown = position >= first
                is_withheld = position in withheld or "dropped" in stored[position - offset]
            window.history.append(message)
            window.start += not is_shown
            window.positions[id(message)] = position
            if is_withheld:
                window.withheld.add(id(message))
        return window

    def close_calls(self) -> list[Message]:
        """Add and return results for the calls that a client never answered."""
        closing = [Message("tool", _NO_RESULT, call_id=one.id) for one in unanswered(self.history)]
        if self.start == len(self.history):
            self.start += len(closing)
        if closing and id(self.history[-1]) in self.withheld:
            self.withheld.update(map(id, closing))
        self.history += closing
        self.end += len(closing)
        return closing

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        return [one for one in super().shown(messages) if id(one) not in self.withheld]

    def shrink(self, messages: Sequence[Message]) -> bool:
        """A request that outweighs the history drops all of it: halving would seldom be enough."""
        last = max(index for index, one in enumerate(messages) if one.role == "user")
        earlier = sum(len(one.content) for one in messages[self.start : last])
        if 0 < earlier < len(messages[last].content):
            self.start = last
            return True
        return super().shrink(messages)

    def trimmed(self, messages: Sequence[Message]) -> int:
        """How many of the stored messages, or else of a client's own, the model was not shown."""
        if not self.history:
            return self.start
        first = messages[self.start] if self.start < len(messages) else None
        return self.positions.get(id(first), self.end)


def _as_history(stored: Sequence[Data], offset: int) -> Iterator[tuple[int, Message]]:
    """What the agent is given. A note stays only where a request would otherwise look open."""
    roles = ["", *(data["role"] for data in stored), "user"]
    for index, data in enumerate(stored):
        if not data.get("note") or roles[index] == roles[index + 2] == "user":
            yield offset + index, from_stored(data)


def unanswered(messages: Sequence[Message]) -> list[ToolCall]:
    """The calls of the last step that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if message.role != "tool":
            return [call for call in message.calls if call.id not in answered]
        answered.add(message.call_id)
    return []


def to_wire(data: Data) -> Data:
    message = {"role": data["role"], "content": data["content"], **data.get("outcome", {})}
    if "calls" in data:
        message["tool_use"] = data["calls"]
    if data["role"] == "tool":
        result = {
            "tool_use_id": data["call_id"],
            "content": data["content"],
            "is_error": data.get("is_error", False),
        }
        message["tool_results"] = message["tool_result"] = [result]
    return message


def from_wire(messages: Iterable[wire.Message], limits: Limits) -> list[Message]:
    """A client's own history. Nothing vouches for the results in it. Raises `E_LIMIT`."""
    history = []
    for message in messages:
        role: Any = message.role
        results = message.tool_results or ()
        history += [
            Message("tool", r.content, call_id=r.tool_use_id, untrusted=True) for r in results
        ]
        calls = tuple(ToolCall(c.name, c.arguments, c.id) for c in message.tool_use or ())
        if not results or (role != "tool" and (message.content or calls)):
            history.append(Message(role, message.content, calls=calls, untrusted=role == "tool"))
    check_history(history, limits)
    return as_messages(history)


def check_history(messages: Sequence[Message], limits: Limits, name: str = "messages") -> None:
    """Raise `E_LIMIT` for a client's history. Left to the router, it would only be trimmed."""
    check_count(name, messages, "messages and results", MAX_MESSAGES)
    check_count(name, [call for one in messages for call in one.calls], "calls", MAX_MESSAGES)
    check_size(messages, limits)
