"""The guards for code that blocks, and for a lone string."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Unpack, get_args

from tercel._runtime import wait
from tercel._settings import require_type
from tercel.guards._chain import Chain, OutputGate
from tercel.guards._engine import Ask, Engine, StepOptions, tool_span
from tercel.guards._orbital import Orbital, OrbitalContext, require_choice, validate_chain
from tercel.guards._results import (
    CallDecision,
    InputDecision,
    OrbitalResult,
    OutputDecision,
    Recorder,
    ResultDecision,
    Step,
    TurnReport,
)
from tercel.guards._settings import DEFAULT_REFUSAL, as_orbitals
from tercel.guards._state import Ending, History, TurnState
from tercel.guards._waiting import run_blocking
from tercel.messages import CallResult, ToolCall
from tercel.tools import ToolLike, execute, render_result
from tercel.tracing import start_span

TextSide = Literal["input", "output"]


@dataclass(frozen=True)
class BlockingTurn:
    """One turn's steps, as those of `Engine` but blocking. Built-in checks need no event loop."""

    engine: Engine
    state: TurnState

    def input(self, message: str, history: History) -> InputDecision:
        return run_blocking(self.engine.run_input(self.state, message=message, history=history))

    def feed(self, gate: OutputGate, text: str) -> str:
        return run_blocking(gate.feed(text))

    def output(self, reply: str, history: History) -> OutputDecision:
        return run_blocking(self.engine.run_output(self.state, reply=reply, history=history))

    def screen(self, text: str, history: History) -> str:
        return run_blocking(self.engine.screen(self.state, text=text, history=history))

    def step(self, calls: Sequence[ToolCall], history: History, **how: Unpack[StepOptions]) -> Step:
        return run_blocking(self.engine.run_step(self.state, calls=calls, history=history, **how))

    def call(
        self,
        call: ToolCall,
        history: History,
        *,
        approved: bool | None = None,
        tool: ToolLike | None = None,
        ask: Ask = None,
    ) -> CallDecision:
        check = partial(self.engine.run_call, self.state, call=call, history=history)
        return run_blocking(check(approved=approved, tool=tool, ask=ask))

    def result(
        self, result: CallResult, history: History, *, tool: ToolLike | None = None
    ) -> ResultDecision:
        check = self.engine.run_result(self.state, result=result, history=history, tool=tool)
        return run_blocking(check)

    def perform(
        self, decision: CallDecision, history: History, context: Mapping[str, Any]
    ) -> ResultDecision:
        """Carry out a `run` or a `skip` of one of the atom's tools, result orbitals included."""
        if skipped := self.engine.start_call(self.state, decision).result:
            return ResultDecision("replace", skipped, render_result(skipped, None))
        call = decision.call
        with tool_span(self.state, call) as span:
            with span.current():
                result = execute(self.engine.tools.get(call.name), call, context=context)
            if result.error:
                span.fail(result.error.code)
        return self.result(result, history)

    def finish(self, *, ending: Ending | None = None) -> TurnReport:
        return run_blocking(self.engine.finish_turn(self.state, ending=ending))

    def abort(self, error: BaseException) -> TurnReport:
        return run_blocking(self.engine.abort_turn(self.state, error))


@dataclass(frozen=True)
class CheckResult:
    """True if the text may pass.

    Attributes:
        text: what to use: the text after any rewrites, or else the orbital's reply or a refusal.
        reason: that of the verdict which stopped it.
    """

    allowed: bool
    text: str
    reason: str | None
    results: tuple[OrbitalResult, ...]

    def __bool__(self) -> bool:
        return self.allowed


def check(
    text: str, orbitals: Orbital | Iterable[Orbital], *, side: TextSide = "input"
) -> CheckResult:
    """Run `orbitals` on `text`, as they would on a user's message or on a reply, with no agent."""
    return wait(acheck(text, orbitals, side=side))


async def acheck(
    text: str, orbitals: Orbital | Iterable[Orbital], *, side: TextSide = "input"
) -> CheckResult:
    require_type("text", text, str, "text")
    require_choice("side", side, get_args(TextSide))
    given = as_orbitals("orbitals", [orbitals] if isinstance(orbitals, Orbital) else orbitals)
    validate_chain(given, side, ())
    results: list[OrbitalResult] = []
    with start_span(f"tercel.{side}", {}) as span:
        chain = Chain(given, Recorder("full"), observe=False)
        outcome = await chain.run(OrbitalContext(side, text), results, span)
    if verdict := outcome.stop:
        return CheckResult(False, verdict.reply or DEFAULT_REFUSAL, verdict.reason, tuple(results))
    return CheckResult(True, outcome.ctx.message, None, tuple(results))
