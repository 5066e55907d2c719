"""One conversation with a daemon: the same settings for each turn, and its session remembered."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from tercel._settings import require_count, require_type
from tercel.client import _client as routes
from tercel.client._client import AsyncHawkClient, HawkClient
from tercel.client._connection import Call
from tercel.client._flow import Flow, awaiting, blocking
from tercel.client._requests import (
    approval_call,
    chat_call,
    chat_request,
    require_id,
    require_label,
)
from tercel.client._stream import Stream, awaiting_stream, blocking_stream
from tercel.client._tool_loop import DEFAULT_MAX_ROUNDS, ToolLoop, runnable
from tercel.errors import TercelConfigError
from tercel.tools import ToolLike
from tercel.wire.hawk import SCOPE_KEY, ChatRequest, ChatResponse, Message

_PAGE_MESSAGES = 500


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """What an agent keeps from one turn to the next.

    Attributes:
        enabled: `False` gives each turn a session of its own.
        session_id: a session to go on with.
        max_messages: how many of the latest messages `history` returns.
        scope: the scope of the daemon's memory, such as a user's id, for each session that the
            agent starts. One that it goes on with keeps the scope that it was started in.
    """

    enabled: bool = True
    session_id: str | None = None
    max_messages: int | None = None
    scope: str | None = None

    def __post_init__(self) -> None:
        require_label("scope", self.scope)
        if self.session_id is not None:
            require_id("session_id", self.session_id)
            if not self.enabled:
                raise TercelConfigError("a session_id is of no use when memory is not enabled.")
        if self.max_messages is not None:
            require_count("max_messages", self.max_messages)


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The settings of every turn. Those left at `None` are the daemon's to choose.

    Attributes:
        tools: functions that run in this process.
        context: the values of their `Injected` parameters.
        max_rounds: the most replies to take in a turn, 10 if not set; also sent as `max_turns`.
    """

    model: str | None = None
    system_prompt: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    tool_choice: str | None = None
    autonomy: str | None = None
    tools: Sequence[ToolLike] = ()
    context: Mapping[str, Any] | None = field(default=None, repr=False)
    max_rounds: int | None = None
    memory: MemoryConfig | None = None


class _Conversation:
    _client_type: ClassVar[type[routes.BaseClient]]

    def __init__(
        self,
        client: HawkClient | AsyncHawkClient,
        config: AgentConfig | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are fields of `AgentConfig`, and win over those of `config`."""
        if not isinstance(client, self._client_type):
            raise TercelConfigError(
                f"{type(self).__name__} cannot use a {type(client).__name__}.",
                hint="RemoteAgent takes a HawkClient, and AsyncRemoteAgent an AsyncHawkClient.",
            )
        require_type("config", config, AgentConfig | None, "an AgentConfig")
        self.config = config = replace(config or AgentConfig(), **settings)
        require_type("memory", config.memory, MemoryConfig | None, "a MemoryConfig")
        if config.max_rounds is not None:
            require_count("max_rounds", config.max_rounds)
        self._client: routes.BaseClient = client
        self._memory = config.memory or MemoryConfig()
        self._tools = runnable(config.tools, config.context)
        names = ("model", "system_prompt", "temperature", "top_p", "tool_choice", "autonomy")
        options = {name: getattr(config, name) for name in names}
        self._settings = chat_request("", options | {"max_turns": config.max_rounds})
        self._session_id = self._memory.session_id
        self._approval_id: str | None = None

    @property
    def session_id(self) -> str | None:
        """The session of the latest turn."""
        return self._session_id

    def reset(self) -> None:
        """Start a new conversation. The old one stays in the daemon."""
        self._session_id = self._approval_id = None

    def _begin(self, message: str) -> Flow[tuple[ChatRequest, ToolLoop | None]]:
        require_type("message", message, str, "text")
        session_id = self._session_id if self._memory.enabled else None
        if session_id is None and self._memory.scope is not None:
            metadata = {SCOPE_KEY: self._memory.scope}
            session = yield from routes.create_session(self._client, metadata=metadata)
            session_id = self._session_id = session.id
        return self._request(message, session_id)

    def _request(self, message: str, session_id: str | None) -> tuple[ChatRequest, ToolLoop | None]:
        request = self._settings.model_copy(update={"prompt": message, "session_id": session_id})
        if not self._tools:
            return request, None
        loop = ToolLoop(
            self._client._connection,
            request,
            self._tools,
            max_rounds=self.config.max_rounds or DEFAULT_MAX_ROUNDS,
            context=self.config.context,
        )
        return loop.request, loop

    def _turn(self, call: Call, loop: ToolLoop | None) -> Flow[ChatResponse]:
        reply = yield from self._client._chat(call)
        self._remember(reply)  # At once, since a later round may fail.
        if loop:
            reply = yield from loop.finish(reply)
            self._remember(reply)
        return reply

    def _remember(self, reply: ChatResponse) -> None:
        self._session_id = reply.session_id or self._session_id
        self._approval_id = reply.approval_id


def chat(self: _Conversation, message: str) -> Flow[ChatResponse]:
    """Take the next turn, and run the agent's tools as the model asks for them."""
    request, loop = yield from self._begin(message)
    return (yield from self._turn(chat_call(request), loop))


def chat_stream(self: _Conversation, message: str) -> Flow[Stream]:
    """Take the next turn as one stream. The agent's tools run while it is being read."""
    request, loop = yield from self._begin(message)
    stream = yield from self._client._stream(chat_call(request, stream=True), loop)
    self._remember(ChatResponse(session_id=stream.session_id))
    stream.on_done = self._remember
    return stream


def resume(self: _Conversation, approved: bool | Iterable[str]) -> Flow[ChatResponse]:
    """Answer the approval that the latest turn waits for, and finish that turn."""
    if self._approval_id is None:
        raise TercelConfigError(
            "the latest turn does not wait for approval.",
            hint="client.approvals() lists the turns that do.",
        )
    _, loop = self._request("", self._session_id if self._memory.enabled else None)
    return self._turn(approval_call(self._approval_id, approved, None), loop)


def history(self: _Conversation) -> Flow[list[Message]]:
    """Fetch the session's messages, oldest first."""
    found: list[Message] = []
    offset, most = 0, self._memory.max_messages
    while self._session_id:
        page = yield from routes.messages(self._client, self._session_id, offset, _PAGE_MESSAGES)
        found += page.data
        if not (page.has_more and page.data):
            break
        offset = max(offset + len(page.data), page.total - most if most else 0)
    return found[-most:] if most else found


class RemoteAgent(_Conversation):
    """One conversation through a `HawkClient`, one turn at a time."""

    _client_type = HawkClient

    chat = blocking(chat)
    chat_stream = blocking_stream(chat_stream)
    resume = blocking(resume)
    history = blocking(history)


class AsyncRemoteAgent(_Conversation):
    """`RemoteAgent` for an `AsyncHawkClient`."""

    _client_type = AsyncHawkClient

    chat = awaiting(chat)
    chat_stream = awaiting_stream(chat_stream)
    resume = awaiting(resume)
    history = awaiting(history)
