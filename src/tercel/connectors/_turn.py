"""One turn, as every connector takes it: the message, each response, and each step of calls."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

from tercel._effects import effects_of, wait_for_abandoned
from tercel._runtime import acall
from tercel.connectors import _refusals as refusals
from tercel.errors import ErrorInfo, TercelError
from tercel.guards import (
    Ask,
    BlockingTurn,
    CallDecision,
    Engine,
    ResultDecision,
    Step,
    TurnState,
    new_id,
    render_guidance,
)
from tercel.messages import CallResult, Message, ToolCall, new_call_id
from tercel.tools import ToolLike, describe_exception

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


@dataclass(eq=False, repr=False)
class GuardedTurn:
    """The engine's steps, put together. A connector adds what its framework needs in a subclass.

    Attributes:
        reply: what an input orbital says in the place of the model.
        step: the latest calls, and what was decided about each.
        history: the conversation as the latest check saw it.
    """

    engine: Engine
    state: TurnState
    _: KW_ONLY
    reply: str | None = None
    step: Step = field(default_factory=Step)
    history: Sequence[Message] = ()
    _pause: str | None = None
    _started: dict[str, float] = field(default_factory=dict)

    @classmethod
    def start(
        cls, engine: Engine, conversation_id: str | None, *, tainted: bool = False, **fields: Any
    ) -> Self:
        state = engine.start_turn(conversation_id=conversation_id, tainted=tainted)
        return cls(engine, state, **fields)

    @classmethod
    def resume(cls, engine: Engine, saved: Mapping[str, Any], **fields: Any) -> Self:
        """Go on with the turn whose `save` gave `saved`. Next, `check` its calls again."""
        return cls(engine, engine.resume_turn(saved), _pause=pause_id(saved), **fields)

    def save(self) -> dict[str, Any]:
        """The paused turn, as plain JSON."""
        return self.state.save(failures=True) | {"pause_id": new_id()}

    async def admit(self, message: str, history: Sequence[Message]) -> str:
        """Check the user's message, and return what may be stored and sent in its place."""
        decision = await self.engine.run_input(self.state, message=message, history=history)
        self.reply = decision.reply
        return decision.message

    def respond(
        self, history: Sequence[Message], attempt: Attempt[ResponseT]
    ) -> AsyncGenerator[str | Draft[ResponseT], None]:
        """As `guarded_response`."""
        self._pause, self.history = None, history
        return guarded_response(self.engine, self.state, history, attempt)

    async def screen(self, text: str) -> str:
        """What a person may be given of `text`, which a hook wrote and the model did not."""
        return await self.engine.screen(self.state, text=text, history=self.history)

    async def check(
        self,
        calls: Sequence[ToolCall],
        history: Sequence[Message],
        *,
        answers: Mapping[str, bool] | None = None,
        tools: Mapping[str, ToolLike] | None = None,
        ask: Ask = None,
        unusable: Collection[str] = (),
        more: bool = False,
    ) -> Step:
        """As `Engine.run_step`. A pause that is answered a second time raises `E_RESUMED`.

        With `more`, the calls join the step under way, or are decided anew in it.
        """
        step = await self.engine.run_step(
            self.state,
            calls=calls,
            history=history,
            answers=answers,
            tools=tools,
            ask=ask,
            unusable=unusable,
        )
        if more:
            self.step.decisions |= step.decisions
            step = self.step
        take = partial(self._take, step, history)
        return await acall(take) if self._pause else take()

    def _take(self, step: Step, history: Sequence[Message]) -> Step:
        pause, self._pause = self._pause, None
        if pause and step.has_effects and not claim(pause):
            raise refusals.used_approval()
        if step is not self.step:
            self._started = {}
        self.step, self.history = step, history
        return step

    @asynccontextmanager
    async def running(self, call: ToolCall) -> AsyncIterator[CallDecision]:
        """Wait until `call` may start, and give the last word on it: `run`, or `skip`.

        Enclose all of the call, so that the step's next one waits for it. An exception counts as
        its failure.
        """
        import asyncio

        if call.id not in self.step.decisions or self.step.asked or call.id in self._started:
            raise refusals.changed_call(call.name)
        with self.step.queued(call.id) as ahead:
            try:
                for earlier in ahead:
                    await asyncio.wrap_future(earlier)
                yield await self.start_call(call.id)
            except BaseException:
                self.state.fail(call)
                raise

    async def start_call(self, call_id: str) -> CallDecision:
        """`running`, for a framework that keeps a step's order itself."""
        engine = self.engine
        decision = engine.start_call(self.state, self.step.decisions[call_id])
        # A tool that timed out may still run. For the atom's tools, `execute` waits for it.
        if decision.has_effects and not engine.tools.find(decision.call.name):
            try:
                with effects_of((engine, self.state.conversation_id)):
                    await acall(partial(wait_for_abandoned, f'tool "{decision.call.name}"'))
            except TercelError as error:
                decision = engine.hold(self.state, decision, error.info)
        self.step.decisions[call_id], self._started[call_id] = decision, time.perf_counter()
        return decision

    async def perform(self, call_id: str, context: Mapping[str, Any]) -> ResultDecision:
        """Carry out a `running` call of one of the atom's tools, and check its result."""
        decision = self.step.decisions[call_id]
        return await perform(self.engine, self.state, decision, self.history, context)

    async def result(
        self, call_id: str, value: Any = None, *, failure: str | None = None
    ) -> ResultDecision:
        """Check what came of a `running` call that the framework has run."""
        cleared, now = self.step.decisions[call_id], time.perf_counter()
        result = CallResult(
            cleared.call.name,
            cleared.call.arguments,
            call_id,
            result=value,
            error=None if failure is None else ErrorInfo("E_TOOL_EXCEPTION", failure),
            latency_ms=(now - self._started.get(call_id, now)) * 1000,
        )
        return await self.engine.run_result(
            self.state, result=result, history=self.history, tool=cleared.tool
        )


def pause_id(saved: Mapping[str, Any]) -> str:
    """What tells a pause from all others. One that was saved with no id is known by its content."""
    whole = json.dumps(saved, sort_keys=True)
    return str(saved.get("pause_id") or hashlib.sha256(whole.encode()).hexdigest())


def claim(key: str) -> bool:
    """Whether no process has claimed `key` before. A framework's stored state can be replayed."""
    from tercel.storage import Journal

    with Journal() as journal:
        return journal.claim(key)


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
    with effects_of((engine, turn.conversation_id)):
        return await acall(partial(BlockingTurn(engine, turn).perform, decision, history, context))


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
