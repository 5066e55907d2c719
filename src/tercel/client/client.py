"""The two clients. Their methods are the flows of `_routes.py`, so they cannot drift apart."""

from __future__ import annotations

from typing import Self

from tercel.client import _memory_routes as memory
from tercel.client import _routes as routes
from tercel.client._flow import awaiting, blocking
from tercel.client.streaming import awaiting_stream, blocking_stream

__all__ = ["AsyncHawkClient", "HawkClient"]


class HawkClient(routes.BaseClient):
    """A client for a daemon that speaks the Hawk protocol. Threads can share one."""

    _is_async = False

    health = blocking(routes.health)
    ready = blocking(routes.ready)
    chat = blocking(routes.chat)
    chat_stream = blocking_stream(routes.chat_stream)
    chat_with_tools = blocking(routes.chat_with_tools)
    cancel = blocking(routes.cancel)
    approvals = blocking(routes.approvals)
    answer_approval = blocking(routes.answer_approval)
    answer_approval_stream = blocking_stream(routes.answer_approval_stream)
    sessions = blocking(routes.sessions)
    create_session = blocking(routes.create_session)
    session = blocking(routes.session)
    messages = blocking(routes.messages)
    delete_session = blocking(routes.delete_session)
    stats = blocking(routes.stats)
    metrics = blocking(routes.metrics)
    remember = blocking(memory.remember)
    recall = blocking(memory.recall)
    link = blocking(memory.link)
    unlink = blocking(memory.unlink)
    subgraph = blocking(memory.subgraph)
    forget = blocking(memory.forget)
    browse = blocking(memory.browse)
    close = blocking(routes.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncHawkClient(routes.BaseClient):
    """`HawkClient` for asyncio. The tasks of one event loop can share one."""

    _is_async = True

    health = awaiting(routes.health)
    ready = awaiting(routes.ready)
    chat = awaiting(routes.chat)
    chat_stream = awaiting_stream(routes.chat_stream)
    chat_with_tools = awaiting(routes.chat_with_tools)
    cancel = awaiting(routes.cancel)
    approvals = awaiting(routes.approvals)
    answer_approval = awaiting(routes.answer_approval)
    answer_approval_stream = awaiting_stream(routes.answer_approval_stream)
    sessions = awaiting(routes.sessions)
    create_session = awaiting(routes.create_session)
    session = awaiting(routes.session)
    messages = awaiting(routes.messages)
    delete_session = awaiting(routes.delete_session)
    stats = awaiting(routes.stats)
    metrics = awaiting(routes.metrics)
    remember = awaiting(memory.remember)
    recall = awaiting(memory.recall)
    link = awaiting(memory.link)
    unlink = awaiting(memory.unlink)
    subgraph = awaiting(memory.subgraph)
    forget = awaiting(memory.forget)
    browse = awaiting(memory.browse)
    close = aclose = awaiting(routes.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
