"""The loop, written once: decide, run the calls, show the results, decide again.

The engine is asked at each border: the request, each call, each result and the reply.
"""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tercel._runtime import check_cancelled, relay
from tercel.agent._paused import Progress, write_paused
from tercel.agent._repeats import is_repeat
from tercel.agent._results import AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished
from tercel.errors import CallError, ErrorInfo, TercelConfigError, TercelError
from tercel.guards import CallDecision, OutputGate
from tercel.guards._blocking import BlockingTurn
from tercel.guards._connector import render_guidance
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import Decision, Router
from tercel.routing._decision import CUT_ANSWER, ModelReplied
from tercel.routing._job import Choice
from tercel.routing._syntax import format_call
from tercel.tools._render import cut

Steps = Generator[AgentEvent, None, AgentResult]

_REFUSALS = ("blocked", "guided_refusal", "fallback_refusal")


@dataclass
class Run:
    """One turn of a conversation. All of a run's state is here, so an agent has none."""

    router: Router
    turn: BlockingTurn
    max_steps: int
    progress: Progress
    context: Mapping[str, Any]
    _passes: list[ModelReplied] = field(default_factory=list)
    _decisions: list[Decision] = field(default_factory=list)
    _gate: OutputGate | None = None
    _first_pass: int = 0
    _failure: BaseException | None = None

    def begin(self, request: str) -> Steps:
        return self._events(self._from_request(request))

    def resume(self, answers: Mapping[str, bool]) -> Steps:
        return self._events(self._from_pause(answers))

    def _events(self, steps: Steps) -> Steps:
        started = time.perf_counter()
        try:
            result = yield from steps
        except BaseException as error:
            if isinstance(error, TercelConfigError) or not isinstance(error, TercelError):
                self.turn.abort(error)
                raise
            result, self._failure = AgentResult("error", error=error.info), error
        if result.error:
            report = self.turn.abort(self._failure or _as_exception(result.error))
        else:
            report = self.turn.finish()
        usage = sum((one.usage for one in self._passes), Usage())
        result = replace(
            result,
            calls=self.progress.calls,
            confidence=self.progress.confidence,
            explanations=[d.explanation for d in self._decisions if d.explanation],
            usage=replace(usage, latency_ms=(time.perf_counter() - started) * 1000),
            messages=self.progress.messages,
            replies=[one.text for one in self._passes],
            report=report,
        )
        yield RunFinished(result)
        return result

    def _from_request(self, request: str) -> Steps:
        decision = self.turn.input(request, self.progress.messages)
        self.progress.messages.append(Message("user", decision.message))
        if decision.reply is not None:
            yield TextDelta(decision.reply)
            return self._said(decision.reply)
        if decision.kind == "guided_refusal":
            return (yield from self._say((yield from self._decide("none"))))
        return (yield from self._steps(AgentResult("tool")))

    def _from_pause(self, answers: Mapping[str, bool]) -> Steps:
        return (yield from self._steps((yield from self._step(self.progress.proposed, answers))))

    def _steps(self, result: AgentResult) -> Steps:
        progress, tools = self.progress, self.turn.engine.tools
        while progress.step <= self.max_steps and result.status != "approval":
            decision = yield from self._decide("auto", chain=progress.step < self.max_steps)
            if decision.kind != "calls":
                return (yield from self._say(decision))
            calls = [call for call in decision.calls if not is_repeat(call, progress.made, tools)]
            if not calls:
                return (yield from self._say((yield from self._break_loop(decision.calls[0]))))
            result = yield from self._step(calls, {})
        return result

    def _decide(
        self, choice: Choice, *, chain: bool = False
    ) -> Generator[AgentEvent, None, Decision]:
        engine, state, progress = self.turn.engine, self.turn.state, self.progress
        gate = self._gate = self._gate or engine.open_gate(state, history=progress.messages)
        gate.restart()

        def note(event: TextDelta | ModelReplied) -> TextDelta | None:
            if isinstance(event, TextDelta):
                return TextDelta(text) if (text := self.turn.feed(gate, event.text)) else None
            self._passes.append(event)
            return None

        guidance = [Message("system", render_guidance(state.guidance))] if state.guidance else []
        work = self.router._decide(
            [*progress.messages, *guidance],
            engine.tools,
            answer=True,
            choice=choice,
            chain=chain,
            parent=state._span,
        )
        self._first_pass = len(self._passes)
        try:
            decision = yield from relay(work, note)
        except TercelError:
            self._withhold_drafts()
            raise
        self._decisions.append(decision)
        known = [one for one in (progress.confidence, decision.confidence) if one is not None]
        progress.confidence = min(known, default=None)
        return decision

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

    def _step(self, calls: Sequence[ToolCall], answers: Mapping[str, bool]) -> Steps:
        """Take one step's calls, and return how the run ends if this step is its last.

        All are checked before any runs, so that a pause comes before every effect of the step.
        """
        progress = self.progress
        decisions = [self.turn.call(c, progress.messages, answers.get(c.id)) for c in calls]
        if asked := [decision for decision in decisions if decision.kind == "ask"]:
            progress.proposed = list(calls)
            paused = write_paused(progress, asked, self.turn.state)
            return AgentResult("approval", _ask_for_approval(asked), paused=paused)
        progress.messages.append(Message("assistant", calls=tuple(d.call for d in decisions)))
        texts = []
        for proposed, decision in zip(calls, decisions, strict=True):
            texts.append((yield from self._call(decision)))
            progress.made += [proposed] if proposed == decision.call else [proposed, decision.call]
        progress.step += 1
        return _after_calls(progress.calls[-len(calls) :], texts)

    def _call(self, decision: CallDecision) -> Generator[AgentEvent, None, str]:
        call, progress = decision.call, self.progress
        yield CallStarted(call)
        check_cancelled()
        outcome = self.turn.perform(decision, progress.messages, self.context)
        progress.calls.append(outcome.result)
        seen = cut(outcome.text, self.router.limits.max_result_chars)
        untrusted = self.turn.engine.tools.get(call.name).untrusted
        progress.messages.append(Message("tool", seen, call_id=call.id, untrusted=untrusted))
        yield CallFinished(outcome.result)
        return outcome.text

    def _say(self, decision: Decision) -> Steps:
        while (checked := self.turn.output(decision.text, self.progress.messages)).text is None:
            self._withhold_drafts()
            decision = yield from self._decide("none")
        if checked.kind == "replace":
            self._withhold_drafts()
        if self._gate and (rest := self._gate.finish(checked.text)):
            yield TextDelta(rest)
        result = self._said(checked.text)
        if self.turn.state._action != "answered":
            return result
        if decision.truncated:
            return replace(result, status="error", error=CUT_ANSWER)
        return replace(result, status="clarify") if decision.kind == "clarify" else result

    def _said(self, text: str) -> AgentResult:
        self.progress.messages.append(Message("assistant", text))
        return AgentResult("blocked" if self.turn.state._action in _REFUSALS else "final", text)

    def _withhold_drafts(self) -> None:
        """Keep what the output orbitals did not pass out of `replies`."""
        atom = self.turn.engine.atom
        if atom.output_orbitals:
            latest = self._passes[self._first_pass :]
            hidden = [replace(one, text=atom.blocked_placeholder) for one in latest]
            self._passes[self._first_pass :] = hidden


def _after_calls(results: Sequence[CallResult], texts: Sequence[str]) -> AgentResult:
    vetoes = [one.error for one in results if one.error and one.error.code == "E_BLOCKED"]
    failures = [one.error for one in results if one.error and one.error not in vetoes]
    lines = [
        one.error.message if one.error else text
        for one, text in zip(results, texts, strict=True)
        if one.error not in failures
    ]
    if failures:
        return AgentResult("error", "\n".join(lines), error=failures[0])
    return AgentResult("blocked" if vetoes else "tool", "\n".join(lines))


def _ask_for_approval(asked: Sequence[CallDecision]) -> str:
    return "\n".join(f"Approve {format_call(one.call)}? ({one.reason})" for one in asked)


def _as_exception(error: ErrorInfo) -> TercelError:
    return CallError(error.code, error.message, hint=error.hint)
