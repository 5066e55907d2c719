"""All that uses a private part of the Agent Framework."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any

import agent_framework as af
from agent_framework._middleware import AgentMiddlewarePipeline, ChatMiddlewarePipeline

Next = Callable[[], Awaitable[None]]


def schema_of(tool: af.FunctionTool) -> Any:
    """`parameters()` sorts the arguments by name; a small model does better in their own order."""
    return tool._input_schema


def is_agent(tool: af.FunctionTool) -> bool:
    return getattr(tool, "_wrapped_agent", None) is not None


def drop_raw_result(context: af.FunctionInvocationContext) -> None:
    """An MCP tool leaves a copy of its whole result here, for the history to store."""
    context.metadata.pop("_function_result_carrier", None)


async def call_inside(context: af.AgentContext | af.ChatContext, call_next: Next) -> Any:
    """Run the rest of the pipeline, and return its result with its stream hooks attached.

    The framework attaches all hooks when the outermost middleware returns, so those of inner
    middleware would change text after the guards had passed it. A pipeline of our own attaches
    them inside, and `context` is left as it was, ready for another attempt.
    """
    before = {
        name: copy(value) if isinstance(value, list) else value
        for name, value in vars(context).items()
        if name.lstrip("_").startswith("stream_") or name in ("options", "result")
    }

    async def rest(*_: Any) -> None:
        await call_next()

    is_run = isinstance(context, af.AgentContext)
    pipeline: Any = AgentMiddlewarePipeline(rest) if is_run else ChatMiddlewarePipeline(rest)
    try:
        context.result = None
        return await pipeline.execute(context, final_handler=rest)
    finally:
        vars(context).update(before)
