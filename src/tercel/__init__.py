"""Make a small local model call your Python functions."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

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
    "Orbital",
    "OrbitalContext",
    "Router",
    "RunFinished",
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

# Each name is imported on first use, so a program pays only for the parts that it touches.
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
        "TercelConfigError",
        "TercelError",
        "ToolDefinitionError",
    ),
    "guards": ("Atom", "Engine", "Knowledge", "Orbital", "OrbitalContext", "Verdict", "orbital"),
    "memory": (),
    "messages": ("CallResult", "Message", "TextDelta", "ToolCall", "Usage"),
    "models": (),
    "routing": ("Decision", "Explanation", "Router"),
    "testing": (),
    "tools": ("Injected", "Tool", "tiny_tool", "tool"),
    "workflow": (),
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name == home or name in names:
                module = import_module(f"{__name__}.{home}")
                globals()[name] = module if name == home else getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
