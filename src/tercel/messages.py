"""The vocabulary that the router, the agent and the backends share."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, get_args

from tercel.errors import ErrorInfo, TercelConfigError

__all__ = ["CallResult", "Message", "TextDelta", "ToolCall", "Usage"]

Role = Literal["system", "user", "assistant", "tool"]


def well_formed(text: str) -> str:
    """`text` with its lone surrogates replaced, since UTF-8 and tokenizers reject them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class ToolCall:
    """A tool's name and its arguments, as plain JSON values."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=new_call_id)


@dataclass(frozen=True, kw_only=True)
class CallResult(ToolCall):
    """A call that was run: `result` is what the function returned, unless there is an `error`."""

    result: Any = None
    error: ErrorInfo | None = None
    latency_ms: float = 0.0


@dataclass(frozen=True)
class TextDelta:
    """The next piece of an answer."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a decision or a run cost. `prompt_tokens` includes the `cached_tokens`."""

    model_calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    latency_ms: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            **{f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        )


@dataclass(frozen=True)
class Message:
    """One entry of a conversation.

    An assistant's message may hold `calls`; a tool's message names the one it answers in `call_id`.
    `untrusted` marks text from outside, after which a call with side effects needs approval.
    An assistant's question holds in `pending` the calls that a yes would make.
    """

    role: Role
    content: str = ""
    _: KW_ONLY
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    untrusted: bool = False
    pending: tuple[ToolCall, ...] = ()

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise TercelConfigError(
                f"a message has the role {self.role!r}.",
                hint=f"use one of {', '.join(get_args(Role))}.",
            )
        if not isinstance(self.content, str):
            raise TercelConfigError(
                f"a message's content must be text, not {type(self.content).__name__}."
            )
        object.__setattr__(self, "calls", _check_calls(self.calls))
        object.__setattr__(self, "pending", _check_calls(self.pending))
        if self.calls and self.role != "assistant":
            raise TercelConfigError(f"only the assistant makes calls, not the role {self.role!r}.")

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Message:
        """Read a message in OpenAI's chat format."""
        role: Any = data.get("role")
        calls, pending = data.get("tool_calls") or (), data.get("pending")
        if not isinstance(calls, list | tuple):
            raise TercelConfigError(f"tool_calls must be a list, not {type(calls).__name__}.")
        return cls(
            "system" if role == "developer" else role,
            _read_content(data.get("content")),
            calls=tuple(map(_read_call, calls)),
            call_id=_read_id(data.get("tool_call_id")),
            untrusted=bool(data.get("untrusted")),
            pending=tuple(map(_read_call, pending)) if isinstance(pending, list) else (),
        )

    def to_dict(self) -> dict[str, Any]:
        """Write the message in OpenAI's chat format, plus any `untrusted` and `pending`."""
        data: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.calls:
            data["tool_calls"] = [_write_call(call) for call in self.calls]
        if self.call_id:
            data["tool_call_id"] = self.call_id
        if self.untrusted:
            data["untrusted"] = True
        if self.pending:
            data["pending"] = [_write_call(call) for call in self.pending]
        return data


MessageLike = Message | Mapping[str, Any]


def as_messages(items: Iterable[MessageLike]) -> list[Message]:
    """Read a conversation. A result with no id answers the earliest call still unanswered."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TercelConfigError(f"expected a list of messages, not {type(items).__name__}.")
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, item in enumerate(items):
        if not isinstance(item, Message | Mapping):
            raise TercelConfigError(
                f"message {index} is a {type(item).__name__}.",
                hint='pass a Message, or a dict such as {"role": "user", "content": "Hi"}.',
            )
        message = item if isinstance(item, Message) else Message.from_dict(item)
        if message.role == "assistant":
            unanswered = [call.id for call in message.calls]
        elif message.call_id in unanswered:
            unanswered.remove(message.call_id)
        elif message.role == "tool" and not message.call_id and unanswered:
            message = replace(message, call_id=unanswered.pop(0))
        messages.append(message)
    return messages


def _check_calls(calls: object) -> tuple[ToolCall, ...]:
    if isinstance(calls, Iterable):
        calls = tuple(calls)
        if all(isinstance(call, ToolCall) and isinstance(call.arguments, dict) for call in calls):
            return calls
    raise TercelConfigError(
        "a message's calls must be a list of ToolCall, each with a dict of arguments.",
        hint="Message.from_dict reads OpenAI's format.",
    )


def _read_id(value: object) -> str | None:
    return None if value is None else str(value) or None


def _read_content(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise TercelConfigError(f"a message has a part of type {kind!r}; only text is read.")
    return "\n".join(part["text"] for part in content)


def _read_call(data: Any) -> ToolCall:
    function = data.get("function", data) if isinstance(data, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TercelConfigError("a tool call in the history has no name.")
    arguments = function.get("arguments")
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}")
        if not isinstance(arguments, Mapping | None):
            raise ValueError(type(arguments).__name__)
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(
            f'the arguments of "{function["name"]}" in the history are not a JSON object.'
        ) from error
    call_id = _read_id(data.get("id")) or new_call_id()
    return ToolCall(function["name"], dict(arguments or {}), call_id)


def _write_call(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
