"""The loop, written once: decide, run the calls, show the results, decide again.

The engine is asked at each border: the request, each call, each result and the reply.

A tool with no function is a client's. The run pauses to hand such calls over, and `receive` goes
on with their results.

Whoever stores a run gives it a `record` function. That gets a checkpoint before each side effect
starts, and another when it has ended. Resumed from its last one, a run repeats no finished call,
and asks a person about one that may have run.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from tercel._effects import effects_of
from tercel._runtime import check_cancelled, drain, relay
from tercel.agent._paused import INTERRUPTED, Progress, Question, question_for, write_paused
from tercel.agent._results import (
    AgentEvent,
    AgentResult,
    CallFinished,
    CallStarted,
    RunFinished,
    after_calls,
)
from tercel.backends import ReplayBackend
from tercel.errors import DECLINED, CallError, ErrorInfo, TercelConfigError, TercelError
from tercel.guards import BlockingTurn, CallDecision, OutputGate, ResultDecision, render_guidance
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import (
    CUT_ANSWER,
    Choice,
    Decision,
    ModelReplied,
    Router,
    Shape,
    check_size,
    check_window,
    excerpt,
    request_start,
    tell,
)
from tercel.tools import UNKNOWN_EFFECT, Registry, held_back, render_result, without_repeats

if TYPE_CHECKING:
    from tercel.memory import Memory, Reminder

Steps = Generator[AgentEvent, None, AgentResult]
Record = Callable[[dict[str, Any]], None]

_REFUSALS = ("blocked", "guided_refusal", "fallback_refusal")
_TOLD_CHARS = 200
_NOT_REACHED = ErrorInfo("E_NOT_RUN", "the turn was stopped before this call was made.")


@dataclass(frozen=True, kw_only=True)
class Steering:
    """The defaults are those of `Agent.run`.

    Attributes:
        instructions: join the agent's own.
        choice: `none` holds for the whole turn, and `required` until it has made a call.
        required: the tools among which a required call is chosen, if not all.
        parallel: a step may have several calls.
        chain: results will reach the model, however few steps are left.
        dry: end at the first calls, unchecked and unrun; they are left in `Progress.handed`.
        answer: false ends with no words where no tool fits. Questions and refusals keep theirs.
        shape: the answer is JSON of this shape, unless it is a refusal. Tools still come first.
        max_tokens: for each reply of the model, if below the backend's own cap.
    """

    instructions: str | None = None
    choice: Choice = "auto"
    required: Registry | None = None
    parallel: bool = True
    chain: bool = False
    dry: bool = False
    answer: bool = True
    shape: Shape[Any] | None = None
    max_tokens: int | None = None


@dataclass
class Window:
    """What the router is shown: the instructions, and the messages from `start` on."""

    start: int = 0

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        instructions = (one for one in messages[: self.start] if one.role == "system")
        return [*instructions, *messages[self.start :]]

    def shrink(self, messages: Sequence[Message]) -> bool:
        """Leave out the older half of the earlier turns, and say whether there were any.

        Dropping one turn at a time would change the start of every prompt, and so defeat the
        engine's cache of it.
        """
        shown = messages[self.start :]
        turns = [index for index, one in enumerate(shown) if index and one.role == "user"]
        if not turns:
            return False
        sizes = (len(m.content) + sum(len(str(c.arguments)) for c in m.calls) for m in shown)
        before = [0, *accumulate(sizes)]
        self.start += next(index for index in turns if 2 * before[index] >= before[turns[-1]])
        return True


@dataclass
class Run:
    """One turn of a conversation. All of a run's state is here, so an agent has none.

    With a `window`, earlier turns that do not fit the model are kept from it, but not from the
    orbitals. Unless it `is_watched`, text is not checked piece by piece for an early release.
    `record` stores a checkpoint durably, or raises, which ends the run.
    """

    router: Router
    turn: BlockingTurn
    max_steps: int
    progress: Progress
    context: Mapping[str, Any]
    steering: Steering = field(default_factory=Steering)
    window: Window | None = None
    memory: Memory | None = None
    is_watched: bool = True
    record: Record | None = None
    _announced: list[CallDecision] = field(default_factory=list)  # In `messages`, with no result.
    _is_calling: bool = False  # The first of those has started.
    _texts: dict[str, str] = field(default_factory=dict)  # Each result as it was when returned.
    _passes: list[ModelReplied] = field(default_factory=list)
    _decisions: list[Decision] = field(default_factory=list)
    _gate: OutputGate | None = None

    def begin(self, request: str, replay: Callable[[], object] | None = None) -> Steps:
        """Once `request` has passed, `replay` may add the steps that a client has taken for it."""
        return self._events(self._from_request(request, replay))

    def resume(self, answers: Mapping[str, bool]) -> Steps:
        return self._events(self._from_pause(answers))

    def receive(self, results: Sequence[CallResult]) -> Steps:
        """Go on with what came of the calls in `progress.handed`, in their order."""
        return self._events(self._from_results(results))

    def checkpoint(self, *, retry: bool = False) -> dict[str, Any]:
        """Where to go on from. With `retry`, the failed calls of the last step are taken again."""
        progress = self.progress.copy()
        if retry:
            progress.propose_failures(self.turn.engine.tools)
        if self._is_calling:
            self._doubt_call(progress)
        if unstarted := len(self._announced) - self._is_calling:
            index = max(n for n, message in enumerate(progress.messages) if message.calls)
            started = progress.messages.pop(index).calls[:-unstarted]
            if started:
                progress.messages.insert(index, Message("assistant", calls=started))
        return write_paused(progress, self.turn.state, progress.questions.values(), history=False)

    def save(self, **more: Any) -> None:
        """Record a checkpoint, if the run is stored."""
        if self.record:
            revision = self.progress.revision + 1
            self.record(self.checkpoint() | {"revision": revision, **more})
            self.progress.revision = revision

    @property
    def usage(self) -> Usage:
        return sum((one.usage for one in self._passes), Usage())

    @property
    def decisions_made(self) -> int:
        return len(self._decisions)

    @cached_property
    def _reminder(self) -> Reminder | None:
        if "tercel.memory" not in sys.modules:  # Then there is none, and it is slow to import.
            return None
        from tercel.memory import Reminder

        return Reminder.of(self.memory, self.turn.engine.tools, self.context)

    @property
    def _is_judged(self) -> bool:
        """A script has no reply to spare, and its results stand as they are.

        A recording of a model is told from that of a script by its confidence.
        """
        return not self.router.backend.capabilities.scripted or self.progress.confidence is not None

    @property
    def _request(self) -> str:
        """With what led to it, if it is the reply to a question."""
        messages = self.progress.messages
        return "\n".join(m.content for m in messages[request_start(messages) :] if m.role == "user")

    def _events(self, steps: Steps) -> Steps:
        started, failure = time.perf_counter(), None
        try:
            result = yield from steps
        except BaseException as error:
            self._leave_step()
            if isinstance(error, TercelConfigError) or not isinstance(error, TercelError):
                self.turn.abort(error)
                raise
            failure = error
            told = "\n".join(self._effects_told(len(self.progress.calls)))
            # Text that output orbitals would have to check is left to `calls`.
            told = "" if self.turn.engine.enforces("output") else told
            result = AgentResult("error", told, error=self._unquoted(error).info)
        if info := result.error:
            report = self.turn.abort(failure or CallError(info.code, info.message, hint=info.hint))
        elif result.status == "approval":
            report = self.turn.finish(ending="paused")
        else:  # A dry run, or one that spares the answer, has neither a reply nor calls.
            report = self.turn.finish(ending=None if self.turn.state.can_finish else "answered")
        checks = report.output[-1].results if report.output else ()
        if any(check.action == "block" and not check.observed for check in checks):
            result = _withheld(result)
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
        check_window([Message("user", decision.message)], self.router.backend)
        if decision.kind == "guided_refusal":
            self.memory = None  # A refused request must draw nothing out of it.
            return (yield from self._say((yield from self._decide("none"))))
        if replay:
            replay()
        return (yield from self._steps({}))

    def _from_pause(self, answers: Mapping[str, bool]) -> Steps:
        progress = self.progress
        for key in progress.doubts.keys() & answers.keys():
            progress.doubts[key] = replace(progress.doubts[key], approved=answers[key])
        # A call that is not to run again keeps the result that it has, that it may have run.
        declined = {key for key, one in progress.doubts.items() if one.approved is False}
        declined &= {key for key, code in progress.errors.items() if code in UNKNOWN_EFFECT}
        progress.proposed = [call for call in progress.proposed if call.id not in declined]
        return (yield from self._steps(answers))

    def _from_results(self, results: Sequence[CallResult]) -> Steps:
        progress, state = self.progress, self.turn.state
        state.annotate(progress.handed_annotations)
        progress.handed, progress.handed_annotations = [], {}
        for result in results:
            self._keep(self.turn.result(result, progress.messages))
        yield from map(CallFinished, progress.calls[-len(results) :])
        if not progress.proposed:  # The client counts its own rounds, so this was no step.
            progress.step_start = len(progress.calls)
        return (yield from self._steps({}))

    def _steps(self, answers: Mapping[str, bool]) -> Steps:
        """Finish the step that is under way, if one is, and take the next ones."""
        progress, tools, steering = self.progress, self.turn.engine.tools, self.steering
        while True:
            if progress.proposed or progress.step_results:
                result = yield from self._step(answers)
                if result.paused:
                    return self._screened(result)
                if progress.step >= self.max_steps:
                    return self._screened(self._out_of_steps(result))
                progress.step += 1
                progress.step_start, progress.doubts, answers = len(progress.calls), {}, {}
            choice = "auto" if steering.choice == "required" and progress.made else steering.choice
            chain = steering.chain or progress.step < self.max_steps
            decision = yield from self._decide(choice, chain=chain, answer=steering.answer)
            if decision.kind == "answer" and not steering.answer:
                return AgentResult("final")
            if decision.kind != "calls":
                return (yield from self._say(decision))
            calls = without_repeats(decision.calls, progress.made, tools, progress.errors)
            if not calls:
                return (yield from self._say((yield from self._break_loop(decision.calls[0]))))
            calls = calls if steering.parallel else calls[:1]
            if steering.dry:
                progress.handed = calls
                return AgentResult("tool")
            progress.proposed, progress.postponed = calls, list(decision.pending)
            progress.doubt_again(tools)

    def _out_of_steps(self, result: AgentResult) -> AgentResult:
        """`result`, which then tells of earlier steps' side effects, and of what is left to do."""
        progress, tools = self.progress, self.turn.engine.tools
        undone = list(map(tell, progress.postponed))
        is_replayed = isinstance(self.router.backend, ReplayBackend)
        if self.max_steps > 1 and (self._is_judged or is_replayed):
            with suppress(TercelError):
                ahead = drain(self._route("auto", chain=True, answer=False, is_shown=False))
                calls = (*ahead.calls, *ahead.pending)
                undone = [*map(tell, without_repeats(calls, progress.made, tools, progress.errors))]
                if ahead.kind == "clarify" and not undone:
                    undone = ["the rest, for which I need to know more"]
        lines = [*self._effects_told(progress.step_start), result.text]
        if undone:
            steps = "my one step" if self.max_steps == 1 else f"{self.max_steps} steps"
            lines.append(f"I stopped after {steps}. Not done: {'; '.join(undone)}.")
        return replace(result, text="\n".join(filter(None, lines)))

    def _effects_told(self, end: int) -> list[str]:
        changing = {tool.name for tool in self.turn.engine.tools if tool.side_effects}
        effects = (c for c in self.progress.calls[:end] if self._is_judged and c.name in changing)
        return [f"{tell(one)}: {render_result(one, _TOLD_CHARS)}" for one in effects]

    def _decide(
        self, choice: Choice, *, chain: bool = False, answer: bool = True
    ) -> Generator[AgentEvent, None, Decision]:
        progress = self.progress
        while True:
            try:
                decision = yield from self._route(choice, chain, answer)
            except TercelError as error:
                is_cut = error.code == "E_TRUNCATED" and self._ran_out_of_window()
                is_large = error.code == "E_LIMIT" and not isinstance(error, CallError)
                is_too_long = is_cut or is_large or error.code == "E_CONTEXT_OVERFLOW"
                if not (is_too_long and self._shrink()):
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
        self, choice: Choice, chain: bool, answer: bool, is_shown: bool = True
    ) -> Generator[AgentEvent, None, Decision]:
        engine, state, progress = self.turn.engine, self.turn.state, self.progress
        gate = self._gate = self._gate or engine.open_gate(state, history=progress.messages)
        gate.restart()
        shape, cap = None if state.is_refusing else self.steering.shape, self.steering.max_tokens
        is_streamed = self.is_watched and is_shown and not shape

        def note(event: TextDelta | ModelReplied) -> TextDelta | None:
            if isinstance(event, TextDelta):
                text = self.turn.feed(gate, event.text) if is_streamed else ""
                return TextDelta(text) if text else None
            self._passes.append(event)
            return None

        shown = self.window.shown(progress.messages) if self.window else progress.messages
        shown = self._reminder.add_to(shown, self.router.backend) if self._reminder else shown
        directions = self.steering.instructions, render_guidance(state.guidance)
        messages = [*shown, *(Message("system", text) for text in directions if text)]
        if shape is None or (choice != "none" and engine.tools):
            work = self.router.stream_decision(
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
        value, _ = yield from relay(self.router.stream_extraction(messages, shape, cap), note)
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

    def _step(self, answers: Mapping[str, bool]) -> Steps:
        """Take the proposed calls, and return how the run ends if this step is its last.

        All are checked before any runs, so that a pause comes before every effect of the step.
        Only calls that follow a client's are left, to keep their order, until its results are in.
        """
        progress, state = self.progress, self.turn.state
        while progress.proposed:
            step = self.turn.step(self._next_calls(), progress.messages, answers=answers)
            decisions = list(step.decisions.values())
            for call in [one.call for one in decisions if one.call.id in progress.questions]:
                progress.doubts[call.id] = replace(progress.doubts[call.id], call=call)
            asked = {one.call.id: Question(one.call, one.reason) for one in step.asked}
            if questions := (asked | progress.questions).values():
                text = question_for(questions, self.turn.engine.tools)
                paused = write_paused(progress, state, questions)
                return AgentResult("approval", text, paused=paused)
            progress.messages.append(Message("assistant", calls=tuple(d.call for d in decisions)))
            self._announced = decisions
            while self._announced:
                yield from self._take_call()
            if progress.handed:
                return AgentResult("tool", paused=write_paused(progress, state, ()))
        results = progress.step_results
        texts = [self._texts.get(one.id) or render_result(one, None) for one in results]
        return after_calls(results, texts)

    def _screened(self, result: AgentResult) -> AgentResult:
        """A run that ends on calls has no reply, but what it says of them is read all the same."""
        progress, screen = self.progress, self.turn.screen
        if result.error:
            error = replace(result.error, message=screen(result.error.message, progress.messages))
            progress.calls[:] = [
                replace(call, error=error) if call.error is result.error else call
                for call in progress.calls
            ]
            result = replace(result, error=error)
        return replace(result, text=screen(result.text, progress.messages))

    def _next_calls(self) -> Sequence[ToolCall]:
        calls = self.progress.proposed
        for index in range(1, len(calls)):
            if self._is_clients(calls[index - 1]) and not self._is_clients(calls[index]):
                return calls[:index]
            # A client starts its calls itself, so a path of its is checked after its side effects.
            call = calls[index]
            is_late = self._is_clients(call) and self.turn.engine.checks_again(call)
            if is_late and any(map(self._writes, filter(self._is_clients, calls[:index]))):
                return calls[:index]
        return calls

    def _is_clients(self, call: ToolCall) -> bool:
        return self.turn.engine.tools.get(call.name).function is None

    def _writes(self, call: ToolCall) -> bool:
        return self.turn.engine.tools.get(call.name).side_effects

    def _take_call(self) -> Generator[AgentEvent, None, None]:
        """Run, skip or hand over the first of the announced calls."""
        progress, state, decision = self.progress, self.turn.state, self._announced[0]
        call = decision.call
        if decision.kind == "run" and (error := self._reason_to_skip(call)):
            result = CallResult(call.name, call.arguments, call.id, error=error)
            decision = replace(decision, kind="skip", result=result)
        if not self._is_clients(call) or self.turn.engine.checks_again(call):
            decision = self.turn.engine.start_call(state, decision)
        if decision.kind == "skip":
            state.drop(call.id)  # Should it be tried again, it is asked about again.
        if decision.kind == "run" and self._is_clients(call):
            progress.handed.append(call)
            progress.handed_annotations[call.id] = state.call_annotations[call.id]
            self._pass_call()
            return
        yield CallStarted(call, vetoed=bool(decision.result and decision.result.error))
        check_cancelled()
        self._is_calling = decision.kind == "run"
        is_effect = self._is_calling and self._writes(call)
        if is_effect:
            try:
                self.save()
            except BaseException:
                self._is_calling = False
                raise
        context, backend = self.context, self.router.backend
        if self._reminder:
            context = {**context, **self._reminder.context_for(self._request, backend)}
        with effects_of((self.router, progress.conversation)):
            outcome = self.turn.perform(decision, progress.messages, context)
        self._keep(outcome, is_skipped=not self._is_calling)
        self._pass_call()
        if is_effect:
            self.save()
        yield CallFinished(outcome.result)

    def _reason_to_skip(self, call: ToolCall) -> ErrorInfo | None:
        doubts = self.progress.doubts
        declined = {key for key, one in doubts.items() if one.approved is False}
        if call.id in declined:
            return DECLINED
        # Whoever declined to run one again was asked about those after it too.
        failures = [one for one in self.progress.step_failures if one.id not in declined]
        return held_back(call, failures[0]) if failures and self._writes(call) else None

    def _pass_call(self) -> None:
        progress, call = self.progress, self._announced[0].call
        proposed = progress.proposed.pop(0)
        progress.made += [proposed] if proposed == call else [proposed, call]
        progress.doubts.pop(call.id, None)
        self._announced, self._is_calling = self._announced[1:], False

    def _keep(self, outcome: ResultDecision, *, is_skipped: bool = False) -> None:
        call, progress = outcome.result, self.progress
        progress.errors.pop(call.id, None)
        if code := outcome.tool_error or (is_skipped and call.error and call.error.code):
            progress.errors[call.id] = code
        self._texts[call.id] = outcome.text
        seen = excerpt(outcome.text, self.router.limits.max_result_chars, self._request)
        progress.add(call, seen, untrusted=self.turn.engine.tools.get(call.name).untrusted)

    def _doubt_call(self, progress: Progress) -> None:
        """Say in `progress` that the call under way may have run."""
        decisions = self._announced
        call, later = decisions[0].call, self.progress.proposed[len(decisions) :]
        progress.add_error(call, INTERRUPTED)
        progress.made += [progress.proposed[0], call]
        left = [*(one.call for one in decisions if one.kind == "run"), *later]
        progress.doubt([one for one in left if self._writes(one)], {call.id})

    def _leave_step(self) -> None:
        """After an interruption, leave no call in `messages` without a result."""
        if self._is_calling:
            self._doubt_call(self.progress)
        for decision in self._announced[self._is_calling :]:
            self.progress.add_error(decision.call, _NOT_REACHED)
        self._announced, self._is_calling = [], False

    def _say(self, decision: Decision) -> Steps:
        while (checked := self.turn.output(decision.text, self.progress.messages)).text is None:
            decision = yield from self._decide("none")
        if self._gate and (rest := self._gate.finish(checked.text)):
            yield TextDelta(rest)
        # A yes must be to the calls that were shown, so a question that was rewritten has none.
        result = self._said(checked.text, decision.pending if checked.text == decision.text else ())
        if self.turn.state.action != "answered":
            return result
        if decision.truncated:
            return replace(result, status="error", error=CUT_ANSWER)
        return replace(result, status="clarify") if decision.kind == "clarify" else result

    def _said(self, text: str, pending: tuple[ToolCall, ...] = ()) -> AgentResult:
        self.progress.messages.append(Message("assistant", text, pending=pending))
        return AgentResult("blocked" if self.turn.state.action in _REFUSALS else "final", text)

    def _replies(self, text: str) -> list[str]:
        """Under output orbitals, a raw reply is shown only if it is just the text that passed."""
        engine = self.turn.engine
        replies = [one.text for one in self._passes if one.text is not None]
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


def _withheld(result: AgentResult) -> AgentResult:
    """`result`, given that an output orbital has put a refusal in the place of its text."""
    if result.status == "approval" and result.paused:
        asked = [
            f"Approve {call['name']}(…)? Its arguments are withheld."
            for call in result.paused["pending"]
        ]
        return replace(result, text="\n".join(asked))
    ends_on_calls = result.status == "tool" and not result.paused
    return replace(result, status="blocked") if ends_on_calls else result
