"""One side's orbitals, run in order, failing closed.

`block` and `respond` stop the chain. After `rewrite` it goes on with the new value. It goes on
after `ask` too: otherwise an approval would skip the orbitals that come later.
"""

from __future__ import annotations

import copy
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from tercel.errors import MissingAnnotationsError
from tercel.guards._containment import Escaped, contained
from tercel.guards._instant import is_instant
from tercel.guards._orbital import Orbital, OrbitalContext
from tercel.guards._reports import OrbitalResult, Recorder
from tercel.guards._verdict import Annotations, Verdict
from tercel.messages import CallResult
from tercel.tools import jsonable, render_result
from tercel.tracing import Span

if TYPE_CHECKING:
    import asyncio

_log = logging.getLogger("tercel.guards")


@dataclass
class Outcome:
    """What a chain came to.

    Attributes:
        ctx: holds what came out of the rewrites.
        stop: the verdict that ended it.
        ask: why the first orbital that asks does so, in words for a person.
    """

    ctx: OrbitalContext
    stop: Verdict | None = None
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

    async def run(
        self, ctx: OrbitalContext, span: Span, record: Callable[[OrbitalResult], object]
    ) -> Outcome:
        """Each result goes to `record` at once, so a cancelled chain still tells what it found."""
        outcome = Outcome(ctx, annotations=dict(ctx.annotations))
        for one, fingerprint, observed in self._links:
            if ctx.partial and observed and one.lookahead is None:
                continue
            shown = replace(outcome.ctx, annotations=MappingProxyType(dict(outcome.annotations)))
            with span.child(f"tercel.orbital {one.name}", {}) as own:
                started = time.perf_counter()
                verdict, after, error = await _consult(one, shown, own)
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
        outcome.stop = verdict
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


async def _consult(
    one: Orbital, ctx: OrbitalContext, span: Span
) -> tuple[Verdict, OrbitalContext, BaseException | None]:
    """The orbital's verdict and the context that it leaves, or its policy's verdict and why."""
    try:
        if missing := [name for name in one.reads if name not in ctx.annotations]:
            raise MissingAnnotationsError(f'"{missing[0]}" left no annotations for "{one.name}".')
        with span.current():
            instant = is_instant(one, len(ctx.message))
            verdict = await (one.check(ctx) if instant else _within_timeout(one, _shielded(ctx)))
        if not isinstance(verdict, Verdict):
            raise TypeError(f"an orbital must return a Verdict, not {type(verdict).__name__}")
        if verdict.action == "ask" and ctx.side != "call":
            raise TypeError(f"only a call can be approved, not the {ctx.side} side")
        return verdict, _rewritten(ctx, verdict.value) if verdict.action == "rewrite" else ctx, None
    except Exception as raised:
        error = raised.args[0] if isinstance(raised, Escaped) else raised
    _log.warning('orbital "%s" failed with %s', one.name, type(error).__name__)
    _log.debug('orbital "%s" failed', one.name, exc_info=error)
    return Verdict(one.on_error, reason="orbital_error"), ctx, error


async def _within_timeout(one: Orbital, ctx: OrbitalContext) -> object:
    import asyncio

    async def check() -> object:
        return await contained(one.check(ctx))

    # `asyncio.timeout` would wait for an orbital that ignores its cancellation.
    started = time.monotonic()
    task = asyncio.create_task(check())
    task.add_done_callback(_retrieve)
    try:
        await asyncio.wait([task], timeout=one.timeout)
        # One that blocked the loop is done by now, however long it took.
        if not task.done() or (one.timeout and time.monotonic() - started > one.timeout):
            raise TimeoutError(f"no verdict within {one.timeout:g} s")
        if task.cancelled():
            raise Escaped(asyncio.CancelledError())
        return task.result()
    finally:
        task.cancel()


def _retrieve(task: asyncio.Task[object]) -> None:
    if not task.cancelled():
        task.exception()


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
