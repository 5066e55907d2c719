"""The engine for async code and for blocking code. All of the guards' waiting is done here.

A turn goes `start_turn`, `run_input`, then any number of steps and results, `run_output` until it
settles, and `finish_turn`; `abort_turn` ends it at any point.
"""

from __future__ import annotations

import inspect
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

from tercel._runtime import call_either, drain, settle, submit, wait
from tercel._settings import require_type
from tercel.errors import TercelConfigError, TercelError
from tercel.guards._chain import Approve, Chain, Consult, Failed, Flow, Request
from tercel.guards._engine import Ask, BaseEngine, tool_span
from tercel.guards._gate import Gate
from tercel.guards._orbital import Orbital, OrbitalContext, as_orbitals, validate_chain
from tercel.guards._results import (
    CallDecision,
    InputDecision,
    OrbitalResult,
    OutputDecision,
    Recorder,
    ResultDecision,
    TurnReport,
)
from tercel.guards._settings import DEFAULT_REFUSAL
from tercel.guards._state import Ending, History, TurnState
from tercel.guards._step import Step, check_step
from tercel.messages import CallResult, ToolCall
from tercel.tools import ToolLike, execute, render_result
from tercel.tracing import start_span

T = TypeVar("T")
TextSide = Literal["input", "output"]

_SLACK_SECONDS = 5

_log = logging.getLogger("tercel.guards")
_listening: set[object] = set()  # A loop holds its tasks only weakly.


class OutputGate(Gate):
    """Feed it the model's text, show what it returns, and end with `finish`."""

    async def feed(self, text: str) -> str:
        """Take the next piece of the draft, and return what may now be shown."""
        return await drive(self.check(text))


class Engine(BaseEngine):
    """Runs an atom's orbitals. Steps taken out of order raise `RuntimeError`.

    Attributes:
        atom: the atom whose `create_engine` made it.
        tools: the atom's tools, with its marks.
    """

    async def run_input(
        self, turn: TurnState, *, message: str, history: History = ()
    ) -> InputDecision:
        """Check the user's `message`. `history` is what came before it.

        A message past the connector's `limits` raises `E_LIMIT`, and no orbital reads it.
        """
        return await drive(self.check_input(turn, message, history))

    def open_gate(self, turn: TurnState, *, history: History = ()) -> OutputGate:
        """Announce a model call, and return a gate for its text, to be shown while it is written.

        This ends the step before it, whose approvals lapse.
        """
        turn.expect("open_gate", "open")
        turn.end_step()
        return OutputGate(self._chains["output"], turn.context("output", "", history))

    async def run_step(
        self,
        turn: TurnState,
        *,
        calls: Sequence[ToolCall],
        history: History = (),
        answers: Mapping[str, bool] | None = None,
        tools: Mapping[str, ToolLike] | None = None,
        ask: Ask = None,
        unusable: Collection[str] = (),
    ) -> Step:
        """`run_call` for each of a response's calls. `answers` go by id, and `tools` by name.

        `unusable` are the ids of calls that the framework will refuse itself, as it does one to an
        unknown tool. They get no decision, and count as failed.
        """
        return await drive(check_step(self, turn, calls, history, answers, tools, ask, unusable))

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
        return await drive(self.check_call(turn, call, history, approved, tool, ask))

    async def run_result(
        self,
        turn: TurnState,
        *,
        result: CallResult,
        history: History = (),
        tool: ToolLike | None = None,
    ) -> ResultDecision:
        """Check what a call returned, or its error. `tool` is as for `run_call`."""
        return await drive(self.check_result(turn, result, history, tool))

    async def run_output(
        self, turn: TurnState, *, reply: str, history: History = ()
    ) -> OutputDecision:
        """Check a draft. `history` holds the user's message. A blank draft raises `E_EMPTY`."""
        return await drive(self.check_output(turn, reply, history))

    async def screen(self, turn: TurnState, *, text: str, history: History = ()) -> str:
        """What a person may be given of `text`, which no model wrote or can write again.

        The output orbitals check it, and the turn stays as open or as paused as it was.
        """
        return await drive(self.check_text(turn, text, history))

    async def finish_turn(self, turn: TurnState, *, ending: Ending | None = None) -> TurnReport:
        """End a turn that has its reply, that ended on calls, or that waits for approval.

        `ending` is for what only the framework knows: that it has `paused` the run itself, or has
        `answered` with something other than text. A reply that is settled keeps its action.
        """
        report = turn.finish(ending, self.atom.name, self._recorder)
        if rest := _tell(self, report):
            await _listen(rest)
        return report

    async def abort_turn(self, turn: TurnState, error: BaseException) -> TurnReport:
        """End a turn that failed or was cancelled. The connector then raises `error`."""
        import asyncio

        report = turn.abort(error, self.atom.name, self._recorder)
        if rest := _tell(self, report):
            _listening.add(task := asyncio.ensure_future(_listen(rest)))
            task.add_done_callback(_listening.discard)
            await asyncio.wait([task], timeout=_listener_seconds(error))
        return report


@dataclass(frozen=True)
class BlockingTurn:
    """One turn's steps, as those of `Engine` but blocking. Built-in checks need no event loop."""

    engine: Engine
    state: TurnState

    def input(self, message: str, history: History) -> InputDecision:
        return _block(self.engine.check_input(self.state, message, history))

    def feed(self, gate: OutputGate, text: str) -> str:
        return _block(gate.check(text))

    def output(self, reply: str, history: History) -> OutputDecision:
        return _block(self.engine.check_output(self.state, reply, history))

    def screen(self, text: str, history: History) -> str:
        return _block(self.engine.check_text(self.state, text, history))

    def step(
        self,
        calls: Sequence[ToolCall],
        history: History,
        *,
        answers: Mapping[str, bool] | None = None,
        tools: Mapping[str, ToolLike] | None = None,
    ) -> Step:
        return _block(check_step(self.engine, self.state, calls, history, answers, tools))

    def call(
        self,
        call: ToolCall,
        history: History,
        *,
        approved: bool | None = None,
        tool: ToolLike | None = None,
        ask: Ask = None,
    ) -> CallDecision:
        return _block(self.engine.check_call(self.state, call, history, approved, tool, ask))

    def result(
        self, result: CallResult, history: History, *, tool: ToolLike | None = None
    ) -> ResultDecision:
        return _block(self.engine.check_result(self.state, result, history, tool))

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
        report = self.state.finish(ending, self.engine.atom.name, self.engine._recorder)
        if rest := _tell(self.engine, report):
            wait(_listen(rest))
        return report

    def abort(self, error: BaseException) -> TurnReport:
        report = self.state.abort(error, self.engine.atom.name, self.engine._recorder)
        if rest := _tell(self.engine, report):
            # `wait` would cancel the listener along with a caller that was cancelled.
            futures.wait([submit(_listen(rest))], _listener_seconds(error))
        return report


@dataclass(frozen=True)
class CheckResult:
    """True if the text may pass.

    Attributes:
        text: what to use: the text after any rewrites, or else the orbital's reply or a refusal.
        reason: that of the verdict which stopped it.
    """

    allowed: bool
    text: str
    _: KW_ONLY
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
    if side not in ("input", "output"):
        raise TercelConfigError(f'side must be "input" or "output", not {side!r}.')
    chain = as_orbitals("orbitals", [orbitals] if isinstance(orbitals, Orbital) else orbitals)
    validate_chain(chain, side, ())
    results: list[OrbitalResult] = []
    with start_span(f"tercel.{side}", {}) as span:
        ctx = OrbitalContext(side, text)
        outcome = await drive(Chain(chain, Recorder("full")).run(ctx, span, results.append))
    if (verdict := outcome.stop) is None:
        return CheckResult(True, outcome.ctx.message, reason=None, results=tuple(results))
    reply = verdict.reply or DEFAULT_REFUSAL
    return CheckResult(False, reply, reason=verdict.reason, results=tuple(results))


async def drive(flow: Flow[T], *, is_blocking: bool = False) -> T:
    resume: Callable[[Any], Request] = flow.send
    answer: object = None
    while True:
        try:
            request = resume(answer)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            answer = _serve_blocking(request) if is_blocking else await _serve(request)
            resume = flow.send
        except BaseException as error:
            answer, resume = error, flow.throw


def _block(flow: Flow[T]) -> T:
    result: T = drain(drive(flow, is_blocking=True).__await__())  # It never suspends.
    return result


async def _serve(request: Request) -> object:
    if isinstance(request, Consult):
        with request.span.current():
            return await _within_timeout(request.orbital, request.ctx)
    if isinstance(request, Approve):
        return await _contained(lambda: call_either(*request))
    return await request


def _serve_blocking(request: Request) -> object:
    if isinstance(request, Approve) and threading.current_thread() is threading.main_thread():
        # It usually waits in `input()`. Ctrl-C reaches only the main thread, and any other would
        # be left waiting, to take the next line that is typed.
        try:
            answer = request.function(request.call, request.reason)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Failed(error)
        return wait(_contained(lambda: answer)) if inspect.isawaitable(answer) else answer
    # An orbital's own timeout needs the loop, which a tool or an orbital may be blocking.
    seconds = (isinstance(request, Consult) and request.orbital.timeout) or math.inf
    if not settle(future := submit(_serve(request)), seconds + _SLACK_SECONDS):
        raise TercelError(
            "the guards gave no verdict, because their event loop is blocked.",
            code="E_GUARD_TIMEOUT",
            hint="an async tool or orbital is blocking; write it as a plain function.",
        )
    return future.result()


async def _within_timeout(one: Orbital, ctx: OrbitalContext) -> object:
    import asyncio

    # `asyncio.timeout` would wait for an orbital that ignores its cancellation.
    started = time.monotonic()
    task = asyncio.create_task(_contained(lambda: one.check(ctx)))
    try:
        await asyncio.wait([task], timeout=one.timeout)
        # One that blocked the loop is done by now, however long it took.
        if not task.done() or (one.timeout and time.monotonic() - started > one.timeout):
            return Failed(TimeoutError(f"no verdict within {one.timeout:g} s"))
        return Failed(asyncio.CancelledError()) if task.cancelled() else task.result()
    finally:
        task.cancel()


async def _contained(hook: Callable[[], Awaitable[object]]) -> object:
    """What a user's hook gives, or `Failed`. Only Ctrl-C and our own cancellation get out."""
    import asyncio

    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    try:
        return await hook()
    except Exception as error:
        return Failed(error)
    except BaseException as error:
        is_collected = asyncio.current_task(loop) is not task
        is_cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        if is_collected or is_cancelled or isinstance(error, KeyboardInterrupt):
            raise
        return Failed(error)


def _tell(engine: Engine, report: TurnReport) -> Awaitable[object] | None:
    """Give `report` to `on_turn`, and return whatever is left to await of that."""
    try:
        returned = engine.atom.on_turn(report) if engine.atom.on_turn else None
    except Exception:
        _log.exception("on_turn raised")
        return None
    return returned if inspect.isawaitable(returned) else None


async def _listen(rest: Awaitable[object]) -> None:
    if isinstance(outcome := await _contained(lambda: rest), Failed):
        _log.error("on_turn raised", exc_info=outcome.error)


def _listener_seconds(error: BaseException) -> float:
    """How long an aborted turn waits for `on_turn`, which then runs on. Ctrl-C must be prompt."""
    return 5.0 if isinstance(error, Exception) else 0.5
