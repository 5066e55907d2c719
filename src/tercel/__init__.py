"""Make a small local model call your Python functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr

if TYPE_CHECKING:
    from tercel._settings import Limits
    from tercel.agent import Agent, AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished
    from tercel.errors import (
        BackendError,
        CallError,
        ErrorInfo,
        MissingAnnotationsError,
        MissingExtraError,
        ModelLoadError,
        NotFoundError,
        StorageError,
        TercelConfigError,
        TercelError,
        ToolDefinitionError,
    )
    from tercel.guards import Atom, Engine, Knowledge, Orbital, OrbitalContext, Verdict, orbital
    from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
    from tercel.routing import Decision, Explanation, Router
    from tercel.tools import Injected, Tool, tiny_tool, tool

__version__ = "0.1.0"

__all__ = [
    "Agent",
    "AgentEvent",
    "AgentResult",
    "Atom",
    "BackendError",
    "CallError",
    "CallFinished",
    "CallResult",
    "CallStarted",
    "Decision",
    "Engine",
    "ErrorInfo",
    "Explanation",
    "Injected",
    "Knowledge",
    "Limits",
    "Message",
    "MissingAnnotationsError",
    "MissingExtraError",
    "ModelLoadError",
    "NotFoundError",
    "Orbital",
    "OrbitalContext",
    "Router",
    "RunFinished",
    "StorageError",
    "TercelConfigError",
    "TercelError",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolDefinitionError",
    "Usage",
    "Verdict",
    "orbital",
    "tiny_tool",
    "tool",
]

_HOMES = {
    "_settings": ("Limits",),
    "agent": ("Agent", "AgentEvent", "AgentResult", "CallFinished", "CallStarted", "RunFinished"),
    "backends": (),
    "client": (),
    "connectors": (),
    "daemon": (),
    "errors": (
        "BackendError",
        "CallError",
        "ErrorInfo",
        "MissingAnnotationsError",
        "MissingExtraError",
        "ModelLoadError",
        "NotFoundError",
        "StorageError",
        "TercelConfigError",
        "TercelError",
        "ToolDefinitionError",
    ),
    "evals": (),
    "guards": ("Atom", "Engine", "Knowledge", "Orbital", "OrbitalContext", "Verdict", "orbital"),
    "mcp": (),
    "memory": (),
    "messages": ("CallResult", "Message", "TextDelta", "ToolCall", "Usage"),
    "models": (),
    "routing": ("Decision", "Explanation", "Router"),
    "testing": (),
    "tools": ("Injected", "Tool", "tiny_tool", "tool"),
    "workflow": (),
}

if not TYPE_CHECKING:
    __getattr__ = lazy_getattr(
        __name__, {name: home for home, names in _HOMES.items() for name in (home, *names)}
    )

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
