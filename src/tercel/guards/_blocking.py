"""The engine for code that blocks, and the one way in which a guarded call is carried out."""

from __future__ import annotations

import math
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from tercel._runtime import settle, submit, wait
from tercel.errors import TercelError
from tercel.guards._asking import take_asking
from tercel.guards._calls import Ask, tool_span
from tercel.guards._decisions import CallDecision, InputDecision, OutputDecision, ResultDecision
from tercel.guards._engine import Ending, Engine, listener_seconds
from tercel.guards._gate import OutputGate
from tercel.guards._instant import has_no_loop, is_instant
from tercel.guards._orbital import Orbital
from tercel.guards._reports import TurnReport
from tercel.guards._turn import TurnState
from tercel.messages import CallResult, Message, ToolCall
from tercel.tools import ToolLike, execute, render_result

T = TypeVar("T")

_SLACK_SECONDS = 5


@dataclass(frozen=True)
class BlockingTurn:
    """One turn's steps, as those of `Engine` but blocking.

    A step with no orbitals, or only instant ones, needs no event loop, and gets none.
    """

    engine: Engine
    state: TurnState

    def input(self, message: str, history: Sequence[Message]) -> InputDecision:
        step = self.engine.run_input(self.state, message=message, history=history)
        return _take(step, self.engine.atom.input_orbitals, len(message))

    def output(self, reply: str, history: Sequence[Message]) -> OutputDecision:
        step = self.engine.run_output(self.state, reply=reply, history=history)
        return _take(step, self.engine.atom.output_orbitals, len(reply))

    def feed(self, gate: OutputGate, text: str) -> str:
        chars = gate._chars_to_check(text)
        return _take(gate.feed(text), self.engine.atom.output_orbitals if chars else (), chars)

    def call(
        self,
        call: ToolCall,
        history: Sequence[Message],
        *,
        approved: bool | None = None,
        tool: ToolLike | None = None,
        ask: Ask = None,
    ) -> CallDecision:
        atom = self.engine.atom
        step = self.engine.run_call(
            self.state, call=call, history=history, approved=approved, tool=tool, ask=ask
        )
        if atom.approve:
            return take_asking(step, self.state, atom.approve)
        return wait(step) if callable(ask) else _take(step, atom.call_orbitals)

    def result(
        self, result: CallResult, history: Sequence[Message], *, tool: ToolLike | None = None
    ) -> ResultDecision:
        step = self.engine.run_result(self.state, result=result, history=history, tool=tool)
        return _take(step, self.engine.atom.result_orbitals)

    def perform(
        self, decision: CallDecision, history: Sequence[Message], context: Mapping[str, Any]
    ) -> ResultDecision:
        """Carry out a `run` or a `skip` of one of the atom's tools, result orbitals included."""
        if decision.result is not None:
            return ResultDecision("replace", decision.result, render_result(decision.result, None))
        if decision.kind != "run":
            raise RuntimeError("a call that waits for approval cannot be carried out.")
        call = decision.call
        with tool_span(self.state, call) as span:
            with span.current():
                result = execute(self.engine.tools.get(call.name), call, context=context)
            if result.error:
                span.fail(result.error.code)
        return self.result(result, history)

    def finish(self, *, ending: Ending | None = None) -> TurnReport:
        report = self.engine._finish(self.state, ending)
        if rest := self.engine._tell(report):
            wait(self.engine._await_listener(rest))
        return report

    def abort(self, error: BaseException) -> TurnReport:
        report = self.engine._abort(self.state, error)
        if rest := self.engine._tell(report):
            # `wait` would cancel the listener along with a caller that was cancelled.
            futures.wait([submit(self.engine._await_listener(rest))], listener_seconds(error))
        return report


def _take(step: Coroutine[Any, Any, T], orbitals: Sequence[Orbital], chars: float = math.inf) -> T:
    """`chars` is the length of what `orbitals` will read, where that is known beforehand."""
    if not all(is_instant(one, chars) for one in orbitals):
        # Their own timeouts need the loop, which a tool or an orbital may be blocking.
        seconds = sum(one.timeout or math.inf for one in orbitals) + _SLACK_SECONDS
        future = submit(step)
        if not settle(future, min(seconds, threading.TIMEOUT_MAX)):
            raise TercelError(
                "the guards gave no verdict, because their event loop is blocked.",
                code="E_GUARD_TIMEOUT",
                hint="an async tool or orbital is blocking; write it as a plain function.",
            )
        return future.result()
    token = has_no_loop.set(True)
    try:
        step.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        has_no_loop.reset(token)
    raise RuntimeError("a step that needs no loop was suspended.")
