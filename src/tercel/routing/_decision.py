"""What the router returns: a decision, and how it came about."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from tercel.errors import ErrorInfo
from tercel.messages import ToolCall, Usage
from tercel.routing._syntax import write_value
from tercel.routing.ground import Source

CUT_ANSWER = ErrorInfo(
    "E_TRUNCATED",
    "the answer was cut off at the token limit.",
    "raise the backend's max_output_tokens, or ask for less at once.",
)
_SOURCES: dict[Source, str] = {
    "request": "from the request",
    "history": "from the history",
    "result": "from a tool's result",
    "instructions": "from the instructions",
    "default": "the default",
    "derived": "derived by the model",
    "nowhere": "found nowhere",
}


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


@dataclass(frozen=True)
class ValueReport:
    """One argument as the model wrote it.

    Attributes:
        value: what became of it, after any correction.
        excerpt: the words that it was traced to.
        odds: the model's own odds of it, where the backend reports them.
    """

    name: str
    _: KW_ONLY
    written: Any
    value: Any
    source: Source
    excerpt: str = ""
    odds: float | None = None
    kept: bool = True

    def __str__(self) -> str:
        notes = [_SOURCES[self.source] + (f" ({self.excerpt!r})" if self.excerpt else "")]
        if self.value != self.written:
            notes.append(f"corrected from {write_value(self.written, 'python')}")
        if self.odds is not None:
            notes.append(f"odds {self.odds:.2f}")
        if not self.kept:
            notes.append("dropped")
        return f"{self.name}={write_value(self.value, 'python')}: {', '.join(notes)}"


@dataclass(frozen=True)
class CallReport:
    """One call that the model wrote; `dropped` says why it was not kept, if it was not."""

    name: str
    _: KW_ONLY
    values: tuple[ValueReport, ...] = ()
    odds: float | None = None
    dropped: str | None = None


@dataclass(frozen=True)
class Explanation:
    """Why the router decided as it did. `str()` lays it out for a person.

    Attributes:
        model: the one that decided, which may be the fallback.
        shortlist: each tool on offer to the model, with its similarity to the request.
        signals: what the confidence was worked out from. Their names may change.
    """

    reason: str
    _: KW_ONLY
    model: str = ""
    shortlist: dict[str, float] = field(default_factory=dict)
    calls: tuple[CallReport, ...] = ()
    signals: dict[str, float] = field(default_factory=dict)

    @property
    def summary(self) -> str:
        """The reason, with each call that was refused and each value that was changed."""
        notes = [self.reason]
        for call in self.calls:
            if call.dropped:
                notes.append(f"refused {call.name}")
            else:
                notes += [str(v) for v in call.values if not v.kept or v.value != v.written]
        return "; ".join(notes)

    def __str__(self) -> str:
        lines = [f"reason: {self.reason}", f"model: {self.model}"]
        if self.shortlist:
            ranked = sorted(self.shortlist.items(), key=lambda item: -item[1])
            lines.append(f"shortlist: {', '.join(f'{name} {near:.2f}' for name, near in ranked)}")
        for call in self.calls:
            odds = "" if call.odds is None else f", odds {call.odds:.2f}"
            dropped = f", dropped: {call.dropped}" if call.dropped else ""
            lines += [f"call: {call.name}{odds}{dropped}", *(f"  {value}" for value in call.values)]
        if self.signals:
            lines.append(f"signals: {', '.join(f'{k} {v:.2f}' for k, v in self.signals.items())}")
        return "\n".join(lines)
