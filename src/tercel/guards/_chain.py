"""One side's orbitals, run in order, failing closed; and the gate that runs them on a stream.

`block` and `respond` stop the chain. After `rewrite` it goes on with the new value. It goes on
after `ask` too: otherwise an approval would skip the orbitals that come later.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import StringIO
from types import MappingProxyType
from typing import Any

from tercel.errors import MissingAnnotationsError
from tercel.guards._orbital import Annotations, Orbital, OrbitalContext, Verdict
from tercel.guards._results import OrbitalResult, Recorder
from tercel.guards._waiting import consult
from tercel.messages import CallResult
from tercel.tools import jsonable, render_result
from tercel.tracing import Span

_UNTRACED = Span()
_ON_SPANS = {
    "tercel": ("attempt",),
    "tercel.orbital": ("name", "side", "fingerprint"),
    "tercel.verdict": ("action", "reason", "has_guidance", "escalate"),
}
# Each check reads the draft from its start. Checking a long one only after it has grown by this
# share keeps the sum of them linear.
_GROWTH = 1 / 64
_BREAK = "\n\n"

_log = logging.getLogger("tercel.guards")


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

    def apply(self, one: Orbital, verdict: Verdict, after: OrbitalContext) -> None:
        if verdict.action in ("block", "respond"):
            self.stop, self.is_models = verdict, one.calls_model
        elif verdict.action == "rewrite":
            self.ctx, self.rewritten = after, True
        elif verdict.action == "ask":
            self.ask = self.ask or verdict.reply or verdict.reason or f'the guard "{one.name}" asks'
        elif verdict.guidance and after.side == "input":
            self.guidance.append(verdict.guidance)
        elif verdict.guidance and not after.partial:
            _log.warning('orbital "%s" allowed with guidance, which only input can use', one.name)


class Chain:
    def __init__(self, orbitals: Sequence[Orbital], recorder: Recorder, observe: bool) -> None:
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
        self, ctx: OrbitalContext, results: list[OrbitalResult], span: Span = _UNTRACED
    ) -> Outcome:
        """Each result joins `results` at once, so a cancelled chain still tells what it found."""
        outcome, keep = Outcome(ctx, annotations=dict(ctx.annotations)), self._recorder.keep
        for one, fingerprint, observed in self._links:
            if ctx.partial and observed and one.lookahead is None:
                continue
            shown = replace(outcome.ctx, annotations=MappingProxyType(dict(outcome.annotations)))
            with span.child(f"tercel.orbital {one.name}", {}) as own:
                started = time.perf_counter()
                verdict, after, error = await _consult(one, shown, own)
                result = OrbitalResult(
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
                    error_message=None if error is None else keep(str(error)),
                    error_policy=None if error is None else one.on_error,
                    guidance=keep(verdict.guidance),
                    reply=keep(verdict.reply),
                    annotations=keep(jsonable(verdict.annotations)),
                    call_id=ctx.call.id if ctx.call else None,
                    observed=observed,
                )
                _describe(own, result)
            results.append(result)
            if error is None:
                outcome.annotations[one.name] = verdict.annotations
            if observed:
                continue
            outcome.apply(one, verdict, after)
            if outcome.stop:
                break
            if ctx.partial and one.lookahead:
                # Cut here and not at the end: a later rewrite may lengthen what is unsettled.
                outcome.ctx = replace(outcome.ctx, message=outcome.ctx.message[: -one.lookahead])
        return outcome


async def _consult(
    one: Orbital, ctx: OrbitalContext, span: Span
) -> tuple[Verdict, OrbitalContext, BaseException | None]:
    """The orbital's verdict and the context that it leaves, or its policy's verdict and why."""
    if missing := [name for name in one.reads if name not in ctx.annotations]:
        lack = f'"{missing[0]}" left no annotations for "{one.name}".'
        answer: object = MissingAnnotationsError(lack)
    else:
        answer = await consult(one, ctx, span)
    if isinstance(answer, Verdict):
        try:
            return answer, _after(ctx, answer), None
        except Exception as error:
            answer = error
    if not isinstance(answer, BaseException):
        answer = TypeError(f"an orbital must return a Verdict, not {type(answer).__name__}")
    _log.warning('orbital "%s" failed with %s', one.name, type(answer).__name__)
    _log.debug('orbital "%s" failed', one.name, exc_info=answer)
    return Verdict(one.on_error, reason="orbital_error"), ctx, answer


def _after(ctx: OrbitalContext, verdict: Verdict) -> OrbitalContext:
    """`ctx` as `verdict` leaves it. Raises if the verdict does not fit the side."""
    if verdict.action == "ask" and ctx.side != "call":
        raise TypeError(f"only a call can be approved, not the {ctx.side} side")
    if verdict.action != "rewrite":
        return ctx
    value = verdict.value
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
    for group, names in _ON_SPANS.items():
        span.set({f"{group}.{name}": getattr(result, name) for name in names})
    span.set({"tercel.verdict.observed": result.observed or None})
    if result.error_type:
        span.fail(result.error_type)


class OutputGate:
    """Lets a draft's text out once the output orbitals have passed it, and never before.

    Feed it the model's text, show what it returns, and end with `finish`. It only holds text back:
    `Engine.run_output` has the last word, on the whole draft. So a verdict that more text overturns
    (a word that was the start of a longer one) costs nothing but a wait.
    """

    def __init__(self, chain: Chain, ctx: OrbitalContext) -> None:
        self._chain = chain
        self._lookahead = chain.lookahead
        self._ctx = replace(ctx, partial=True)
        # Buffers, since adding to a string would copy all of it for each piece.
        self._draft, self._shown, self._checked_chars = StringIO(), StringIO(), 0
        self._needs_break = False

    @property
    def shown(self) -> str:
        """All that it has let out of the current draft."""
        return self._shown.getvalue()

    async def feed(self, text: str) -> str:
        """Take the next piece of the draft, and return what may now be shown."""
        if not self._chain.enforces:
            return self._let_out(text)
        self._draft.write(text)
        chars = self._draft.tell()
        is_due = chars >= self._checked_chars * (1 + _GROWTH)
        if self._lookahead is None or chars <= self._lookahead or not is_due:
            return ""
        self._checked_chars = chars
        outcome = await self._chain.run(replace(self._ctx, message=self._draft.getvalue()), [])
        return "" if outcome.stop else self._release(outcome.ctx.message)

    def restart(self) -> None:
        """Drop what is held, for a new draft after a regeneration or a step of calls."""
        self._needs_break |= bool(self.shown)
        self._draft, self._shown, self._checked_chars = StringIO(), StringIO(), 0

    def finish(self, reply: str) -> str:
        """What is left to show of the settled `reply`; all of it, if it replaces what was shown."""
        shown = self.shown
        if shown.rstrip().endswith(reply.strip()):
            return ""
        if reply.startswith(shown.lstrip()):
            return self._let_out(reply.removeprefix(shown.lstrip()))
        if not reply.startswith(shown):
            self.restart()
        return self._release(reply)

    def _release(self, passed: str) -> str:
        shown = self.shown
        return self._let_out(passed[len(shown) :]) if passed.startswith(shown) else ""

    def _let_out(self, text: str) -> str:
        if not text:
            return ""
        self._shown.write(text)
        gap, self._needs_break = _BREAK if self._needs_break else "", False
        return gap + text
