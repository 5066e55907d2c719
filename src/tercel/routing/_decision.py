"""What the router returns."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from tercel.errors import ErrorInfo
from tercel.messages import ToolCall, Usage
from tercel.routing._explanation import Explanation

CUT_ANSWER = ErrorInfo(
    "E_TRUNCATED",
    "the answer was cut off at the token limit.",
    "raise the backend's max_output_tokens, or ask for less at once.",
)


@dataclass(frozen=True)
class Decision:
    """What to do about a request. Nothing has been run.

    Attributes:
        kind: `calls`; `answer`, when no tool fits; or `clarify`, when `text` is a question.
        calls: validated against their tools, with arguments as plain JSON values.
        pending: calls that wait: for a yes to the question, or for the results of `calls`.
        confidence: the probability that the decision is right, or `None` where nothing tells.
        truncated: the token cap cut `text` short.
        explanation: how it came about; `None` for a scripted model, which is not second-guessed.
        replies: each raw reply of the model.
    """

    kind: Literal["calls", "answer", "clarify"]
    calls: tuple[ToolCall, ...] = ()
    _: KW_ONLY
    text: str = ""
    pending: tuple[ToolCall, ...] = ()
    confidence: float | None = None
    usage: Usage = field(default_factory=Usage)
    truncated: bool = False
    explanation: Explanation | None = None
    replies: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelReplied:
    """One pass of the model has ended. It is an event so that a failed decision still counts it.

    A check has no `text`.
    """

    text: str | None
    usage: Usage
