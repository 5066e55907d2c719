"""The engine: every decision about a turn, whichever framework runs it.

A turn goes `start_turn`, `run_input`, then any number of `run_call` and `run_result`, `run_output`
until it settles, and `finish_turn`; `abort_turn` ends it at any point. A step whose side has no
orbitals never suspends, so the native agent can take it with no event loop.
"""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Awaitable, Mapping
from typing import Any, Literal

from tercel.errors import CallError
from tercel.guards._calls import CallSides
from tercel.guards._chain import Outcome
from tercel.guards._containment import contained
from tercel.guards._decisions import InputDecision, OutputDecision
from tercel.guards._gate import OutputGate
from tercel.guards._reports import FinalAction, OutputAttempt, TurnReport
from tercel.guards._sides import History
from tercel.guards._turn import Attempt, TurnState, load_turn, new_id
from tercel.messages import Message, as_messages
from tercel.routing._checking import check_size
from tercel.tracing import start_span

Ending = Literal["paused", "answered"]

_log = logging.getLogger("tercel.guards")
_listening: set[object] = set()  # A loop holds its tasks only weakly.


class Engine(CallSides):
    """Runs an atom's orbitals. Steps taken out of order raise `RuntimeError`.

    Attributes:
        atom: the atom that it was made from.
        tools: the atom's tools, with its marks.
    """

    def start_turn(self, *, conversation_id: str | None = None, tainted: bool = False) -> TurnState:
        """`tainted` is the last turn's `is_tainted`, for a history that may have lost the cause."""
        return self._traced(TurnState(new_id(), conversation_id or new_id(), _is_tainted=tainted))

    def resume_turn(self, saved: Mapping[str, Any]) -> TurnState:
        """Go on, past its input, with the paused turn whose `save()` gave `saved`."""
        turn = load_turn(saved)
        turn._phase = "open"
        return self._traced(turn)

    async def run_input(
        self, turn: TurnState, *, message: str, history: History = ()
    ) -> InputDecision:
        """Check the user's `message`. `history` is what came before it.

        A message past the connector's `limits` raises `E_LIMIT`, and no orbital reads it.
        """
        turn._expect("run_input", "started")
        check_size([Message("user", message)], self.atom.connector.limits)
        turn._phase, turn._message = "checking", message
        history = as_messages(history)
        turn._is_tainted = self._is_tainted(turn, history)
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
        """Announce a model call, and return a gate for its text, to be shown while it is written.

        This ends the step before it. A call of that step that has no result never ran, and its
        approval lapses.
        """
        turn._expect("open_gate", "open")
        turn._forget(*turn._calls, *turn._questions)
        return OutputGate(self._chains["output"], self._context(turn, "output", "", history))

    def reopen_output(self, turn: TurnState) -> None:
        """Permit more checks, when the framework calls the model after a settled reply."""
        turn._expect("reopen_output", "settled")
        if not turn._attempts:
            raise RuntimeError("reopen_output was called on a turn that its input settled.")
        turn._phase, turn._action, turn._reply = "open", None, None

    async def finish_turn(self, turn: TurnState, *, ending: Ending | None = None) -> TurnReport:
        """End a turn that has its reply, that ended on calls, or that waits for approval.

        `ending` is for what only the framework knows: that it has `paused` the run itself, or has
        `answered` with something other than text. A reply that is settled keeps its action.
        """
        report = self._finish(turn, ending)
        await self._await_listener(self._tell(report))
        return report

    async def abort_turn(self, turn: TurnState, error: BaseException) -> TurnReport:
        """End a turn that failed or was cancelled. The connector then raises `error`."""
        import asyncio

        report = self._abort(turn, error)
        if rest := self._tell(report):
            _listening.add(task := asyncio.ensure_future(self._await_listener(rest)))
            task.add_done_callback(_listening.discard)
            await asyncio.wait([task], timeout=listener_seconds(error))
        return report

    def _decide_input(self, turn: TurnState, outcome: Outcome) -> InputDecision:
        atom, verdict = self.atom, outcome.stop
        turn._annotations, turn._phase = outcome.annotations, "open"
        if verdict is None:
            turn.guidance = tuple(outcome.guidance)
            return InputDecision("proceed", outcome.ctx.message, guidance=turn.guidance)
        if verdict.guidance:
            turn._is_refusing = True
            turn.guidance = (*outcome.guidance, atom.blocked_guidance, verdict.guidance)
            return InputDecision(
                "guided_refusal",
                atom.blocked_placeholder,
                guidance=turn.guidance,
                redact_user_message=True,
            )
        blocked = verdict.action == "block"
        reply = _settle(turn, self._words(verdict), "blocked" if blocked else "orbital_response")
        message = atom.blocked_placeholder if blocked else outcome.ctx.message
        return InputDecision("reply", message, reply=reply, redact_user_message=blocked)

    def _decide_output(self, turn: TurnState, outcome: Outcome) -> OutputDecision:
        verdict, text = outcome.stop, outcome.ctx.message
        action: FinalAction
        if verdict is None:
            action = _spoken(turn)
        elif not verdict.guidance:
            text = self._words(verdict)
            action = "blocked" if verdict.action == "block" else "orbital_response"
        elif turn._retries < self.atom.max_retries:
            turn._retries += 1
            turn._phase, turn.guidance = "open", (*turn.guidance, verdict.guidance)
            return OutputDecision("regenerate", guidance=turn.guidance)
        else:
            text, action = self.atom.refusal, "fallback_refusal"
        is_changed = verdict is not None or outcome.rewritten
        _settle(turn, text, action)
        return OutputDecision("replace" if is_changed else "accept", text, guidance=turn.guidance)

    def _traced(self, turn: TurnState) -> TurnState:
        labels = self._labels(turn) | {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self.atom.name,
            "gen_ai.conversation.id": turn.conversation_id,
        }
        turn._span = start_span("tercel.turn", labels, self.atom.tracer_provider)
        return turn

    def _finish(self, turn: TurnState, ending: Ending | None) -> TurnReport:
        turn._expect("finish_turn", "open" if ending or turn.can_finish else "settled", "settled")
        action: FinalAction
        if ending == "paused" or turn.pending:
            action = "paused"
        elif turn._action:
            action = turn._action
        elif ending:
            action = _spoken(turn)
        else:
            action = "blocked" if turn._vetoed else "answered"
        return self._close(turn, action, None)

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
                await contained(rest)
        except Exception:
            _log.exception("on_turn raised")


def listener_seconds(error: BaseException) -> float:
    """How long an aborted turn waits for `on_turn`, which then runs on. Ctrl-C must be prompt."""
    return 5.0 if isinstance(error, Exception) else 0.5


def _settle(turn: TurnState, reply: str, action: FinalAction) -> str:
    turn._phase, turn._reply, turn._action = "settled", reply, action
    return reply


def _spoken(turn: TurnState) -> FinalAction:
    return "guided_refusal" if turn.is_refusing else "answered"
