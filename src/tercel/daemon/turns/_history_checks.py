"""Putting a client's history to the orbitals.

A client sends back what it wrote, not what the orbitals made of it, and may write whatever it
likes under any role. So each request's messages are checked anew: results by the result orbitals,
and all other text by the input orbitals, but for replies that this daemon is known to have given.

Only the last turn is checked as the request's own. A verdict on anything earlier changes what the
model reads and stops nothing, or one blocked message would end its conversation for good.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tercel._runtime import wait
from tercel.connectors._shared import Arrival
from tercel.daemon._daemon import RecentReplies
from tercel.daemon.turns._options import TurnOptions
from tercel.guards import ClientEngine, InputDecision, OrbitalResult, Transcript, TurnState, new_id
from tercel.messages import CallResult, Message, ToolCall
from tercel.wire.hawk import ChatRequest

_Entry = tuple[list[int], Message]


@dataclass
class History:
    """The conversation as the model may read it.

    Attributes:
        altered: the indexes of the client's messages that were rewritten or withheld.
        verdicts: those of the checks that are not the turn's own.
    """

    engine: ClientEngine
    turn: TurnState
    recent_replies: RecentReplies
    messages: list[Message] = field(default_factory=list)
    altered: list[int] = field(default_factory=list)
    verdicts: list[OrbitalResult] = field(default_factory=list)
    _seen: Transcript = field(default_factory=Transcript)
    _waiting: dict[str | None, deque[ToolCall]] = field(default_factory=dict)

    async def admit(self, given: Sequence[Message]) -> InputDecision:
        """Take in `given`, and decide on its last request."""
        entries = _entries(given)
        last = max(place for place, (_, one) in enumerate(entries) if one.role == "user")
        await self._add_earlier(given, entries[:last])
        indexes, request = entries[last]
        decision = await self.engine.run_input(
            self.turn, message=request.content, history=self.messages
        )
        self.altered += indexes if decision.message != request.content else []
        self._add(Message("user", decision.message))
        if decision.kind == "proceed":
            for indexes, message in entries[last + 1 :]:
                await self._add_step(self.turn, indexes, message)
        return decision

    async def admit_before(self, given: Sequence[Message], request: str) -> None:
        """Take in `given`, all of which precedes a `request` that the caller checks itself."""
        entries = _entries(given)
        is_open = bool(entries) and entries[-1][1].role == "user"
        await self._add_earlier(given, entries[:-1] if is_open else entries)
        if is_open:  # The model reads it as the start of the request, so the two must pass as one.
            indexes, message = entries[-1]
            text = await self.passed(message.content, indexes)
            if text and await self.passed(Arrival.join([text, request])) is None:
                text = None
            self._add(Message("user", self._or_placeholder(text)))

    async def passed(
        self, text: str, indexes: Sequence[int] = (), turn: TurnState | None = None
    ) -> str | None:
        """`text` as the input orbitals leave it, or `None` if one of them stops it."""
        if not (self.engine.atom.input_orbitals and text.strip()):
            return text
        passed = await self.engine.check_earlier(turn or self._aside(), text, self._seen)
        self.altered += indexes if passed != text else []
        return passed

    async def _add_earlier(self, given: Sequence[Message], entries: Sequence[_Entry]) -> None:
        """Take in the instructions among `given`, and then `entries`."""
        for index, message in enumerate(given):
            if message.role == "system" and (text := await self.passed(message.content, [index])):
                self._add(replace(message, content=text))
        turn = self._aside()
        for indexes, message in entries:
            if message.role == "user":
                turn = self._aside()
                text = await self.passed(message.content, indexes, turn)
                self._add(Message("user", self._or_placeholder(text)))
            else:
                await self._add_step(turn, indexes, message)

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        self._seen.extend([message])

    def _aside(self) -> TurnState:
        return self.turn.aside(self.verdicts)

    def _or_placeholder(self, text: str | None) -> str:
        return self.engine.atom.blocked_placeholder if text is None else text

    async def _add_step(self, turn: TurnState, indexes: list[int], message: Message) -> None:
        if message.role == "tool":
            text = await self._result(turn, message)
            self.altered += indexes if text != message.content else []
            message = replace(message, content=text, untrusted=True)
        else:
            self._waiting = defaultdict(deque)
            for call in message.calls:
                self._waiting[call.id].append(call)
            if message.content not in self.recent_replies:
                passed = await self.passed(message.content, indexes)
                message = replace(message, content=self._or_placeholder(passed))
        self._add(message)

    async def _result(self, turn: TurnState, message: Message) -> str:
        engine = self.engine
        if not (calls := self._waiting.get(message.call_id)):
            # With no call, an orbital that guards one tool's results could not know it for one.
            return engine.atom.blocked_placeholder if engine.enforces("result") else message.content
        call = calls.popleft()
        if engine.atom.result_orbitals:
            await engine.annotate(turn, call, self._seen)
        elif turn is not self.turn:  # This turn's results also count towards its budget of calls.
            return message.content
        result = CallResult(call.name, call.arguments, call.id, result=message.content)
        return (await engine.run_result(turn, result=result, history=self._seen)).text


def _entries(given: Sequence[Message]) -> list[_Entry]:
    """All but the instructions. A run of the user's messages is one text, as it is to the model."""
    runs: list[list[int]] = []
    for index, message in enumerate(given):
        if runs and message.role == given[runs[-1][0]].role == "user":
            runs[-1].append(index)
        elif message.role != "system":
            runs.append([index])
    return [
        (run, replace(given[run[0]], content=Arrival.join(given[index].content for index in run)))
        for run in runs
    ]


def check_preface(
    options: TurnOptions,
    request: ChatRequest,
    given: Sequence[Message],
    recent_replies: RecentReplies,
    session_id: str | None = None,
) -> tuple[TurnOptions, list[Message]]:
    """`options` and the history `given`, as the model may read them and a pause may keep them.

    Only the `system_prompt` that `request` itself has is checked: one from a pause has been.
    """
    atom, instructions = options.engine.atom, request.system_prompt
    if not (given or instructions) or not (atom.input_orbitals or atom.result_orbitals):
        return options, list(given)
    history = History(options.engine, TurnState(new_id(), session_id or new_id()), recent_replies)
    if instructions:
        options = options.with_instructions(wait(history.passed(instructions)))
    if given:
        wait(history.admit_before(given, request.prompt))
    objections = tuple(one for one in history.verdicts if one.action != "allow")
    return replace(options, objections=objections), history.messages
