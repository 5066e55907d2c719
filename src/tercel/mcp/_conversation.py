"""What the guards know of one client's calls. Each call is a turn of that conversation.

A conversation may last as long as the server, so its history is bounded. Old calls are dropped tool
by tool: were the oldest simply to go, harmless calls could push out an untrusted result, or the
calls that spent a budget.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tercel._effects import effects_of
from tercel._settings import DEFAULT_LIMITS
from tercel.guards import BlockingTurn, CallBudgetOrbital, Engine, ResultDecision, TurnState, new_id
from tercel.messages import Message, ToolCall
from tercel.routing import format_call
from tercel.tools import cut

_CALLS_KEPT_WHOLE = 100
_CALLS_FOR_OWN_ORBITALS = 1000
_MAX_WAITING = 256


@dataclass(frozen=True)
class Pause:
    """A `call`, as the client made it, that waits for the answer to `question`."""

    call: ToolCall
    question: str
    turn: Mapping[str, Any]


class Conversation:
    def __init__(self, context: Mapping[str, Any]) -> None:
        self._id, self._context = new_id(), context
        self._lock = threading.Lock()
        self._history: dict[str, tuple[Message, Message]] = {}
        self._recent: deque[str] = deque()
        self._older: defaultdict[str, deque[str]] = defaultdict(deque)  # By tool.
        self._waiting: dict[str, Pause] = {}

    def call(self, engine: Engine, call: ToolCall) -> ResultDecision | Pause:
        """Check `call` and, if it may run, run it. This blocks."""
        # There is no message from a user, so the turn starts past its input.
        return self._take_turn(engine, TurnState(new_id(), self._id).save(), call, None)

    def answer(self, engine: Engine, pause: Pause, approved: bool) -> ResultDecision | Pause:
        return self._take_turn(engine, pause.turn, pause.call, approved)

    def hold(self, pause: Pause) -> str:
        """Keep `pause` until the client comes back with the ticket that this returns."""
        self._waiting[ticket := new_id()] = pause
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        return ticket

    def redeem(self, ticket: str, call: ToolCall) -> Pause | None:
        """A ticket is good once, and only for the call that it was given for."""
        pause = self._waiting.pop(ticket, None)
        return pause if pause and pause.call == replace(call, id=pause.call.id) else None

    def _take_turn(
        self, engine: Engine, saved: Mapping[str, Any], call: ToolCall, approved: bool | None
    ) -> ResultDecision | Pause:
        history = self._enter(engine, call)
        turn = BlockingTurn(engine, engine.resume_turn(saved))
        outcome: ResultDecision | Pause
        try:
            decision = turn.call(call, history, approved=approved)
            if decision.kind == "ask":
                question = f"Allow {format_call(decision.call)}?\nReason: {decision.reason}"
                outcome = Pause(call, question, turn.state.save())
            else:
                with effects_of(self):
                    outcome = turn.perform(decision, history, self._context)
                self._record(call, outcome.text)
        except BaseException as error:
            turn.abort(error)
            raise
        turn.finish()
        return outcome

    def _enter(self, engine: Engine, call: ToolCall) -> list[Message]:
        """Return the other calls. This one counts from now, for those that run beside it."""
        with self._lock:
            others = [one for key, pair in self._history.items() if key != call.id for one in pair]
            if call.id not in self._history:
                untrusted = engine.tools.get(call.name).untrusted
                result = Message("tool", call_id=call.id, untrusted=untrusted)
                self._history[call.id] = Message("assistant", calls=(call,)), result
                self._recent.append(call.id)
            if len(self._recent) > _CALLS_KEPT_WHOLE:
                self._retire(engine, self._recent.popleft())
            return others

    def _retire(self, engine: Engine, call_id: str) -> None:
        """Budgets and provenance need a call, but not its arguments or its result."""
        made, result = self._history[call_id]
        bare = replace(made.calls[0], arguments={})
        self._history[call_id] = replace(made, calls=(bare,)), replace(result, content="")
        (older := self._older[bare.name]).append(call_id)
        # One to spare: a call that comes back with its approval is left out of its own history.
        if len(older) > _calls_needed(engine, bare.name) + 1:
            del self._history[older.popleft()]

    def _record(self, call: ToolCall, text: str) -> None:
        with self._lock:
            if call.id in self._recent:
                made, result = self._history[call.id]
                text = cut(text, DEFAULT_LIMITS.max_result_chars)
                self._history[call.id] = made, replace(result, content=text)


def _calls_needed(engine: Engine, tool: str) -> int:
    """How many of `tool`'s calls the guards must see. The rule for untrusted results needs one."""
    needs = [1]
    for one in (*engine.atom.call_orbitals, *engine.atom.result_orbitals):
        if isinstance(one, CallBudgetOrbital) and one.covers(tool):
            needs.append(one.per_conversation or 0)
        if not type(one).__module__.startswith("tercel.guards._builtin."):
            needs.append(_CALLS_FOR_OWN_ORBITALS)  # There is no telling what it counts.
    return max(needs)
