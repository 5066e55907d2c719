"""One turn, as every connector takes it: the message, each response, and each step of calls."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack

from tercel._effects import effects_of, wait_for_abandoned
from tercel._runtime import acall
from tercel.connectors import _refusals as refusals
from tercel.errors import ErrorInfo, TercelError
from tercel.guards import (
    BlockingTurn,
    CallDecision,
    Engine,
    ResultDecision,
    Step,
    StepOptions,
    TurnState,
    new_id,
    read_saved,
    render_guidance,
)
from tercel.messages import CallResult, Message, TextDelta, ToolCall, new_call_id
from tercel.tools import describe_exception, jsonable

T = TypeVar("T")
U = TypeVar("U")

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Draft(Generic[T]):
    """One response of the model: the framework's own object, and its text."""

    response: T
    text: str
    _: KW_ONLY
    has_calls: bool = False


Drafting = AsyncGenerator[str | Draft[T], None]
Attempt = Callable[[str], Drafting[T]]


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

    def respond(self, history: Sequence[Message], attempt: Attempt[T]) -> Drafting[T]:
        """As `guarded_response`."""
        self._pause, self.history = None, history
        return guarded_response(self.engine, self.state, history, attempt)

    async def recheck(self, history: Sequence[Message], draft: Draft[T]) -> Draft[T]:
        """`respond`, for a response that a hook made. Guidance then ends in the refusal."""

        async def repeat(_guidance: str) -> Drafting[T]:
            yield draft

        return await last_of(self.respond(history, repeat), Draft)

    async def screen(self, text: str) -> str:
        """What a person may be given of `text`, which a hook wrote and the model did not."""
        return await self.engine.screen(self.state, text=text, history=self.history)

    async def check(
        self,
        calls: Sequence[ToolCall],
        history: Sequence[Message],
        *,
        more: bool = False,
        **options: Unpack[StepOptions],
    ) -> Step:
        """As `Engine.run_step`. A pause that is answered a second time raises `E_RESUMED`.

        With `more`, the calls join the step under way, or are decided anew in it.
        """
        step = await self.engine.run_step(self.state, calls=calls, history=history, **options)
        if more:
            self.step.decisions |= step.decisions
            step = self.step
        pause, self._pause = self._pause, None
        if pause and step.has_effects and not await claim(pause):
            raise refusals.used_approval()
        self.step, self.history, self._started = step, history, self._started if more else {}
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


async def claim(key: str) -> bool:
    """Whether no process has claimed `key` before. A framework's stored state can be replayed."""
    from tercel.storage import Journal

    def record() -> bool:
        with Journal() as journal:
            return journal.claim(key)

    return await acall(record)


class Saved:
    """A dataclass that a framework stores for us, as plain JSON with a `version`."""

    __pydantic_config__: ClassVar[Any] = {"hide_input_in_errors": True}  # It is a conversation.

    def dump(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **jsonable(self._adapter().dump_python(self))}

    @classmethod
    def load(cls, saved: object, what: str = "the paused run") -> Self:
        state: Self = read_saved(what, saved, FORMAT_VERSION, cls._adapter().validate_python)
        return state

    @classmethod
    @cache
    def _adapter(cls) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(cls)


async def guarded_response(
    engine: Engine, turn: TurnState, history: Sequence[Message], attempt: Attempt[T]
) -> Drafting[T]:
    """One model call under the output orbitals, regenerations included.

    `attempt` is given the guidance for the system prompt, which may be empty. It yields the text
    as it is written, if it streams, and then a `Draft`. This yields the text that may be shown,
    and then that draft with the only `text` that may be stored: the caller puts it in `response`.
    """
    if turn.is_settled:
        engine.reopen_output(turn)
    gate = engine.open_gate(turn, history=history)
    while True:
        draft: Draft[T] | None = None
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


async def converted(
    items: AsyncGenerator[Any, None], convert: Callable[[Any], U]
) -> AsyncGenerator[str | U, None]:
    """A stream of text, with `convert` applied to the response that closes it."""
    async with aclosing(items):
        async for item in items:
            piece = item.text if isinstance(item, TextDelta) else item
            yield piece if isinstance(piece, str) else convert(piece)


async def last_of(items: AsyncIterator[object], kind: type[T]) -> T:
    """The response that closes a stream of text."""
    (whole,) = [item async for item in items if isinstance(item, kind)]
    return whole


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
