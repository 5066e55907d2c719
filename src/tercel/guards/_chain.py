"""One side's orbitals, run in order, failing closed.

`block` and `respond` stop the chain. After `rewrite` it goes on with the new value. It goes on
after `ask` too: otherwise an approval would skip the orbitals that come later.

Nothing here waits. A *flow* is a generator that yields what it needs done and is sent the outcome,
and `_drivers` does the waiting.
"""

from __future__ import annotations

import copy
import json
import logging
import time
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from tercel.errors import MissingAnnotationsError
from tercel.guards._orbital import Annotations, Orbital, OrbitalContext, Side, Verdict, is_instant
from tercel.guards._results import OrbitalResult, Recorder
from tercel.guards._settings import Approver
from tercel.messages import CallResult, ToolCall
from tercel.tools import jsonable, render_result
from tercel.tracing import Span

T = TypeVar("T")

_log = logging.getLogger("tercel.guards")


class Consult(NamedTuple):
    """Run `orbital.check` within its timeout. The flow is sent what it returns, or `Failed`."""

    orbital: Orbital
    ctx: OrbitalContext
    span: Span


class Approve(NamedTuple):
    """Call the atom's `approve`. The flow is sent what it returns, or `Failed`."""

    function: Approver
    call: ToolCall
    reason: str


class Failed(NamedTuple):
    error: BaseException


Request = Consult | Approve | Awaitable[Any]
Flow = Generator[Request, Any, T]


@dataclass
class Outcome:
    """What a chain came to.

    Attributes:
        ctx: holds what came out of the rewrites.
        stop: the verdict that ended it.
        is_models: an orbital that calls a model gave `stop`, so that model may have worded it.
        ask: why the first orbital that asks does so, in words for a person.
    """

    ctx: OrbitalContext
    stop: Verdict | None = None
    is_models: bool = False
    ask: str | None = None
    rewritten: bool = False
    guidance: list[str] = field(default_factory=list)
    annotations: dict[str, Annotations] = field(default_factory=dict)


class Chain:
    def __init__(
        self, orbitals: Sequence[Orbital], recorder: Recorder, *, observe: bool = False
    ) -> None:
        self._links = [(one, one.fingerprint(), observe or one.observe) for one in orbitals]
        self._recorder = recorder

    def __bool__(self) -> bool:
        return bool(self._links)

    @property
    def lookahead(self) -> int | None:
        """How much of a growing text is not yet settled; `None` if all of it."""
        needs = [one.lookahead for one, _, observed in self._links if not observed]
        return None if None in needs else sum(filter(None, needs))

    @property
    def enforces(self) -> bool:
        return not all(observed for _, _, observed in self._links)

    def run(
        self, ctx: OrbitalContext, span: Span, record: Callable[[OrbitalResult], object]
    ) -> Flow[Outcome]:
        """Each result goes to `record` at once, so a cancelled chain still tells what it found."""
        outcome = Outcome(ctx, annotations=dict(ctx.annotations))
        for one, fingerprint, observed in self._links:
            if ctx.partial and observed and one.lookahead is None:
                continue
            shown = replace(outcome.ctx, annotations=MappingProxyType(dict(outcome.annotations)))
            with span.child(f"tercel.orbital {one.name}", {}) as own:
                started = time.perf_counter()
                verdict, after, error = yield from _consult(one, shown, own)
                result = self._result(one, fingerprint, shown, verdict, error, observed, started)
                _describe(own, result)
            record(result)
            if error is None:
                outcome.annotations[one.name] = verdict.annotations
            if not observed and _apply(outcome, one, verdict, after):
                break
            if ctx.partial and not observed and one.lookahead:
                # Cut here and not at the end: a later rewrite may lengthen what is unsettled.
                outcome.ctx = replace(outcome.ctx, message=outcome.ctx.message[: -one.lookahead])
        return outcome

    def _result(
        self,
        one: Orbital,
        fingerprint: str,
        ctx: OrbitalContext,
        verdict: Verdict,
        error: BaseException | None,
        observed: bool,
        started: float,
    ) -> OrbitalResult:
        recorder = self._recorder
        return OrbitalResult(
            name=one.name,
            side=ctx.side,
            kind=type(one).__name__,
            fingerprint=fingerprint,
            action=verdict.action,
            reason=verdict.reason,
            has_guidance=bool(verdict.guidance),
            escalate=verdict.escalate,
            attempt=ctx.attempt,
            duration_ms=(time.perf_counter() - started) * 1000,
            error_type=None if error is None else type(error).__name__,
            error_message=None if error is None else recorder.text(str(error)),
            error_policy=None if error is None else one.on_error,
            guidance=recorder.text(verdict.guidance),
            reply=recorder.text(verdict.reply),
            annotations=recorder.annotations(verdict.annotations),
            call_id=ctx.call.id if ctx.call else None,
            observed=observed,
        )


def _apply(outcome: Outcome, one: Orbital, verdict: Verdict, after: OrbitalContext) -> bool:
    """Act on `verdict`, and say whether it ends the chain."""
    if verdict.action in ("block", "respond"):
        outcome.stop, outcome.is_models = verdict, one.calls_model
    elif verdict.action == "rewrite":
        outcome.ctx, outcome.rewritten = after, True
    elif verdict.action == "ask":
        outcome.ask = (
            outcome.ask or verdict.reply or verdict.reason or f'the guard "{one.name}" asks'
        )
    elif verdict.guidance and after.side == "input":
        outcome.guidance.append(verdict.guidance)
    elif verdict.guidance and not after.partial:
        _log.warning('orbital "%s" allowed with guidance, which only input can use', one.name)
    return outcome.stop is not None


def _consult(
    one: Orbital, ctx: OrbitalContext, span: Span
) -> Flow[tuple[Verdict, OrbitalContext, BaseException | None]]:
    """The orbital's verdict and the context that it leaves, or its policy's verdict and why."""
    answer: object
    if missing := [name for name in one.reads if name not in ctx.annotations]:
        lack = f'"{missing[0]}" left no annotations for "{one.name}".'
        answer = Failed(MissingAnnotationsError(lack))
    elif is_instant(one, len(ctx.message)):
        answer = _at_once(one, ctx)
    else:
        answer = yield Consult(one, _shielded(ctx), span)
    if not isinstance(answer, Failed):
        try:
            verdict = _fitting(answer, ctx.side)
            after = _rewritten(ctx, verdict.value) if verdict.action == "rewrite" else ctx
            return verdict, after, None
        except Exception as error:
            answer = Failed(error)
    _log.warning('orbital "%s" failed with %s', one.name, type(answer.error).__name__)
    _log.debug('orbital "%s" failed', one.name, exc_info=answer.error)
    return Verdict(one.on_error, reason="orbital_error"), ctx, answer.error


def _at_once(one: Orbital, ctx: OrbitalContext) -> object:
    try:
        one.check(ctx).send(None)
    except StopIteration as stop:
        return stop.value
    except Exception as error:
        return Failed(error)
    raise RuntimeError(f'the instant check of "{one.name}" was suspended.')


def _fitting(answer: object, side: Side) -> Verdict:
    if not isinstance(answer, Verdict):
        raise TypeError(f"an orbital must return a Verdict, not {type(answer).__name__}")
    if answer.action == "ask" and side != "call":
        raise TypeError(f"only a call can be approved, not the {side} side")
    return answer


def _shielded(ctx: OrbitalContext) -> OrbitalContext:
    """Arguments change only by a verdict, so that what runs is what every orbital judged."""
    if ctx.call is None:
        return ctx
    return replace(ctx, call=replace(ctx.call, arguments=copy.deepcopy(ctx.call.arguments)))


def _rewritten(ctx: OrbitalContext, value: Any) -> OrbitalContext:
    if ctx.call is None:
        if not isinstance(value, str) or not (value.strip() or ctx.partial):
            raise TypeError(f"the {ctx.side} side must be rewritten to text that is not blank")
        return replace(ctx, message=value)
    if isinstance(ctx.call, CallResult):
        result = with_result(ctx.call, value)
        return replace(ctx, call=result, message=render_result(result, None))
    if not isinstance(value, Mapping):
        raise TypeError(f"arguments must be rewritten to a dict, not {type(value).__name__}")
    arguments = ctx.tool.coerce(jsonable(value)) if ctx.tool else jsonable(value)
    return replace(ctx, call=replace(ctx.call, arguments=arguments), message=as_json(arguments))


def with_result(call: CallResult, value: Any) -> CallResult:
    """`call` with `value` for what came of it. A failure stays one, with `value` as its message."""
    if call.error is None:
        return replace(call, result=value)
    text = render_result(replace(call, result=value, error=None), None).removeprefix("error: ")
    return replace(call, error=replace(call.error, message=text, cause=None))


def as_json(arguments: Mapping[str, Any]) -> str:
    return json.dumps(jsonable(arguments), ensure_ascii=False)


def _describe(span: Span, result: OrbitalResult) -> None:
    span.set(
        {
            "tercel.orbital.name": result.name,
            "tercel.orbital.side": result.side,
            "tercel.orbital.fingerprint": result.fingerprint,
            "tercel.attempt": result.attempt,
            "tercel.verdict.action": result.action,
            "tercel.verdict.reason": result.reason,
            "tercel.verdict.has_guidance": result.has_guidance,
            "tercel.verdict.escalate": result.escalate,
            "tercel.verdict.observed": result.observed or None,
        }
    )
    if result.error_type:
        span.fail(result.error_type)
