"""One completion: the router's next step in a client's conversation, under the agent's guards.

The client runs the loop, so a call that the guards stop has no result for the model to read. The
reply says what became of it instead.
"""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

from tercel._runtime import relay
from tercel.agent import Agent
from tercel.connectors import Draft, aborting, guarded_response
from tercel.daemon._daemon import RecentReplies
from tercel.daemon.openai._request import Order
from tercel.daemon.turns import History
from tercel.errors import CallError
from tercel.guards import CallDecision, ClientEngine
from tercel.messages import Message, TextDelta, ToolCall, Usage
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, _made_this_turn, achat, finish_reason
from tercel.routing._decision import ModelReplied
from tercel.routing._passes import Event
from tercel.routing._shapes import schema_shape
from tercel.tools import render_result
from tercel.tools._repeats import without_repeats
from tercel.tracing import Span

Status = Literal["tool", "final", "clarify", "blocked"]


@dataclass(frozen=True)
class Outcome:
    """`is_refusal`: JSON was asked for, and `text` is a guard's words in its place."""

    status: Status
    finish_reason: str
    text: str
    calls: tuple[ToolCall, ...] = ()
    is_refusal: bool = False
    confidence: float | None = None


class Turn:
    """`show` gets prose as the orbitals pass it. JSON comes only whole, in the outcome."""

    def __init__(
        self, agent: Agent, order: Order, recent_replies: RecentReplies, show: Callable[[str], None]
    ) -> None:
        self._order, self._show = order, show
        self._engine = ClientEngine(agent.engine, order.tools.registry)
        self.state = self._engine.start_turn()
        self.history = History(self._engine, self.state, recent_replies)
        self.router = TurnRouter(agent.router, self.state.span)

    async def take(self) -> Outcome:
        async with aborting(self._engine, self.state):
            outcome = await self._outcome()
            state = self.state
            await self._engine.finish_turn(state, ending=None if state.can_finish else "answered")
        return outcome

    async def _outcome(self) -> Outcome:
        verdict = await self.history.admit(self._order.messages)
        if verdict.reply is not None:
            return self._said(Decision("answer"), verdict.reply)
        request = self._order.request
        if self.state.is_refusing:
            request = replace(request, choice="none", schema=None)
        draft = await self._respond(request)
        if draft.response.calls:
            if outcome := await self._hand_over(draft.response):
                return outcome
            draft = await self._respond(replace(request, choice="none"))
        return self._said(draft.response, draft.text)

    async def _respond(self, request: ChatRequest) -> Draft[Decision]:
        def attempt(guidance: str) -> AsyncGenerator[str | Draft[Decision], None]:
            nonlocal request
            # As in the agent's loop, a draft that is written again is words, and never a call.
            asked, request = request, replace(request, choice="none")
            return self._write(asked, guidance)

        # Stops apply after the orbitals, or one could end a secret just short of its pattern.
        stops = Stops(self._order.stops)
        work = guarded_response(self._engine, self.state, self.history.messages, attempt)
        async with aclosing(work) as items:
            async for item in items:
                if isinstance(item, Draft):
                    draft = item
                elif self._order.request.schema is None:
                    self._show(item if self._is_overruled else stops.feed(item))
        if self._is_overruled:
            return draft
        self._show(stops.finish())
        if (text := stops.cut(draft.text)) == draft.text:
            return draft
        return Draft(replace(draft.response, truncated=False), text)

    @property
    def _is_overruled(self) -> bool:
        """Whether the reply is a refusal, or an orbital's own."""
        return self.state.action not in (None, "answered")

    async def _write(
        self, request: ChatRequest, guidance: str
    ) -> AsyncGenerator[str | Draft[Decision], None]:
        messages = [*self.history.messages, *([Message("system", guidance)] if guidance else [])]
        try:
            async with aclosing(self.router.chat(replace(request, messages=messages))) as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        yield event.text
                    else:
                        decision = event
        except CallError as error:
            if "E_TRUNCATED" not in (error.code, error.info.cause and error.info.cause.code):
                raise
            decision = Decision("answer", truncated=True)  # Half a call or a value is of no use.
        # Like calls, a draft with no words is nothing that output orbitals could judge.
        yield Draft(
            decision, decision.text, has_calls=bool(decision.calls) or not decision.text.strip()
        )

    async def _hand_over(self, decision: Decision) -> Outcome | None:
        """The calls that the guards allow, or `None` if their rewrites have all been made."""
        tools, passed, notes, is_vetoed = self._order.tools.registry, [], [], False
        is_optional = self._order.request.choice == "auto"
        made = _made_this_turn(self.history.messages, tools) if is_optional else []
        for call in decision.calls:
            checked, note = await self._check(call)
            if checked.kind != "run":
                notes.append(note)
                is_vetoed |= bool(checked.result and checked.result.error)
            elif without_repeats([checked.call], made, tools, {}):
                passed.append(self._order.tools.complete(checked.call))
        if not (passed or notes):
            return None
        text = "\n".join(notes)
        if passed:
            is_refusal = bool(notes) and self._order.request.schema is not None
            return Outcome("tool", "tool_calls", text, (*passed,), is_refusal, decision.confidence)
        return self._guarded("blocked" if is_vetoed else "final", text)

    async def _check(self, call: ToolCall) -> tuple[CallDecision, str]:
        """The decision to run or to skip `call`, and for a skip what the client is told."""
        check = partial(self._engine.run_call, self.state, call=call, history=self.history.messages)
        decision = await check()
        if decision.kind == "ask":
            return await check(approved=False), (
                f'The call to "{call.name}" was not made. It needs a person\'s approval '
                f"({decision.reason}), which this endpoint cannot ask for."
            )
        if decision.result and (error := decision.result.error):
            return decision, f'The call to "{call.name}" was not made. {error.message}'
        return decision, render_result(decision.result, None) if decision.result else ""

    def _said(self, decision: Decision, text: str) -> Outcome:
        if self._is_overruled:
            is_answer = self.state.action == "orbital_response"
            return self._guarded("final" if is_answer else "blocked", text)
        if text != decision.text and self._breaks_schema(text):
            return self._guarded("blocked", "A guard's change to the reply broke its schema.")
        status: Status = "clarify" if decision.kind == "clarify" else "final"
        return Outcome(status, finish_reason(decision), text, confidence=decision.confidence)

    def _guarded(self, status: Status, text: str) -> Outcome:
        if self._order.request.schema is not None:
            return Outcome(status, "stop", text, is_refusal=self._breaks_schema(text))
        return Outcome(status, "content_filter" if status == "blocked" else "stop", text)

    def _breaks_schema(self, text: str) -> bool:
        if (schema := self._order.request.schema) is None:
            return False
        try:
            return bool(schema_shape(schema).read(text) != json.loads(text))
        except (CallError, ValueError):
            return True


class TurnRouter:
    """Stands between `achat` and `router`, to trace under `span` and to count each pass.

    Attributes:
        usage: also counts the passes of a decision that fails.
    """

    def __init__(self, router: Router, span: Span) -> None:
        self.limits, self.usage = router.limits, Usage()
        self._router, self._span = router, span

    def chat(self, request: ChatRequest) -> AsyncGenerator[TextDelta | Decision, None]:
        return achat(cast(Router, self), request)

    def _decide(self, *given: Any, **options: Any) -> Generator[Event, None, Decision]:
        return relay(self._router._decide(*given, **options, parent=self._span), self._count)

    def _extract(self, *given: Any) -> Generator[Event, None, tuple[Any, str]]:
        return relay(self._router._extract(*given), self._count)

    def _count(self, event: Event) -> Event:
        if isinstance(event, ModelReplied):
            self.usage += event.usage
        return event


class Stops:
    """One text's filter. It holds back as much as could still turn out to be a stop sequence."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self._sequences = sequences
        self._reach = max(map(len, sequences), default=1) - 1
        self._held = ""

    def feed(self, text: str) -> str:
        """Take the next piece, and return what may now be shown."""
        self._held += text
        end = min(len(self.cut(self._held)), max(len(self._held) - self._reach, 0))
        shown, self._held = self._held[:end], self._held[end:]
        return shown

    def finish(self) -> str:
        return self.cut(self._held)

    def cut(self, text: str) -> str:
        starts = (text.find(sequence) for sequence in self._sequences)
        return text[: min((start for start in starts if start >= 0), default=len(text))]
