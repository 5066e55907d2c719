"""What came of one case."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from tercel.evals._case import Verdict
from tercel.messages import Usage


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A case and the decision on it, as plain data.

    Attributes:
        key: tells the case from all others in its run, and pairs it with itself in another.
        tools_key: a digest of the tools that were offered.
        history: the messages before `query`, in OpenAI's format.
        expected: the label's calls; each has `name` and `arguments`, as in `calls`.
        verdict: `wrong_call` if the calls that were made are not the expected ones, `refusal` if a
            call was needed and none was made, `error` if the model or a tool failed.
        reason: why the verdict is not `right`.
        kind: the decision's kind, or `None` if there was no decision.
        text: the question that was asked, for `clarify`.
        results: what each call returned, if the tools were run.
    """

    id: str
    key: str
    tools_key: str
    query: str
    history: tuple[dict[str, Any], ...] = ()
    tags: tuple[str, ...] = ()
    expected: tuple[dict[str, Any], ...]
    verdict: Verdict
    reason: str = ""
    kind: Literal["calls", "answer", "clarify"] | None = None
    calls: tuple[dict[str, Any], ...] = ()
    text: str = ""
    confidence: float | None = None
    usage: Usage = field(default_factory=Usage)
    replies: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for call in (*self.expected, *self.calls):
            if not (isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)):
                raise ValueError("a call needs a name and arguments")

    @property
    def is_right(self) -> bool:
        return self.verdict == "right"
