"""Make a small local model call your Python functions."""

from tercel._settings import Limits
from tercel.agent import Agent, AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished
from tercel.errors import (
    BackendError,
    CallError,
    ErrorInfo,
    ModelLoadError,
    TercelConfigError,
    TercelError,
    ToolDefinitionError,
)
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import Decision, Router
from tercel.tools import Injected, Tool, tiny_tool, tool

__version__ = "0.1.0"

__all__ = [
    "Agent",
    "AgentEvent",
    "AgentResult",
    "BackendError",
    "CallError",
    "CallFinished",
    "CallResult",
    "CallStarted",
    "Decision",
    "ErrorInfo",
    "Injected",
    "Limits",
    "Message",
    "ModelLoadError",
    "Router",
    "RunFinished",
    "TercelConfigError",
    "TercelError",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolDefinitionError",
    "Usage",
    "tiny_tool",
    "tool",
]
