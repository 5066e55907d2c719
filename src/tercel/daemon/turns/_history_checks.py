"""Putting a client's history to the orbitals.

A client sends back what it wrote, not what the orbitals made of it, and may write whatever it
likes under any role. So each request's messages are checked anew: results by the result orbitals,
and all other text by the input orbitals, but for replies that this daemon is known to have given.

Only the last turn is checked as the request's own. A verdict on anything earlier changes what the
model reads and stops nothing, or one blocked message would end its conversation for good.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from tercel.connectors import Arrival
from tercel.daemon._daemon import Daemon
from tercel.guards import ClientEngine, OrbitalResult, Transcript, TurnState, new_id
from tercel.messages import CallResult, Message, ToolCall
from tercel.tools import cut

_Entry = tuple[list[int], Message]


@dataclass
class History:
    """A client's messages as the model may read them.

    Attributes:
        checked: the indexes of those that the daemon itself stored, as the orbitals left them.
        altered: the indexes of the messages that were rewritten or withheld.
        texts: what became of each message that has been taken in, by its index.
        verdicts: those of the checks that are not the turn's own.
    """

    daemon: Daemon
    engine: ClientEngine
    conversation_id: str
    given: Sequence[Message] = ()
    checked: Container[int] = ()
    messages: list[Message] = field(default_factory=list)
    altered: set[int] = field(default_factory=set)
    texts: dict[int, str] = field(default_factory=dict)
    verdicts: list[OrbitalResult] = field(default_factory=list)
    _seen: Transcript = field(default_factory=Transcript)
    _waiting: dict[str | None, deque[ToolCall]] = field(default_factory=dict)
    _last_turn: Sequence[_Entry] = ()

    async def admit_earlier(self) -> str:
        """Take in all that precedes the last request, and return that for the turn to check."""
        entries = _entries(self.given)
        last = max(place for place, (_, one) in enumerate(entries) if one.role == "user")
        await self._add_earlier(entries[:last])
        self._last_turn = entries[last:]
        return entries[last][1].content

    def note_request(self, request: Message) -> None:
        """Take in the last request, as the turn's input orbitals left it."""
        (indexes, given), *_ = self._last_turn
        self._add(given if self._is_checked(indexes) else request, indexes)

    async def admit_steps(self, turn: TurnState, request: Message) -> list[Message]:
        """Take in the last `request` and what follows it, as part of `turn`, and return these."""
        start = len(self.messages)
        self.note_request(request)
        for indexes, message in self._last_turn[1:]:
            await self._add_step(turn, indexes, message, is_current=True)
        return self.messages[start:]

    async def admit_before(self, request: str) -> None:
        """Take in all the messages, which precede a `request` that the turn checks."""
        entries = _entries(self.given)
        is_open = bool(entries) and entries[-1][1].role == "user"
        await self._add_earlier(entries[:-1] if is_open else entries)
        if is_open:  # The model reads it as the start of the request, so the two must pass as one.
            indexes, message = entries[-1]
            text = await self.passed(message.content)
            if text and await self.passed(Arrival.join([text, request])) is None:
                text = None
            self._add(Message("user", self._or_placeholder(text)), indexes)

    async def passed(self, text: str, turn: TurnState | None = None) -> str | None:
        """`text` as the input orbitals leave it, or `None` if one of them stops it."""
        if not (self.engine.atom.input_orbitals and text.strip()):
            return text
        return await self.engine.check_earlier(turn or self._aside(), text, self._seen)

    async def _add_earlier(self, entries: Sequence[_Entry]) -> None:
        """Take in the instructions, wherever they stand, and then `entries`."""
        for index, message in enumerate(self.given):
            if message.role == "system":
                is_checked = self._is_checked([index])
                text = message.content if is_checked else await self.passed(message.content)
                self._add(replace(message, content=text or ""), [index])
        turn = self._aside()
        for indexes, message in entries:
            if message.role == "user":
                turn = self._aside()
            if self._is_checked(indexes) and message.role != "assistant":
                self._add(replace(message, untrusted=message.role == "tool"), indexes)
            elif message.role == "user":
                text = await self.passed(message.content, turn)
                self._add(Message("user", self._or_placeholder(text)), indexes)
            else:
                await self._add_step(turn, indexes, message)

    def _add(self, message: Message, indexes: list[int]) -> None:
        texts = [self.given[index].content for index in indexes]
        if message.content != Arrival.join(texts):
            self.altered.update(indexes)
            texts = [message.content, *[""] * len(indexes[1:])]
        self.texts.update(zip(indexes, texts, strict=True))
        if message.role == "tool":  # Only now, since the orbitals must see all of it.
            text = cut(message.content, self.daemon.limits.max_result_chars)
            message = replace(message, content=text)
        if message.content or message.role != "system":
            self.messages.append(message)
            self._seen.extend([message])

    def _is_checked(self, indexes: list[int]) -> bool:
        return all(index in self.checked for index in indexes)

    def _aside(self) -> TurnState:
        return TurnState(new_id(), self.conversation_id).aside(self.verdicts)

    def _or_placeholder(self, text: str | None) -> str:
        return self.engine.atom.blocked_placeholder if text is None else text

    async def _add_step(
        self, turn: TurnState, indexes: list[int], message: Message, *, is_current: bool = False
    ) -> None:
        text: str | None = message.content
        if message.role == "tool":
            # One that was checked is still shown to the turn, which counts its calls.
            passed = await self._result(turn, message, is_current)
            text = text if self._is_checked(indexes) else passed
        else:
            self._waiting = defaultdict(deque)
            for call in message.calls:
                self._waiting[call.id].append(call)
            if not (self._is_checked(indexes) or self.daemon.has_replied(message.content)):
                text = await self.passed(message.content)
        text, is_result = self._or_placeholder(text), message.role == "tool"
        self._add(replace(message, content=text, untrusted=is_result), indexes)

    async def _result(self, turn: TurnState, message: Message, is_current: bool) -> str:
        engine = self.engine
        if not (calls := self._waiting.get(message.call_id)):
            # With no call, an orbital that guards one tool's results could not know it for one.
            return engine.atom.blocked_placeholder if engine.enforces("result") else message.content
        call = calls.popleft()
        if engine.atom.result_orbitals:
            await engine.annotate(turn, call, self._seen)
        elif not is_current:  # This turn's results also count towards its budget of calls.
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
