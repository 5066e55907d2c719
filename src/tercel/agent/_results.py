"""What a run returns, and the events on the way there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, Literal

from tercel.errors import ErrorInfo
from tercel.guards import TurnReport, write_call
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import Decision, Explanation
from tercel.tools import jsonable

Status = Literal["tool", "final", "clarify", "approval", "blocked", "error"]


@dataclass(frozen=True)
class AgentResult:
    """The outcome of a run.

    Attributes:
        status: `tool` if the run ended on calls, `final` on an answer, `clarify` on a question,
            `approval` on a pause, `blocked` on a guard's refusal.
        text: what a person should read: the answer, the question, or the last calls' results.
        calls: every call with its `result` or `error`; a guard's veto is `E_BLOCKED`.
        error: why the status is `error`.
        confidence: that of the run's least sure decision, or `None` where nothing tells.
        messages: the history and this turn; pass it as `history` to go on.
        explanations: how each of the run's decisions came about.
        replies: each raw reply of the model; under output orbitals, only one that they passed.
        paused: for `Agent.resume`, as plain JSON. Its `pending` lists the calls to approve.
        report: what the guards did.
    """

    status: Status
    text: str = ""
    _: KW_ONLY
    calls: list[CallResult] = field(default_factory=list)
    error: ErrorInfo | None = None
    confidence: float | None = None
    usage: Usage = field(default_factory=Usage)
    messages: list[Message] = field(default_factory=list)
    explanations: list[Explanation] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    paused: dict[str, Any] | None = None
    report: TurnReport | None = None

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        data: dict[str, Any] = jsonable(replace(self, calls=[], messages=[]))
        data["calls"] = [write_result(call) for call in self.calls]
        data["messages"] = [message.to_dict() for message in self.messages]
        return data


class Refusal(Decision):
    """A dry run's answer, where a guard blocked the request or the reply."""


def is_vetoed(call: CallResult | None) -> bool:
    """Whether a guard or a person stopped the call, or a guard its result."""
    return bool(call and call.error and call.error.code == "E_BLOCKED")


def after_calls(results: Sequence[CallResult], texts: Sequence[str]) -> AgentResult:
    """How a run ends on a step's `results`, whose `texts` are as a person would read them."""
    vetoes = [one.error for one in results if is_vetoed(one)]
    failures = [one.error for one in results if one.error and one.error not in vetoes]
    lines = [
        one.error.message if one.error else text
        for one, text in zip(results, texts, strict=True)
        if one.error not in failures
    ]
    if failures:
        return AgentResult("error", "\n".join(lines), error=failures[0])
    return AgentResult("blocked" if vetoes else "tool", "\n".join(lines))


def write_result(call: CallResult) -> dict[str, Any]:
    error = call.error and asdict(call.error)
    outcome = {"result": jsonable(call.result), "error": error, "latency_ms": call.latency_ms}
    return write_call(call) | outcome


def read_error(data: Mapping[str, Any] | None) -> ErrorInfo | None:
    if data is None:
        return None
    return ErrorInfo(data["code"], data["message"], data["hint"], cause=read_error(data["cause"]))


@dataclass(frozen=True)
class CallStarted:
    """A call is about to run, unless it is `vetoed`. Leaving the stream here prevents it."""

    call: ToolCall
    _: KW_ONLY
    vetoed: bool = False


@dataclass(frozen=True)
class CallFinished:
    call: CallResult


@dataclass(frozen=True)
class RunFinished:
    """The last event of every run."""

    result: AgentResult


AgentEvent = TextDelta | CallStarted | CallFinished | RunFinished
