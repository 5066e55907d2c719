"""What a run returns, and the events on the way there."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tercel.errors import ErrorInfo
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import Explanation
from tercel.tools import jsonable

Status = Literal["tool", "final", "clarify", "approval", "blocked", "error"]


@dataclass(frozen=True)
class AgentResult:
    """The outcome of a run.

    Attributes:
        status: `tool` if the run ended on calls, `final` on an answer, `clarify` on a question.
        text: what a person should read: the answer, the question, or the last calls' results.
        calls: every call that was run, with its `result` or `error`.
        error: why the status is `error`.
        confidence: that of the run's least sure decision, or `None` where nothing tells.
        messages: the history and this turn; pass it as `history` to go on.
        explanations: how each of the run's decisions came about.
        replies: each raw reply of the model.
    """

    status: Status
    text: str = ""
    calls: list[CallResult] = field(default_factory=list)
    error: ErrorInfo | None = None
    confidence: float | None = None
    usage: Usage = field(default_factory=Usage)
    messages: list[Message] = field(default_factory=list)
    explanations: list[Explanation] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        return {
            "status": self.status,
            "text": self.text,
            "calls": [
                {
                    "id": call.id,
                    "name": call.name,
                    "arguments": call.arguments,
                    "result": jsonable(call.result),
                    "error": call.error and asdict(call.error),
                    "latency_ms": call.latency_ms,
                }
                for call in self.calls
            ],
            "error": self.error and asdict(self.error),
            "confidence": self.confidence,
            "usage": asdict(self.usage),
            "messages": [message.to_dict() for message in self.messages],
            "explanations": [asdict(explanation) for explanation in self.explanations],
            "replies": self.replies,
        }


@dataclass(frozen=True)
class CallStarted:
    """A call is about to run. Leaving the stream here keeps it from running."""

    call: ToolCall


@dataclass(frozen=True)
class CallFinished:
    call: CallResult


@dataclass(frozen=True)
class RunFinished:
    """The last event of every run."""

    result: AgentResult


AgentEvent = TextDelta | CallStarted | CallFinished | RunFinished
