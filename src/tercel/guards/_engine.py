"""The engine: every decision about a turn, whichever framework runs it.

A turn goes `start_turn`, `run_input`, then any number of `run_call` and `run_result`, `run_output`
until it settles, and `finish_turn`; `abort_turn` ends it at any point. A step whose side has no
orbitals never suspends, so the native agent can take it with no event loop.
"""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tercel._runtime import call_either
from tercel.errors import CallError, ErrorInfo
from tercel.guards import _provenance as provenance
from tercel.guards._chain import Chain, Outcome, as_json, with_result
from tercel.guards._decisions import CallDecision, InputDecision, OutputDecision, ResultDecision
from tercel.guards._gate import OutputGate
from tercel.guards._orbital import SIDES, OrbitalContext, Side
from tercel.guards._reports import FinalAction, OrbitalResult, OutputAttempt, Recorder, TurnReport
from tercel.guards._turn import Attempt, TurnState, load_turn, new_id
from tercel.guards._verdict import Verdict
from tercel.messages import CallResult, MessageLike, ToolCall, as_messages
from tercel.tools import Registry, jsonable, render_result
from tercel.tracing import Span, start_span

if TYPE_CHECKING:
    from tercel.guards._atom import Atom

History = Iterable[MessageLike]

_DENIED = "The call was not approved, so it was not made."
_WITHHELD = "The call was made, but its result is withheld."

_log = logging.getLogger("tercel.guards")


class Engine:
    """Runs an atom's orbitals. Steps taken out of order raise `RuntimeError`."""

    def __init__(self, atom: Atom[Any]) -> None:
        atom.validate()
        for side in SIDES:
            for one in atom._chain(side):
                one.bind(atom.connector)
        self.atom = atom
        self.tools = atom.tools if isinstance(atom.tools, Registry) else Registry(atom.tools)
        self._recorder = Recorder(atom.capture_content, atom.redactor)
        self._chains = {
            side: Chain(atom._chain(side), self._recorder, observe=atom.observe) for side in SIDES
        }

    def start_turn(self, *, conversation_id: str | None = None) -> TurnState:
        return self._traced(TurnState(new_id(), conversation_id or new_id()))

    def resume_turn(self, saved: Mapping[str, Any]) -> TurnState:
        """Go on, past its input, with the paused turn whose `save()` gave `saved`."""
        turn = load_turn(saved)
        turn._phase = "open"
        return self._traced(turn)

    async def run_input(
        self, turn: TurnState, *, message: str, history: History = ()
    ) -> InputDecision:
        """Check the user's `message`. `history` is what came before it."""
        turn._expect("run_input", "started")
        turn._phase, turn._message = "checking", message
        ctx = self._context(turn, "input", message, history)
        with self._span(turn, ctx) as span:
            outcome = await self._chains["input"].run(ctx, span, turn._input.append)
            decision = self._decide_input(turn, outcome)
            span.set({"tercel.decision.kind": decision.kind})
        if turn._span.wants_content:
            turn._span.set({"tercel.user_message": decision.message})
        return decision

    async def run_output(
        self, turn: TurnState, *, reply: str, history: History = ()
    ) -> OutputDecision:
        """Check a draft. `history` holds the user's message. A blank draft raises `E_EMPTY`."""
        turn._expect("run_output", "open")
        if not reply.strip():
            raise CallError("E_EMPTY", "the reply was empty.")
        ctx = self._context(turn, "output", reply, history)
        turn._phase = "checking"
        turn._attempts.append(attempt := Attempt(reply))
        with self._span(turn, ctx) as span:
            outcome = await self._chains["output"].run(ctx, span, attempt.results.append)
            decision = self._decide_output(turn, outcome)
            attempt.decision = decision.kind
            span.set({"tercel.decision.kind": decision.kind})
        return decision

    def open_gate(self, turn: TurnState, *, history: History = ()) -> OutputGate:
        """A gate for the text of one draft, to be shown while it is written."""
        turn._expect("open_gate", "open")
        return OutputGate(self._chains["output"], self._context(turn, "output", "", history))

    def reopen_output(self, turn: TurnState) -> None:
        """Permit more checks, when the framework calls the model after a settled reply."""
        turn._expect("reopen_output", "settled")
        if not turn._attempts:
            raise RuntimeError("reopen_output was called on a turn that its input settled.")
        turn._phase, turn._action, turn._reply = "open", None, None

    async def run_call(
        self,
        turn: TurnState,
        *,
        call: ToolCall,
        history: History = (),
        approved: bool | None = None,
    ) -> CallDecision:
        """Check a call as the model made it. Several may be checked at once.

        After a pause, check it again with the person's answer as `approved`. An orbital may still
        block it then, but what runs is the very call that the person was shown.
        """
        turn._expect("run_call", "open")
        try:
            if tool := self.tools.find(call.name):  # Orbitals must judge the values that it gets.
                call = replace(call, arguments=tool.coerce(call.arguments))
        except CallError as invalid:
            turn._call_annotations[call.id] = turn._annotations
            return CallDecision("skip", call, _not_run(call, error=invalid.info))
        ctx = self._context(turn, "call", as_json(call.arguments), history, call)
        turn._is_tainted |= provenance.is_tainted(ctx.history, (), self.tools)
        turn._calls[call.id] = call  # It counts for checks that start while this one runs.
        with self._span(turn, ctx) as span:
            outcome = Outcome(ctx, stop=Verdict.block())
            if not turn._is_refusing:
                outcome = await self._chains["call"].run(ctx, span, turn._checks.append)
            decision = await self._decide_call(turn, outcome, approved)
            span.set({"tercel.decision.kind": decision.kind})
        turn._call_annotations[call.id] = outcome.annotations
        if decision.kind == "skip":
            turn._calls.pop(call.id, None)
            turn._asked.pop(call.id, None)
        else:
            turn._calls[call.id] = decision.call
        return decision

    async def run_result(
        self, turn: TurnState, *, result: CallResult, history: History = ()
    ) -> ResultDecision:
        """Check what a call returned, or its error."""
        turn._expect("run_result", "open")
        ctx = self._context(turn, "result", render_result(result, None), history, result)
        turn._is_tainted |= provenance.is_tainted((), [result], self.tools)
        with self._span(turn, ctx) as span:
            outcome = await self._chains["result"].run(ctx, span, turn._checks.append)
            decision = self._decide_result(turn, outcome)
            span.set({"tercel.decision.kind": decision.kind})
        turn._done.append(decision.result)
        for by_id in (turn._calls, turn._asked, turn._answers):
            by_id.pop(result.id, None)  # An approval is for one run, and models reuse ids.
        return decision

    async def finish_turn(self, turn: TurnState) -> TurnReport:
        """End a turn that has its reply, that ended on calls, or that waits for approval."""
        report = self._finish(turn)
        await self._await_listener(self._tell(report))
        return report

    async def abort_turn(self, turn: TurnState, error: BaseException) -> TurnReport:
        """End a turn that failed or was cancelled. The connector then raises `error`."""
        report = self._abort(turn, error)
        await self._await_listener(self._tell(report))
        return report

    def _decide_input(self, turn: TurnState, outcome: Outcome) -> InputDecision:
        atom, verdict = self.atom, outcome.stop
        turn._annotations, turn._phase = outcome.annotations, "open"
        if verdict is None:
            turn.guidance = tuple(outcome.guidance)
            return InputDecision("proceed", outcome.ctx.message, turn.guidance)
        if verdict.guidance:
            turn._is_refusing = True
            turn.guidance = (*outcome.guidance, atom.blocked_guidance, verdict.guidance)
            return InputDecision(
                "guided_refusal", atom.blocked_placeholder, turn.guidance, None, True
            )
        blocked = verdict.action == "block"
        reply = _settle(turn, self._words(verdict), "blocked" if blocked else "orbital_response")
        message = atom.blocked_placeholder if blocked else outcome.ctx.message
        return InputDecision("reply", message, (), reply, blocked)

    def _decide_output(self, turn: TurnState, outcome: Outcome) -> OutputDecision:
        verdict, text = outcome.stop, outcome.ctx.message
        action: FinalAction
        if verdict is None:
            action = "guided_refusal" if turn._is_refusing else "answered"
        elif not verdict.guidance:
            text = self._words(verdict)
            action = "blocked" if verdict.action == "block" else "orbital_response"
        elif turn._retries < self.atom.max_retries:
            turn._retries += 1
            turn._phase, turn.guidance = "open", (*turn.guidance, verdict.guidance)
            return OutputDecision("regenerate", None, turn.guidance)
        else:
            text, action = self.atom.refusal, "fallback_refusal"
        is_changed = verdict is not None or outcome.rewritten
        _settle(turn, text, action)
        return OutputDecision("replace" if is_changed else "accept", text, turn.guidance)

    async def _decide_call(
        self, turn: TurnState, outcome: Outcome, approved: bool | None
    ) -> CallDecision:
        call, verdict = outcome.ctx.call, outcome.stop
        assert call is not None
        if verdict and verdict.action == "respond":
            return CallDecision("skip", call, _not_run(call, result=verdict.reply))
        if verdict:
            return _veto(turn, call, verdict.guidance or self._words(verdict))
        if approved is not None and call.id in turn._asked:
            turn._answers[call.id] = approved is True
        if call.id in turn._asked and call.id in turn._answers:
            call = turn._asked[call.id]
        elif reason := outcome.ask.reason if outcome.ask else self._distrust(turn, outcome.ctx):
            turn._asked[call.id] = call
            if self.atom.approve is None:
                turn._answers.pop(call.id, None)
                return CallDecision("ask", call, reason=reason)
            turn._answers[call.id] = await self._ask(call, reason)
        else:
            turn._asked.pop(call.id, None)
            return CallDecision("run", call)
        return CallDecision("run", call) if turn._answers[call.id] else _veto(turn, call, _DENIED)

    def _distrust(self, turn: TurnState, ctx: OrbitalContext) -> str | None:
        assert ctx.call is not None
        if (ctx.tool and not ctx.tool.side_effects) or ctx.call.name in self.atom.preapproved:
            return None
        if not (turn._is_tainted or provenance.is_tainted((), ctx.earlier_calls, self.tools)):
            return None
        turn._checks.append(
            OrbitalResult(
                name="provenance",
                side="call",
                kind="Engine",
                fingerprint="",
                action="ask",
                reason="untrusted_result",
                call_id=ctx.call.id,
            )
        )
        return provenance.REASON

    async def _ask(self, call: ToolCall, reason: str) -> bool:
        assert self.atom.approve is not None
        shown = ToolCall(call.name, jsonable(call.arguments), call.id)
        try:
            return await call_either(self.atom.approve, shown, reason) is True
        except Exception as error:
            _log.warning("approve raised %s, which denies the call", type(error).__name__)
            return False

    def _decide_result(self, turn: TurnState, outcome: Outcome) -> ResultDecision:
        result, verdict = outcome.ctx.call, outcome.stop
        assert isinstance(result, CallResult)
        if verdict is None:
            text = outcome.ctx.message
            return ResultDecision("replace" if outcome.rewritten else "accept", result, text)
        if verdict.action == "respond":
            result = with_result(replace(result, error=None), verdict.reply)
        else:
            turn._vetoed.add(result.id)
            error = ErrorInfo("E_BLOCKED", verdict.guidance or verdict.reply or _WITHHELD)
            result = replace(result, result=None, error=error)
        return ResultDecision("replace", result, render_result(result, None))

    def _words(self, verdict: Verdict) -> str:
        return verdict.reply if verdict.reply and verdict.reply.strip() else self.atom.refusal

    def _context(
        self, turn: TurnState, side: Side, text: str, history: History, call: ToolCall | None = None
    ) -> OrbitalContext:
        messages = [message for message in as_messages(history) if message.role != "system"]
        if call is None:
            messages = [m for m in messages if m.role != "tool" and not m.calls]
        own = call.id if call else None
        calls = list(turn._calls.items())
        position = next((i for i, (key, _) in enumerate(calls) if key == own), len(calls))
        annotations = turn._call_annotations.get(own or "") if side == "result" else None
        return OrbitalContext(
            side,
            text,
            tuple(messages),
            annotations or turn._annotations,
            len(turn._attempts) + 1 if side == "output" else 1,
            turn.turn_id,
            turn.conversation_id,
            call,
            self.tools.find(call.name) if call else None,
            (*turn._done, *(earlier for _, earlier in calls[:position])),
        )

    def _labels(self, turn: TurnState) -> dict[str, Any]:
        return {
            "tercel.atom.name": self.atom.name,
            "tercel.turn.id": turn.turn_id,
            "tercel.conversation.id": turn.conversation_id,
        }

    def _traced(self, turn: TurnState) -> TurnState:
        labels = self._labels(turn) | {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self.atom.name,
            "gen_ai.conversation.id": turn.conversation_id,
        }
        turn._span = start_span("tercel.turn", labels, self.atom.tracer_provider)
        return turn

    def _span(self, turn: TurnState, ctx: OrbitalContext) -> Span:
        if ctx.call and not self._chains[ctx.side]:
            return Span()
        labels = {"tercel.attempt": ctx.attempt, "gen_ai.tool.name": ctx.call and ctx.call.name}
        return turn._span.child(f"tercel.{ctx.side}", self._labels(turn) | labels)

    def _finish(self, turn: TurnState) -> TurnReport:
        ended_on_calls = turn._phase == "open" and bool(turn._call_annotations)
        if not ended_on_calls:
            turn._expect("finish_turn", "settled")
        usual: FinalAction = "paused" if turn.pending else "blocked" if turn._vetoed else "answered"
        return self._close(turn, turn._action or usual, None)

    def _abort(self, turn: TurnState, error: BaseException) -> TurnReport:
        turn._expect("abort_turn", "started", "checking", "open", "settled")
        turn._span.fail(type(error).__name__)
        turn._reply = None
        return self._close(turn, "aborted", error)

    def _close(
        self, turn: TurnState, action: FinalAction, error: BaseException | None
    ) -> TurnReport:
        text = self._recorder.text
        drafts = [result for attempt in turn._attempts for result in attempt.results]
        turn._phase = "closed"
        turn.report = TurnReport(
            turn_id=turn.turn_id,
            conversation_id=turn.conversation_id,
            atom_name=self.atom.name,
            started_at=turn._started_at,
            duration_ms=(time.perf_counter() - turn._started) * 1000,
            final_action=action,
            escalated=any(result.escalate for result in [*turn._input, *turn._checks, *drafts]),
            input=tuple(turn._input),
            output=tuple(
                OutputAttempt(text(one.draft), tuple(one.results), one.decision)
                for one in turn._attempts
            ),
            calls=tuple(turn._checks),
            user_message=text(turn._message),
            final_reply=text(turn._reply),
            error_type=None if error is None else type(error).__name__,
            error_message=None if error is None else text(str(error)),
        )
        reply = turn._reply if turn._span.wants_content else None
        turn._span.set({"tercel.final_action": action, "tercel.final_reply": reply})
        turn._span.end()
        return turn.report

    def _tell(self, report: TurnReport) -> Awaitable[object] | None:
        """Give `report` to `on_turn`, and return whatever is left to await of that."""
        try:
            returned = self.atom.on_turn(report) if self.atom.on_turn else None
        except Exception:
            _log.exception("on_turn raised")
            return None
        return returned if inspect.isawaitable(returned) else None

    async def _await_listener(self, rest: Awaitable[object] | None) -> None:
        try:
            if rest is not None:
                await rest
        except Exception:
            _log.exception("on_turn raised")


def _settle(turn: TurnState, reply: str, action: FinalAction) -> str:
    turn._phase, turn._reply, turn._action = "settled", reply, action
    return reply


def _veto(turn: TurnState, call: ToolCall, message: str) -> CallDecision:
    turn._vetoed.add(call.id)
    return CallDecision("skip", call, _not_run(call, error=ErrorInfo("E_BLOCKED", message)))


def _not_run(call: ToolCall, **outcome: Any) -> CallResult:
    return CallResult(call.name, call.arguments, call.id, **outcome)
