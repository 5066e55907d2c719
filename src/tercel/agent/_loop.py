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
from tercel.routing._routing import Choice
from tercel.tools import Registry, execute, render_result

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
    _confidences: list[float] = field(default_factory=list)

    def events(self) -> Generator[AgentEvent, None, AgentResult]:
        started = time.perf_counter()
        try:
            result = yield from self._steps()
        except TercelConfigError:
            raise
        except TercelError as error:
            result = AgentResult("error", error=error.info)
        usage = sum((one.usage for one in self._passes), Usage())
        result = replace(
            result,
            calls=self._calls,
            confidence=min(self._confidences, default=None),
            usage=replace(usage, latency_ms=(time.perf_counter() - started) * 1000),
            messages=self.messages,
            replies=[one.text for one in self._passes],
        )
        yield RunFinished(result)
        return result

    def _steps(self) -> Generator[AgentEvent, None, AgentResult]:
        results: list[CallResult] = []
        for _ in range(self.max_steps):
            decision = yield from self._decide("auto")
            if decision.kind != "calls":
                return self._say(decision)
            calls = [call for call in decision.calls if not self._repeats(call)]
            if not calls:
                return self._say((yield from self._break_loop(decision.calls[0])))
            results = yield from self._run(calls)
        error = next((call.error for call in results if call.error), None)
        text = "\n".join(render_result(call, None) for call in results if not call.error)
        return AgentResult("error" if error else "tool", text, error=error)

    def _decide(self, choice: Choice) -> Generator[AgentEvent, None, Decision]:
        def note(event: TextDelta | ModelReplied) -> TextDelta | None:
            if isinstance(event, TextDelta):
                return event
            self._passes.append(event)
            return None

        work = self.router._decide(self.messages, self.registry, answer=True, choice=choice)
        decision = yield from relay(work, note)
        if decision.confidence is not None:
            self._confidences.append(decision.confidence)
        return decision

    def _repeats(self, call: ToolCall) -> bool:
        """Whether this run has made `call` before. A read may be made again after a write."""
        written_since = False
        for earlier in reversed(self._calls):
            writes = self.registry.get(earlier.name).side_effects
            if (earlier.name, earlier.arguments) == (call.name, call.arguments):
                return writes or not written_since
            written_since |= writes
        return False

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

    def _run(self, calls: Sequence[ToolCall]) -> Generator[AgentEvent, None, list[CallResult]]:
        self.messages.append(Message("assistant", calls=tuple(calls)))
        results = []
        for call in calls:
            yield CallStarted(call)
            check_cancelled()
            result = execute(self.registry.get(call.name), call, context=self.context)
            results.append(result)
            seen = render_result(result, self.router.limits.max_result_chars)
            self.messages.append(Message("tool", seen, call_id=call.id))
            yield CallFinished(result)
        self._calls += results
        return results

    def _say(self, decision: Decision) -> AgentResult:
        self.messages.append(Message("assistant", decision.text))
        if decision.truncated:
            return AgentResult("error", decision.text, error=_CUT_ANSWER)
        status: Status = "clarify" if decision.kind == "clarify" else "final"
        return AgentResult(status, decision.text)
