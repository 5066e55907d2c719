"""A conversation in its three forms: the agent's, the stored one and the wire's.

A stored message has `role` and `content`, and where they apply `calls`, `call_id`, `is_error` and
`untrusted`. The assistant's last one in a turn has the turn's `outcome`. If the model did not end
the turn in words, that one is a `note` for people: the results, or the request for approval.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tercel._settings import Limits
from tercel.daemon._http import Data
from tercel.daemon.turns._options import check_history
from tercel.guards import read_call, write_call
from tercel.messages import Message, ToolCall, as_messages
from tercel.wire import hawk as wire


def to_stored(message: Message, failed: Collection[str]) -> Data:
    """`failed` are the ids of the calls that have no result."""
    extras = {
        "calls": [write_call(call) for call in message.calls],
        "call_id": message.call_id,
        "is_error": message.call_id in failed,
        "untrusted": message.untrusted,
    }
    present = {name: value for name, value in extras.items() if value}
    return {"role": message.role, "content": message.content, **present}


def as_history(stored: Sequence[Data]) -> list[Message]:
    """What the agent is given. A note stays only where a request would otherwise look open."""
    roles = ["", *(data["role"] for data in stored), "user"]
    return [
        Message(
            data["role"],
            data["content"],
            calls=tuple(map(read_call, data.get("calls", ()))),
            call_id=data.get("call_id"),
            untrusted=data.get("untrusted", False),
        )
        for index, data in enumerate(stored)
        if not data.get("note") or roles[index] == roles[index + 2] == "user"
    ]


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
