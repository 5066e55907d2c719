"""A request of either OpenAI API as one step of a turn, and what came of it.

The client runs the loop, so a call that the guards stop has no result for the model to read. The
reply says what became of it instead.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tercel.agent import AgentEvent, Steering
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import Data
from tercel.daemon._jobs import Job
from tercel.daemon.openai._request import ClientTools
from tercel.daemon.turns import NewTurn, TurnOptions, TurnResult, run_turn
from tercel.errors import CallError, StorageError
from tercel.guards import ClientEngine, TurnState, read_call
from tercel.messages import Message, TextDelta, ToolCall
from tercel.routing import Choice, Shape
from tercel.tools import Registry, without_repeats

_CHARS_PER_TOKEN = 4

_log = logging.getLogger("tercel.daemon")


@dataclass(frozen=True, kw_only=True)
class Step:
    """What a client asks for.

    Attributes:
        checked: the indexes of the `messages` that the daemon itself stored.
        stops: texts that end the reply's words.
        trims: leave out the earlier turns that do not fit the model.
    """

    messages: Sequence[Message]
    tools: ClientTools
    choice: Choice | Data
    parallel: bool
    shape: Shape[Any] | None
    max_tokens: int | None
    checked: Container[int] = ()
    stops: Sequence[str] = ()
    trims: bool = False


@dataclass(frozen=True)
class Outcome:
    """`is_refusal`: JSON was asked for, and `text` is a guard's words in its place."""

    status: Literal["tool", "final", "clarify", "blocked"]
    finish_reason: Literal["stop", "length", "tool_calls", "content_filter"]
    text: str
    turn: TurnResult
    calls: tuple[ToolCall, ...] = ()
    is_refusal: bool = False

    def notes(self) -> Data:
        """The reply's extra field, `tercel`."""
        reply = self.turn.reply
        return {
            "status": self.status,
            "confidence": None if self.status == "blocked" else reply["confidence"],
            "guards": reply["guards"],
            "altered": sorted(self.turn.history.altered),
        }


def take_step(daemon: Daemon, job: Job, step: Step) -> Outcome:
    """Prose goes to the job's stream as the orbitals pass it. JSON comes only in the outcome."""
    choice, tools = step.tools.choose(step.choice)
    max_chars = None
    if step.max_tokens and step.shape is None and daemon.agent.engine.enforces("output"):
        # Like a stop, the cap could end a secret just short of its pattern. So it comes after too.
        max_chars, step = step.max_tokens * _CHARS_PER_TOKEN, replace(step, max_tokens=None)
    stops, shown, asked = Stops(step.stops, max_chars), [], dict[str, str]()

    def show(text: str) -> None:
        if text:
            job.accept()  # Only now, so that a prompt that is too long still gets its 400.
            job.emit(TextDelta(text))
            shown.append(text)

    def watch(event: AgentEvent, state: TurnState) -> None:
        # Stops apply after the orbitals, or one could end a secret just short of its pattern.
        if isinstance(event, TextDelta) and step.shape is None:
            show(event.text if _is_overruled(state) else stops.feed(event.text))

    def run(choice: Choice) -> TurnResult:
        start = NewTurn(given=step.messages, checked=step.checked)
        turn = run_turn(
            daemon, job, _options(daemon, step, choice, tools, asked), start, watch=watch
        )
        if turn.failure:
            raise turn.failure
        show("" if _is_overruled(turn.state) else stops.finish())
        return turn

    turn = run(choice)
    handed = calls = [read_call(call) for call in turn.reply["tool_calls"]]
    if choice == "auto":  # The history has a call as the orbitals rewrote it, not as proposed.
        made = _made_this_turn(step.messages, tools)
        calls = without_repeats(handed, made, tools, {})
    if handed and not (calls or turn.reply["calls"]):
        usage, turn = turn.usage, run("none")
        turn = replace(turn, usage=usage + turn.usage)
    if calls or turn.reply["calls"]:
        outcome = _of_calls(step, turn, calls, asked)
    else:
        outcome = _of_words(step, turn, stops)
    if job.streams and (said := "".join(shown)):  # What has been sent cannot be taken back.
        is_said = outcome.finish_reason == "length" or said.rstrip().endswith(outcome.text.strip())
        outcome = replace(outcome, text=said if is_said else f"{said}\n\n{outcome.text}")
    daemon.recent_replies.add(outcome.text)
    _count(daemon, step, outcome)
    return outcome


def _count(daemon: Daemon, step: Step, outcome: Outcome) -> None:
    """As in a session, results that come back belong to the request that asked for them."""
    roles, usage = [one.role for one in step.messages if one.role != "system"], outcome.turn.usage
    amounts = usage.prompt_tokens, usage.completion_tokens, len(outcome.calls)
    try:
        daemon.sessions.spend(daemon.model, *amounts, requests=int(roles[-1] == "user"))
    except StorageError as error:  # The reply is worth more than its count.
        _log.warning("a request is not counted in the statistics: %s", error.message)


def _options(
    daemon: Daemon, step: Step, choice: Choice, tools: Registry, asked: dict[str, str]
) -> TurnOptions:
    """This wire cannot pause for a person, so a call that asks is denied, and noted in `asked`."""

    async def deny(call: ToolCall, reason: str) -> bool:
        asked[call.id] = reason
        return False

    engine = ClientEngine(daemon.agent.engine, tools)
    if engine.atom.approve is None:
        engine.atom = replace(engine.atom, approve=deny)
    steering = Steering(
        choice=choice,
        parallel=step.parallel,
        chain=True,
        shape=step.shape,
        max_tokens=step.max_tokens,
    )
    return TurnOptions(engine, steering, max_steps=1, trims=step.trims, one_step=True)


def _made_this_turn(messages: Sequence[Message], tools: Registry) -> list[ToolCall]:
    start = max(index for index, one in enumerate(messages) if one.role == "user")
    return [call for one in messages[start:] for call in one.calls if tools.find(call.name)]


def _of_calls(
    step: Step, turn: TurnResult, calls: Sequence[ToolCall], asked: Mapping[str, str]
) -> Outcome:
    """The calls that the guards allow, and words on those that they stopped or answered."""
    results = {one.call_id: one.content for one in turn.messages if one.role == "tool"}
    notes = []
    for call in turn.reply["calls"]:
        not_made = f'The call to "{call["name"]}" was not made.'
        if reason := asked.get(call["id"]):
            needs = f"It needs a person's approval ({reason}), which this endpoint cannot ask for."
            notes.append(f"{not_made} {needs}")
        elif error := call["error"]:
            notes.append(f"{not_made} {error['message']}")
        else:
            notes.append(results[call["id"]])
    text = "\n".join(notes)
    if calls:
        whole, is_refusal = tuple(map(step.tools.complete, calls)), bool(notes and step.shape)
        return Outcome("tool", "tool_calls", text, turn, whole, is_refusal)
    return _of_guard(step, turn, text, any(call["error"] for call in turn.reply["calls"]))


def _of_words(step: Step, turn: TurnResult, stops: Stops) -> Outcome:
    text, status = turn.reply["response"], turn.reply["status"]
    if _is_overruled(turn.state) and (text or not turn.is_cut):
        return _of_guard(step, turn, text, status == "blocked")
    if not turn.is_cut and _breaks_schema(step, text):
        return _of_guard(step, turn, "A guard's change to the reply broke its schema.", True)
    kept = stops.cut(text)
    is_cut = turn.is_cut if kept == text else len(kept) == stops.max_chars
    return Outcome(status, "length" if is_cut else "stop", kept, turn)


def _of_guard(step: Step, turn: TurnResult, text: str, is_blocked: bool) -> Outcome:
    status: Literal["blocked", "final"] = "blocked" if is_blocked else "final"
    if step.shape is not None:
        return Outcome(status, "stop", text, turn, is_refusal=_breaks_schema(step, text))
    return Outcome(status, "content_filter" if is_blocked else "stop", text, turn)


def _is_overruled(state: TurnState) -> bool:
    """Whether the reply is a refusal, or an orbital's own."""
    return state.action not in (None, "answered")


def _breaks_schema(step: Step, text: str) -> bool:
    try:
        return step.shape is not None and bool(step.shape.read(text) != json.loads(text))
    except (CallError, ValueError):
        return True


class Stops:
    """Ends one text, which comes in pieces, at a stop sequence or after `max_chars`."""

    def __init__(self, sequences: Sequence[str], max_chars: int | None) -> None:
        self.max_chars = max_chars
        self._sequences = sequences
        self._reach = max(map(len, sequences), default=1) - 1
        self._text, self._shown_chars = "", 0

    def feed(self, text: str) -> str:
        """Take the next piece, and return what can no longer turn out to be a stop sequence."""
        self._text += text
        return self._show(max(len(self._text) - self._reach, 0))

    def finish(self) -> str:
        return self._show(len(self._text))

    def cut(self, text: str) -> str:
        starts = (text.find(sequence) for sequence in self._sequences)
        end = min((start for start in starts if start >= 0), default=len(text))
        return text[:end][: self.max_chars]

    def _show(self, end: int) -> str:
        piece = self.cut(self._text)[self._shown_chars : end]
        self._shown_chars += len(piece)
        return piece
