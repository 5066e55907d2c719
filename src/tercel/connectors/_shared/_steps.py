"""The engine's steps, put together as every connector needs them."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from tercel._runtime import acall
from tercel.errors import ErrorInfo
from tercel.guards import (
    BlockingTurn,
    CallDecision,
    Engine,
    ResultDecision,
    TurnState,
    render_guidance,
)
from tercel.messages import CallResult, Message, ToolCall, new_call_id
from tercel.tools._render import describe_exception

ResponseT = TypeVar("ResponseT")

TOOL_ASKS = "the tool asks for approval"


@dataclass(frozen=True)
class Draft(Generic[ResponseT]):
    """One response of the model: the framework's own object, and its text."""

    response: ResponseT
    text: str
    _: KW_ONLY
    has_calls: bool = False


Attempt = Callable[[str], AsyncGenerator[str | Draft[ResponseT], None]]


async def guarded_response(
    engine: Engine, turn: TurnState, history: Sequence[Message], attempt: Attempt[ResponseT]
) -> AsyncGenerator[str | Draft[ResponseT], None]:
    """One model call under the output orbitals, regenerations included.

    `attempt` is given the guidance for the system prompt, which may be empty. It yields the text
    as it is written, if it streams, and then a `Draft`. This yields the text that may be shown,
    and then that draft with the only `text` that may be stored: the caller puts it in `response`.
    """
    if turn.is_settled:
        engine.reopen_output(turn)
    gate = engine.open_gate(turn, history=history)
    while True:
        draft: Draft[ResponseT] | None = None
        async with aclosing(attempt(render_guidance(turn.guidance))) as items:
            async for item in items:
                if isinstance(item, Draft):
                    draft = item
                elif text := await gate.feed(item):
                    yield text
        assert draft is not None
        if draft.has_calls:
            # Words beside calls are no reply, so they get no verdict; a guard cannot let them by.
            passed = gate.shown if engine.enforces("output") else draft.text
        else:
            decision = await engine.run_output(turn, reply=draft.text, history=history)
            if decision.text is None:
                gate.restart()
                continue
            passed = decision.text
        if text := gate.finish(passed):
            yield text
        yield replace(draft, text=passed)
        return


def with_guidance(system: str | None, guidance: str) -> str:
    """A system prompt, followed by what `guarded_response` gave an attempt."""
    return "\n\n".join(filter(None, (system, guidance)))


def distinct_ids(
    ids: Iterable[str | None], history: Iterable[Message] = (), new: Callable[[], str] = new_call_id
) -> list[str]:
    """The ids of a step's calls, with a `new` one for each that is missing or has been used."""
    taken, distinct = {call.id for message in history for call in message.calls}, []
    for given in ids:
        distinct.append(given if given and given not in taken else new())
        taken.add(distinct[-1])
    return distinct


async def perform(
    engine: Engine,
    turn: TurnState,
    decision: CallDecision,
    history: Sequence[Message],
    context: Mapping[str, Any],
) -> ResultDecision:
    """Carry out a `run` or a `skip` of one of the atom's tools, result orbitals included."""
    return await acall(partial(BlockingTurn(engine, turn).perform, decision, history, context))


def result_of(
    call: ToolCall, started: float, value: Any = None, failure: str | None = None
) -> CallResult:
    """What came of a call that the framework has run since `started`, by `time.perf_counter`."""
    error = None if failure is None else ErrorInfo("E_TOOL_EXCEPTION", failure)
    latency_ms = (time.perf_counter() - started) * 1000
    return CallResult(
        call.name, call.arguments, call.id, result=value, error=error, latency_ms=latency_ms
    )


def raised(name: str, error: BaseException) -> str:
    """The failure of one of the framework's tools, in the words used for the atom's."""
    return f'tool "{name}" raised {describe_exception(error)}'


@asynccontextmanager
async def aborting(engine: Engine, turn: TurnState) -> AsyncIterator[None]:
    """Report the turn as aborted if the enclosed code fails, is cancelled or is left."""
    try:
        yield
    except BaseException as error:
        if turn.report is None:
            await engine.abort_turn(turn, error)
        raise
