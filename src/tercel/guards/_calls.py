"""The engine's call and result sides, with approval and the rule on untrusted results."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tercel._runtime import call_either
from tercel.errors import CallError, ErrorInfo
from tercel.guards import _provenance as provenance
from tercel.guards._chain import Outcome, as_json, with_result
from tercel.guards._containment import contained
from tercel.guards._decisions import CallDecision, ResultDecision
from tercel.guards._orbital import OrbitalContext
from tercel.guards._reports import OrbitalResult
from tercel.guards._sides import History, Sides
from tercel.guards._turn import Approver, Question, TurnState
from tercel.guards._verdict import Verdict
from tercel.messages import CallResult, ToolCall
from tercel.tools import Tool, ToolLike, as_tool, jsonable, render_result
from tercel.tracing import Span

if TYPE_CHECKING:
    from tercel.guards._serving import Client

Ask = str | Callable[[ToolCall], Awaitable[str | None]] | None

_DENIED = "The call was not approved, so it was not made."
_WITHHELD = "The call was made, but its result is withheld."

_log = logging.getLogger("tercel.guards")


class CallSides(Sides):
    _client: Client | None = None

    async def run_call(
        self,
        turn: TurnState,
        *,
        call: ToolCall,
        history: History = (),
        approved: bool | None = None,
        tool: ToolLike | None = None,
        ask: Ask = None,
    ) -> CallDecision:
        """Check a call as the model made it. Several may be checked at once.

        After a pause, check it again with the person's answer as `approved`. An orbital may still
        block it then, but what runs is the very call that the person was shown. An answer is for
        that one call: another with the same id is asked about anew.

        Args:
            tool: describes the framework's own tool, so that its arguments are validated too.
            ask: why the framework itself wants a person's approval, or an async function that
                tells from the call as it would run. The atom's `approve` does not answer this.
        """
        turn._expect("run_call", "open")
        known = self._tool(turn, call.name, tool)
        try:
            if known:  # Orbitals must judge the values that it gets.
                call = replace(call, arguments=known.coerce(call.arguments))
        except CallError as invalid:
            turn._forget(call.id)
            turn._call_annotations[call.id] = turn._annotations
            return CallDecision("skip", call, result=_not_run(call, error=invalid.info), tool=known)
        answered = turn._take_answer(call, approved)
        ctx = self._context(turn, "call", as_json(call.arguments), history, call, known)
        turn._is_tainted = self._is_tainted(turn, ctx.history)
        turn._calls[call.id] = call  # It counts for checks that start while this one runs.
        with self._span(turn, ctx) as span:
            outcome = Outcome(ctx, stop=Verdict.block())
            if not turn.is_refusing:
                outcome = await self._chains["call"].run(ctx, span, turn._checks.append)
            decision = await self._decide_call(turn, call, outcome, answered, ask)
            span.set({"tercel.decision.kind": decision.kind})
        turn._call_annotations[call.id] = outcome.annotations
        if decision.kind == "skip":
            turn._calls.pop(call.id, None)
        else:
            turn._calls[call.id] = decision.call
        return replace(decision, tool=known)

    async def run_result(
        self,
        turn: TurnState,
        *,
        result: CallResult,
        history: History = (),
        tool: ToolLike | None = None,
    ) -> ResultDecision:
        """Check what a call returned, or its error. `tool` is as for `run_call`."""
        turn._expect("run_result", "open")
        if result.id in turn._calls and not self.tools.find(result.name):
            # The framework ran it, so its span can only be told afterwards.
            started_ns = time.time_ns() - int(result.latency_ms * 1e6)
            with tool_span(turn, result, started_ns) as own:
                if result.error:
                    own.fail(result.error.code)
        known = self._tool(turn, result.name, tool)
        ctx = self._context(turn, "result", render_result(result, None), history, result, known)
        turn._is_tainted = self._is_tainted(turn, (), [result])
        with self._span(turn, ctx) as span:
            outcome = await self._chains["result"].run(ctx, span, turn._checks.append)
            decision = self._decide_result(turn, outcome)
            span.set({"tercel.decision.kind": decision.kind})
        turn._done.append(decision.result)
        turn._forget(result.id)
        return decision

    def _tool(self, turn: TurnState, name: str, described: ToolLike | None) -> Tool | None:
        if (own := self.tools.find(name)) or described is None:
            return own
        if (tool := self._marked(as_tool(described))).untrusted:
            turn._untrusted.add(name)
        return tool

    async def _decide_call(
        self,
        turn: TurnState,
        proposed: ToolCall,
        outcome: Outcome,
        answered: Question | None,
        ask: Ask,
    ) -> CallDecision:
        call, verdict = outcome.ctx.call, outcome.stop
        assert call is not None
        if verdict and verdict.action == "respond":
            return CallDecision("skip", call, result=_not_run(call, result=verdict.reply))
        if verdict:
            return _veto(turn, call, verdict.guidance or self._words(verdict))
        if answered:
            shown = answered.shown
            return CallDecision("run", shown) if answered.answer else _veto(turn, shown, _DENIED)
        reason = outcome.ask or self._distrust(turn, outcome.ctx)
        if reason and (approve := turn._approve or self.atom.approve):
            answer = await _ask(approve, call, reason)
            turn._questions[call.id] = Question(proposed, call, answer, is_taken=True)
            if not answer:
                return _veto(turn, call, _DENIED)
            reason = None
        if reason := reason or (await ask(call) if callable(ask) else ask):
            turn._questions[call.id] = Question(proposed, call)
            return CallDecision("ask", call, reason=reason)
        return CallDecision("run", call)

    def _distrust(self, turn: TurnState, ctx: OrbitalContext) -> str | None:
        assert ctx.call is not None
        name = ctx.call.name
        has_effects = ctx.tool.side_effects if ctx.tool else name not in self.atom.read_only
        if self._client and self._client.is_supervised and has_effects:
            _record_question(turn, ctx.call, "autonomy", "supervised")
            return "the turn is supervised"
        if not has_effects or name in self.atom.preapproved:
            return None
        if not self._is_tainted(turn, (), ctx.earlier_calls):
            return None
        if self._client and self._client.is_spared(turn, ctx):
            return None
        _record_question(turn, ctx.call, "provenance", "untrusted_result")
        return provenance.REASON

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


def tool_span(turn: TurnState, call: ToolCall, started_ns: int | None = None) -> Span:
    labels = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
    }
    span = turn._span.child(f"execute_tool {call.name}", labels, start_ns=started_ns)
    if span.wants_content:
        span.set({"gen_ai.tool.call.arguments": as_json(call.arguments)})
    return span


def _record_question(turn: TurnState, call: ToolCall, rule: str, reason: str) -> None:
    """Report that a `rule` of the engine's own, which is no orbital, asks about `call`."""
    turn._checks.append(
        OrbitalResult(
            name=rule,
            side="call",
            kind="Engine",
            fingerprint="",
            action="ask",
            reason=reason,
            call_id=call.id,
        )
    )


async def _ask(approve: Approver, call: ToolCall, reason: str) -> bool:
    shown = ToolCall(call.name, jsonable(call.arguments), call.id)
    try:
        return await contained(call_either(approve, shown, reason)) is True
    except Exception as error:
        _log.warning("approve raised %s, which denies the call", type(error).__name__)
        return False


def _veto(turn: TurnState, call: ToolCall, message: str) -> CallDecision:
    turn._vetoed.add(call.id)
    return CallDecision("skip", call, result=_not_run(call, error=ErrorInfo("E_BLOCKED", message)))


def _not_run(call: ToolCall, **outcome: Any) -> CallResult:
    return CallResult(call.name, call.arguments, call.id, **outcome)
