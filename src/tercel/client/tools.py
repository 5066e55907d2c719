"""Tools that run in the client's process. They are the same tools that an `Agent` takes."""

from __future__ import annotations

from collections.abc import Coroutine, Iterable
from typing import Any, overload

from tercel.client._tool_loop import DEFAULT_MAX_ROUNDS
from tercel.client.client import AsyncHawkClient, HawkClient
from tercel.tools import Tool, ToolLike, tool
from tercel.wire._hawk import ChatRequest, ChatResponse

__all__ = ["Tool", "chat_with_tools", "tool"]

_Prompt = str | ChatRequest | ChatResponse


@overload
def chat_with_tools(
    client: HawkClient,
    prompt: _Prompt,
    tools: Iterable[ToolLike],
    max_rounds: int = ...,
    **options: Any,
) -> ChatResponse: ...
@overload
def chat_with_tools(
    client: AsyncHawkClient,
    prompt: _Prompt,
    tools: Iterable[ToolLike],
    max_rounds: int = ...,
    **options: Any,
) -> Coroutine[Any, Any, ChatResponse]: ...
def chat_with_tools(
    client: HawkClient | AsyncHawkClient,
    prompt: _Prompt,
    tools: Iterable[ToolLike],
    max_rounds: int = DEFAULT_MAX_ROUNDS,
    **options: Any,
) -> ChatResponse | Coroutine[Any, Any, ChatResponse]:
    """`client.chat_with_tools(...)`, as a function. Await it if the client is async."""
    return client.chat_with_tools(prompt, tools, max_rounds, **options)
