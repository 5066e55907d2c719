"""The loop, written once: decide, run the calls, show the results, decide again."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tercel._runtime import check_cancelled, relay
from tercel.agent._results import (
    AgentEvent,
    AgentResult,
    CallFinished,
    CallStarted,
    RunFinished,
    Status,
)
from tercel.errors import CallError, ErrorInfo, TercelConfigError, TercelError
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import Decision, Router
from tercel.routing._decision import ModelReplied
from tercel.routing._job import Choice
from tercel.tools import Registry, execute, render_result
from tercel.tools._render import cut

_CUT_ANSWER = ErrorInfo(
    "E_TRUNCATED",
    "the answer was cut off at the token limit.",
    "raise the backend's max_output_tokens, or ask for less at once.",
)


@dataclass
class Run:
    """One turn of a conversation. All of a run's state is here, so an agent has none."""

    router: Router
    registry: Registry
    max_steps: int
    messages: list[Message]
    context: Mapping[str, Any]
    _calls: list[CallResult] = field(default_factory=list)
    _passes: list[ModelReplied] = field(default_factory=list)
    _decisions: list[Decision] = field(default_factory=list)

    def events(self) -> Generator[AgentEvent, None, AgentResult]:
        started = time.perf_counter()
        try:
            result = yield from self._steps()
        except TercelConfigError:
            raise
        except TercelError as error:
            result = AgentResult("error", error=error.info)
        usage = sum((one.usage for one in self._passes), Usage())
        confidences = (decision.confidence for decision in self._decisions)
        result = replace(
            result,
            calls=self._calls,
            confidence=min((c for c in confidences if c is not None), default=None),
            explanations=[d.explanation for d in self._decisions if d.explanation],
            usage=replace(usage, latency_ms=(time.perf_counter() - started) * 1000),
            messages=self.messages,
            replies=[one.text for one in self._passes],
        )
        yield RunFinished(result)
        return result

    def _steps(self) -> Generator[AgentEvent, None, AgentResult]:
        result = AgentResult("tool")
        for step in range(1, self.max_steps + 1):
            decision = yield from self._decide("auto", chain=step < self.max_steps)
            if decision.kind != "calls":
                return self._say(decision)
            calls = [call for call in decision.calls if not self._repeats(call)]
            if not calls:
                return self._say((yield from self._break_loop(decision.calls[0])))
            result = yield from self._run(calls)
        return result

    def _decide(
        self, choice: Choice, *, chain: bool = False
    ) -> Generator[AgentEvent, None, Decision]:
        def note(event: TextDelta | ModelReplied) -> TextDelta | None:
            if isinstance(event, TextDelta):
                return event
            self._passes.append(event)
            return None

        work = self.router._decide(
            self.messages, self.registry, answer=True, choice=choice, chain=chain
        )
        decision = yield from relay(work, note)
        self._decisions.append(decision)
        return decision

    def _repeats(self, call: ToolCall) -> bool:
        """Whether this run has made `call` before. A read may be made again after a write."""
        written_since = False
        identity = self._identity(call)
        for earlier in reversed(self._calls):
            writes = self.registry.get(earlier.name).side_effects
            if earlier.name == call.name and self._identity(earlier) == identity:
                return writes or not written_since
            written_since |= writes
        return False

    def _identity(self, call: ToolCall) -> object:
        """The arguments as the tool gets them: spelling out a default makes no new call."""
        properties = self.registry.get(call.name).parameters["properties"]
        defaults = {name: node["default"] for name, node in properties.items() if "default" in node}
        return _typed(defaults | call.arguments)

    def _break_loop(self, call: ToolCall) -> Generator[AgentEvent, None, Decision]:
        try:
            return (yield from self._decide("none"))
        except TercelConfigError:
            raise
        except TercelError as error:
            raise CallError(
                "E_LOOP",
                f'the model repeated its call to "{call.name}" and then gave no answer.',
                hint="the results so far are in `calls`; max_steps=1 returns them directly.",
            ) from error

    def _run(self, calls: Sequence[ToolCall]) -> Generator[AgentEvent, None, AgentResult]:
        """Run one step's calls, and return how the run ends if this step is its last."""
        self.messages.append(Message("assistant", calls=tuple(calls)))
        texts: list[str] = []
        error = None
        for call in calls:
            yield CallStarted(call)
            check_cancelled()
            result = execute(self.registry.get(call.name), call, context=self.context)
            self._calls.append(result)
            # Rendered now, since the next call may change the object that this one returned.
            text = render_result(result, None)
            if not result.error:
                texts.append(text)
            error = error or result.error
            seen = cut(text, self.router.limits.max_result_chars)
            self.messages.append(Message("tool", seen, call_id=call.id))
            yield CallFinished(result)
        return AgentResult("error" if error else "tool", "\n".join(texts), error=error)

    def _say(self, decision: Decision) -> AgentResult:
        self.messages.append(Message("assistant", decision.text))
        if decision.truncated:
            return AgentResult("error", decision.text, error=_CUT_ANSWER)
        status: Status = "clarify" if decision.kind == "clarify" else "final"
        return AgentResult(status, decision.text)


def _typed(value: object) -> object:
    """`value` in a form that compares as JSON does, where `true` is not 1."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return isinstance(value, bool), value
