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

# A name is looked for from the lowest layer up, so that nothing above its own is imported.
_LAYERS = ("errors", "messages", "_settings", "tools", "routing", "guards", "agent")
_PARTS = "backends client connectors daemon evals mcp memory models testing workflow"
_HOMES = {name: name for name in (*_LAYERS, *_PARTS.split())}

if not TYPE_CHECKING:
    _part = lazy_getattr(__name__, _HOMES)

    def __getattr__(name: str) -> object:
        if name not in __all__:
            return _part(name)
        home = next(layer for layer in map(_part, _LAYERS) if hasattr(layer, name))
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
