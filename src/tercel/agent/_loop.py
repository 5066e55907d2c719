"""The loop, written once: decide, run the calls, show the results, decide again.

The engine is asked at each border: the request, each call, each result and the reply.

A tool with no function is a client's. The run pauses to hand such calls over, and `receive` goes
on with their results.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tercel._runtime import check_cancelled, relay
from tercel.agent._paused import Progress, question_for, write_paused
from tercel.agent._results import (
    AgentEvent,
    AgentResult,
    CallFinished,
    CallStarted,
    RunFinished,
    after_calls,
    is_vetoed,
)
from tercel.agent._steering import Steering
from tercel.agent._window import Window, is_too_long
from tercel.errors import CallError, ErrorInfo, TercelConfigError, TercelError
from tercel.guards import BlockingTurn, CallDecision, OutputGate, ResultDecision, render_guidance
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import Decision, Router
from tercel.routing._checking import check_size
from tercel.routing._decision import CUT_ANSWER, ModelReplied
from tercel.routing._job import Choice
from tercel.tools._render import cut
from tercel.tools._repeats import is_repeat

if TYPE_CHECKING:
    from tercel.memory import Memory
    from tercel.memory._reminder import Reminder

Steps = Generator[AgentEvent, None, AgentResult]

_REFUSALS = ("blocked", "guided_refusal", "fallback_refusal")


@dataclass
class Run:
    """One turn of a conversation. All of a run's state is here, so an agent has none.

    With a `window`, earlier turns that do not fit the model are kept from it, but not from the
    orbitals. Unless it `is_watched`, text is not checked piece by piece for an early release.
    """

    router: Router
    turn: BlockingTurn
    max_steps: int
    progress: Progress
    context: Mapping[str, Any]
    steering: Steering = field(default_factory=Steering)
    window: Window | None = None
    memory: Memory | None = None
    _reminder: Reminder | None = None
    is_watched: bool = True
    _passes: list[ModelReplied] = field(default_factory=list)
    _decisions: list[Decision] = field(default_factory=list)
    _gate: OutputGate | None = None
    _failure: BaseException | None = None

    def begin(self, request: str, replay: Callable[[], object] | None = None) -> Steps:
        """Once `request` has passed, `replay` may add the steps that a client has taken for it."""
        return self._events(self._from_request(request, replay))

    def resume(self, answers: Mapping[str, bool]) -> Steps:
        return self._events(self._from_pause(answers))

    def receive(self, results: Sequence[CallResult]) -> Steps:
        """Go on with what came of the calls in `progress.handed`, in their order."""
        return self._events(self._from_results(results))

    @property
    def usage(self) -> Usage:
        return sum((one.usage for one in self._passes), Usage())

    @property
    def decisions_made(self) -> int:
        return len(self._decisions)

    def _events(self, steps: Steps) -> Steps:
        started = time.perf_counter()
        try:
            result = yield from steps
        except BaseException as error:
            if isinstance(error, TercelConfigError) or not isinstance(error, TercelError):
                self.turn.abort(error)
                raise
            self._failure = error
            result = AgentResult("error", error=self._unquoted(error).info)
        if result.error:
            report = self.turn.abort(self._failure or _as_exception(result.error))
        else:  # A dry run, or one that spares the answer, has neither a reply nor calls.
            report = self.turn.finish(ending=None if self.turn.state.can_finish else "answered")
        result = replace(
            result,
            calls=self.progress.calls,
            confidence=self.progress.confidence,
            explanations=[d.explanation for d in self._decisions if d.explanation],
            usage=replace(self.usage, latency_ms=(time.perf_counter() - started) * 1000),
            messages=self.progress.messages,
            replies=self._replies(result.text),
            report=report,
        )
        yield RunFinished(result)
        return result

    def _from_request(self, request: str, replay: Callable[[], object] | None) -> Steps:
        if self.window is None:  # The router would refuse it, but only after the orbitals.
            check_size([*self.progress.messages, Message("user", request)], self.router.limits)
        decision = self.turn.input(request, self.progress.messages)
        self.progress.messages.append(Message("user", decision.message))
        if decision.reply is not None:
            yield TextDelta(decision.reply)
            return self._said(decision.reply)
        if decision.kind == "guided_refusal":
            self.memory = None  # A refused request must draw nothing out of it.
            return (yield from self._say((yield from self._decide("none"))))
        if replay:
            replay()
        return (yield from self._steps(AgentResult("tool")))

    def _from_pause(self, answers: Mapping[str, bool]) -> Steps:
        return (yield from self._steps((yield from self._step(self.progress.proposed, answers))))

    def _from_results(self, results: Sequence[CallResult]) -> Steps:
        progress, state = self.progress, self.turn.state
        state.annotate(progress.handed_annotations)
        progress.handed, progress.handed_annotations = [], {}
        for result in results:
            self._record(self.turn.result(result, progress.messages))
        yield from map(CallFinished, progress.calls[-len(results) :])
        if progress.proposed:
            return (yield from self._from_pause({}))
        return (yield from self._steps(AgentResult("tool")))

    def _steps(self, result: AgentResult) -> Steps:
        progress, tools, steering = self.progress, self.turn.engine.tools, self.steering
        while progress.step <= self.max_steps and result.paused is None:
            choice = "auto" if steering.choice == "required" and progress.made else steering.choice
            chain = steering.chain or progress.step < self.max_steps
            decision = yield from self._decide(choice, chain=chain, answer=steering.answer)
            if decision.kind == "answer" and not steering.answer:
                return AgentResult("final")
            if decision.kind != "calls":
                return (yield from self._say(decision))
            calls = [call for call in decision.calls if not is_repeat(call, progress.made, tools)]
            if not calls:
                return (yield from self._say((yield from self._break_loop(decision.calls[0]))))
            calls = calls if steering.parallel else calls[:1]
            if steering.dry:
                progress.handed = calls
                return AgentResult("tool")
            result = yield from self._step(calls, {})
        return result

    def _decide(
        self, choice: Choice, *, chain: bool = False, answer: bool = True
    ) -> Generator[AgentEvent, None, Decision]:
        progress = self.progress
        while True:
            try:
                decision = yield from self._route(choice, chain, answer)
            except TercelError as error:
                is_cut = error.code == "E_TRUNCATED" and self._ran_out_of_window()
                if not ((is_cut or is_too_long(error)) and self._shrink()):
                    raise
            else:
                if not (decision.truncated and self._ran_out_of_window() and self._shrink()):
                    break
        self._decisions.append(decision)
        known = [one for one in (progress.confidence, decision.confidence) if one is not None]
        progress.confidence = min(known, default=None)
        return decision

    def _ran_out_of_window(self) -> bool:
        """Whether a cut reply was short of the token cap, so that the prompt left it no room."""
        written = self._passes[-1].usage.completion_tokens if self._passes else 0
        return 0 < written < self.router.backend.max_output_tokens

    def _shrink(self) -> bool:
        return self.window is not None and self.window.shrink(self.progress.messages)

    def _route(
        self, choice: Choice, chain: bool, answer: bool
    ) -> Generator[AgentEvent, None, Decision]:
        engine, state, progress = self.turn.engine, self.turn.state, self.progress
        gate = self._gate = self._gate or engine.open_gate(state, history=progress.messages)
        gate.restart()
        shape, cap = None if state.is_refusing else self.steering.shape, self.steering.max_tokens

        def note(event: TextDelta | ModelReplied) -> TextDelta | None:
            if isinstance(event, TextDelta):
                text = self.turn.feed(gate, event.text) if self.is_watched and not shape else ""
                return TextDelta(text) if text else None
            self._passes.append(event)
            return None

        shown = self.window.shown(progress.messages) if self.window else progress.messages
        if self.memory is not None:
            self._reminder = self._reminder or self.memory._reminder(self.context)
            shown = self._reminder.add_to(shown)
        directions = self.steering.instructions, render_guidance(state.guidance)
        messages = [*shown, *(Message("system", text) for text in directions if text)]
        if shape is None or (choice != "none" and engine.tools):
            work = self.router._decide(
                messages,
                (choice == "required" and self.steering.required) or engine.tools,
                answer=answer and shape is None,
                choice=choice,
                chain=chain,
                max_tokens=cap,
                parent=state.span,
            )
            decision = yield from relay(work, note)
            if shape is None or decision.calls:
                return decision
        assert shape is not None
        value, _ = yield from relay(self.router._extract(messages, shape, cap), note)
        return Decision("answer", text=json.dumps(value, ensure_ascii=False))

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
        Only calls that follow a client's are left, to keep their order, until its results are in.
        """
        progress, state = self.progress, self.turn.state
        now, later = self._split(calls)
        decisions = [self.turn.call(c, progress.messages, approved=answers.get(c.id)) for c in now]
        if asked := [decision for decision in decisions if decision.kind == "ask"]:
            progress.proposed = list(calls)
            paused = write_paused(progress, asked, state)
            return AgentResult("approval", question_for(asked), paused=paused)
        progress.messages.append(Message("assistant", calls=tuple(d.call for d in decisions)))
        texts = []
        for proposed, decision in zip(now, decisions, strict=True):
            if decision.kind == "run" and self._is_clients(proposed):
                progress.handed.append(decision.call)
                progress.handed_annotations[proposed.id] = state.call_annotations[proposed.id]
            else:
                texts.append((yield from self._call(decision)))
            progress.made += [proposed] if proposed == decision.call else [proposed, decision.call]
        progress.proposed = list(later)
        if progress.handed:  # The client counts its own rounds, so this is no step.
            return AgentResult("tool", paused=write_paused(progress, [], state))
        if later:
            return (yield from self._step(later, {}))
        progress.step += 1
        return after_calls(progress.calls[-len(now) :], texts)

    def _split(self, calls: Sequence[ToolCall]) -> tuple[Sequence[ToolCall], Sequence[ToolCall]]:
        for index in range(1, len(calls)):
            if self._is_clients(calls[index - 1]) and not self._is_clients(calls[index]):
                return calls[:index], calls[index:]
        return calls, ()

    def _is_clients(self, call: ToolCall) -> bool:
        return self.turn.engine.tools.get(call.name).function is None

    def _call(self, decision: CallDecision) -> Generator[AgentEvent, None, str]:
        yield CallStarted(decision.call, vetoed=is_vetoed(decision.result))
        check_cancelled()
        outcome = self.turn.perform(decision, self.progress.messages, self.context)
        self._record(outcome)
        yield CallFinished(outcome.result)
        return outcome.text

    def _record(self, outcome: ResultDecision) -> None:
        call, progress = outcome.result, self.progress
        progress.calls.append(call)
        seen = cut(outcome.text, self.router.limits.max_result_chars)
        untrusted = self.turn.engine.tools.get(call.name).untrusted
        progress.messages.append(Message("tool", seen, call_id=call.id, untrusted=untrusted))

    def _say(self, decision: Decision) -> Steps:
        while (checked := self.turn.output(decision.text, self.progress.messages)).text is None:
            decision = yield from self._decide("none")
        if self._gate and (rest := self._gate.finish(checked.text)):
            yield TextDelta(rest)
        result = self._said(checked.text)
        if self.turn.state.action != "answered":
            return result
        if decision.truncated:
            return replace(result, status="error", error=CUT_ANSWER)
        return replace(result, status="clarify") if decision.kind == "clarify" else result

    def _said(self, text: str) -> AgentResult:
        self.progress.messages.append(Message("assistant", text))
        return AgentResult("blocked" if self.turn.state.action in _REFUSALS else "final", text)

    def _replies(self, text: str) -> list[str]:
        """Under output orbitals, a raw reply is shown only if it is just the text that passed."""
        engine, replies = self.turn.engine, [one.text for one in self._passes]
        if not engine.enforces("output"):
            return replies
        return [one if one.strip() == text else engine.atom.blocked_placeholder for one in replies]

    def _unquoted(self, error: TercelError) -> TercelError:
        """A fault of the model quotes its reply, which no output orbital has seen."""
        if not (isinstance(error, CallError) and self.turn.engine.enforces("output")):
            return error
        plain = CallError(error.code, "the model's reply could not be used.")
        if isinstance(error.__cause__, TercelError):
            plain.__cause__ = self._unquoted(error.__cause__)
        return plain


def _as_exception(error: ErrorInfo) -> TercelError:
    return CallError(error.code, error.message, hint=error.hint)
