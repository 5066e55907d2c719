"""All that uses a private part of LangChain or LangGraph."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._config import ensure_config as ensure_config
from langgraph._internal._config import patch_configurable as patch_configurable
from langgraph.channels.binop import _get_overwrite
from langgraph.config import get_config
from langgraph.constants import TAG_NOSTREAM
from langgraph.pregel import Pregel

# LangGraph leaves keys with this prefix out of checkpoints' metadata and of its debug streams.
RUN_KEY = "__pregel_tercel_run"

read_overwrite = _get_overwrite


def has_checkpointer(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> bool:
    return graph._resolve_checkpointer(config) is not None


def mute_tool(request: ToolCallRequest) -> None:
    # `ToolNode` gives the tool this very dict, whatever request it is handed.
    request.runtime.config["callbacks"] = []


@contextmanager
def muted(*handlers: BaseCallbackHandler) -> Iterator[None]:
    """Let only `handlers` hear of the enclosed code. Streams and events are fed by callbacks."""
    config = get_config()
    parent = getattr(config.get("callbacks"), "parent_run_id", None)  # A custom event needs one.
    callbacks = CallbackManager(list(handlers), list(handlers), parent)
    token = var_child_runnable_config.set({**config, "callbacks": callbacks})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


class Tap(BaseCallbackHandler):
    """Collects a model's text as it is written, from any thread."""

    run_inline = True

    def __init__(self) -> None:
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def on_llm_new_token(self, token: Any, **details: Any) -> None:
        chunk, tags = details.get("chunk"), details.get("tags") or ()
        if isinstance(chunk, ChatGenerationChunk) and TAG_NOSTREAM not in tags:
            self._loop.call_soon_threadsafe(self.pieces.put_nowait, str(chunk.message.text))

    # A model streams only for a handler that has these two.
    def tap_output_iter(self, run_id: uuid.UUID, output: Iterator[Any]) -> Iterator[Any]:
        return output

    def tap_output_aiter(self, run_id: uuid.UUID, output: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return output
