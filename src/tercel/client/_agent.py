"""One conversation with a daemon: the same settings for each turn, and its session remembered."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from tercel._settings import require_count, require_type
from tercel.client._client import AsyncHawkClient, HawkClient
from tercel.client._connection import blocking
from tercel.client._replies import Reply
from tercel.client._requests import (
    DEFAULT_MAX_ROUNDS,
    ToolLoop,
    approval_call,
    chat_call,
    chat_request,
    require_id,
    require_label,
)
from tercel.client._stream import OpeningStream, blocking_stream
from tercel.errors import TercelConfigError
from tercel.tools import Registry, ToolLike
from tercel.wire.hawk import SCOPE_KEY, ChatResponse, Message

_PAGE_SIZE = 500
_SENT_AS_THEY_ARE = ("model", "system_prompt", "temperature", "top_p", "tool_choice", "autonomy")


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
    """`session_id` is that of the latest turn."""

    _client_type: ClassVar[type]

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
        self._client: Any = client
        self._memory = config.memory or MemoryConfig()
        self.session_id = self._memory.session_id
        self._approval_id: str | None = None
        self._tools = Registry(config.tools)
        self._rounds("")  # So that a mistake in the settings raises now.

    def reset(self) -> None:
        """Start a new conversation. The old one stays in the daemon."""
        self.session_id = self._approval_id = None

    async def _begin(self, loop: ToolLoop, *, stream: bool = False) -> Reply:
        if loop.request.session_id is None and self._memory.scope is not None:
            metadata = {SCOPE_KEY: self._memory.scope}
            session = await AsyncHawkClient.create_session(self._client, metadata=metadata)
            loop.request.session_id = self.session_id = session.id
        reply: Reply = await self._client._send(chat_call(loop.request, stream=stream))
        self._remember(ChatResponse(session_id=reply.session_id))
        return reply

    def _rounds(self, message: str) -> ToolLoop:
        require_type("message", message, str, "text")
        config, session_id = self.config, self.session_id if self._memory.enabled else None
        rounds = DEFAULT_MAX_ROUNDS if config.max_rounds is None else config.max_rounds
        options = {name: getattr(config, name) for name in _SENT_AS_THEY_ARE}
        options |= {"max_turns": config.max_rounds, "session_id": session_id}
        request, tools = chat_request(message, options), self._tools
        return ToolLoop(
            self._client, request, tools, config.context, rounds, on_reply=self._remember
        )

    def _remember(self, reply: ChatResponse) -> None:
        self.session_id = reply.session_id or self.session_id
        self._approval_id = reply.approval_id


class AsyncRemoteAgent(_Conversation):
    """One conversation through an `AsyncHawkClient`, one turn at a time."""

    _client_type = AsyncHawkClient

    async def chat(self, message: str) -> ChatResponse:
        """Take the next turn, and run the agent's tools as the model asks for them."""
        loop = self._rounds(message)
        return await loop.finish((await self._begin(loop)).chat())

    def chat_stream(self, message: str) -> OpeningStream:
        """Take the next turn as one stream. The agent's tools run while it is being read."""
        loop = self._rounds(message)
        return OpeningStream(lambda: self._begin(loop, stream=True), loop)

    async def resume(self, approved: bool | Iterable[str]) -> ChatResponse:
        """Answer the approval that the latest turn waits for, and finish that turn."""
        if self._approval_id is None:
            raise TercelConfigError(
                "the latest turn does not wait for approval.",
                hint="client.approvals() lists the turns that do.",
            )
        reply = await self._client._send(approval_call(self._approval_id, approved, None))
        return await self._rounds("").finish(reply.chat())

    async def history(self) -> list[Message]:
        """Fetch the session's messages, oldest first."""
        found: list[Message] = []
        offset, most = 0, self._memory.max_messages
        while self.session_id:
            page = await AsyncHawkClient.messages(self._client, self.session_id, offset, _PAGE_SIZE)
            found += page.data
            if not (page.has_more and page.data):
                break
            offset = max(offset + len(page.data), page.total - most if most else 0)
        return found[-most:] if most else found


class RemoteAgent(_Conversation):
    """One conversation through a `HawkClient`, one turn at a time."""

    _client_type = HawkClient

    chat = blocking(AsyncRemoteAgent.chat)
    chat_stream = blocking_stream(AsyncRemoteAgent.chat_stream)
    resume = blocking(AsyncRemoteAgent.resume)
    history = blocking(AsyncRemoteAgent.history)
