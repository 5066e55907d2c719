"""The plain tool loop that tercel's agent is measured against."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from openai import BadRequestError, InternalServerError

from tercel import AgentResult, CallError, CallResult, Decision, Message, Tool, ToolCall, Usage
from tercel.errors import ErrorInfo
from tercel.evals import App
from tercel.tools import Registry, execute, render_result

Decide = Callable[[Sequence[Message], Sequence[Tool]], Decision]


class PlainLoop:
    """Runs whatever `decide` calls and shows it the results, until it answers."""

    def __init__(self, decide: Decide, max_steps: int, app: App) -> None:
        self.tools = Registry(app.tools)
        self._decide, self._max_steps = decide, max_steps
        instructions = app.options.get("instructions")
        self._opening = [Message("system", instructions)] if instructions else []

    def run(self, request: str, *, history: Sequence[Message] | None = None) -> AgentResult:
        started = time.perf_counter()
        messages = [*(history or self._opening), Message("user", request)]
        result, calls, usage = AgentResult("tool"), [], Usage()
        for _ in range(self._max_steps):
            try:
                decision = self._decide(messages, self.tools)
            except (BadRequestError, InternalServerError) as error:  # Too long, or unreadable.
                result = AgentResult("error", error=ErrorInfo("E_PEER", error.message))
                break
            usage += decision.usage
            text = "" if decision.calls else decision.text  # Or calls in prose would show twice.
            messages.append(Message("assistant", text, calls=decision.calls))
            if not decision.calls:
                is_question = decision.text.rstrip().endswith("?")
                result = AgentResult("clarify" if is_question else "final", decision.text)
                break
            for call in decision.calls:
                calls.append(done := self._execute(call))
                messages.append(Message("tool", render_result(done, None), call_id=call.id))
        usage = replace(usage, latency_ms=(time.perf_counter() - started) * 1000)
        return replace(result, calls=calls, usage=usage, messages=messages)

    def _execute(self, call: ToolCall) -> CallResult:
        try:
            return execute(self.tools.get(call.name), call)
        except CallError as error:
            return CallResult(call.name, call.arguments, call.id, error=error.info)
