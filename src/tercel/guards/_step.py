"""A step: the calls of one model response. Every connector and the daemon take it the same way.

1. All of its calls are checked before any runs.
2. If one asks, none runs. The caller stores `turn.save()` and the calls, and finishes the turn.
3. To resume, all are checked again, with the answers. One that asks only now pauses the step again,
   and the answers that were given stand.
4. The calls run in the model's order. Only those without side effects may overlap.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tercel.guards._chain import Flow
from tercel.guards._engine import Ask, BaseEngine
from tercel.guards._results import CallDecision
from tercel.guards._state import History, Transcript, TurnState, write_call
from tercel.messages import ToolCall, as_messages
from tercel.tools import ToolLike


@dataclass
class Step:
    """What the guards made of one response's calls.

    Attributes:
        calls: as the model made them.
        decisions: by the calls' ids, in their order.
    """

    calls: Sequence[ToolCall] = ()
    decisions: dict[str, CallDecision] = field(default_factory=dict)
    _queue: dict[str, Future[None]] = field(default_factory=dict, repr=False)

    @property
    def asked(self) -> list[CallDecision]:
        """Those that wait for a person. While there is any, no call of the step may run."""
        return [one for one in self.decisions.values() if one.kind == "ask"]

    @property
    def pending(self) -> list[dict[str, Any]]:
        """`asked` as plain JSON: each call as it would run, and its `reason`."""
        return [write_call(one.call) | {"reason": one.reason} for one in self.asked]

    @property
    def has_effects(self) -> bool:
        return any(one.has_effects for one in self.decisions.values())

    def reserve(self) -> None:
        """Queue all that may run, for a framework that will start each, but in any order."""
        self._queue = {key: _place() for key, one in self.decisions.items() if one.kind == "run"}

    @contextmanager
    def queued(self, call_id: str) -> Iterator[list[Future[None]]]:
        """For a framework that starts calls at once: what this one must wait for before it runs.

        Unless places are reserved, a call is behind those that came before it, so one that the
        framework never starts holds up no other.
        """
        done = self._queue.setdefault(call_id, _place())
        keys = list(self._queue)
        changes = {key for key, one in self.decisions.items() if one.has_effects}
        ahead = [key for key in keys[: keys.index(call_id)] if changes & {key, call_id}]
        try:
            yield [self._queue[key] for key in ahead]
        finally:
            if not done.done():
                done.set_result(None)


def _place() -> Future[None]:
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()  # So that no one who waits for it cancels it.
    return done


def check_step(
    engine: BaseEngine,
    turn: TurnState,
    calls: Sequence[ToolCall],
    history: History,
    answers: Mapping[str, bool] | None = None,
    tools: Mapping[str, ToolLike] | None = None,
    ask: Ask = None,
    unusable: Collection[str] = (),
) -> Flow[Step]:
    step, seen = Step(calls), Transcript(as_messages(history))
    failed: ToolCall | None = None
    for call in calls:
        if call.id in unusable:
            failed = failed or call
            continue
        approved, tool = (answers or {}).get(call.id), (tools or {}).get(call.name)
        decision = yield from engine.check_call(turn, call, seen, approved, tool, ask)
        step.decisions[call.id] = decision
        if failed and decision.kind != "skip":
            turn.fail(failed, [call.id])
        if (error := decision.result and decision.result.error) and error.code != "E_BLOCKED":
            failed = failed or call
    return step
