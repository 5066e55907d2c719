"""What the engine's steps have in common: the atom's chains, and what an orbital is shown."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tercel._settings import Limits
from tercel.guards import _provenance as provenance
from tercel.guards._chain import Chain
from tercel.guards._orbital import SIDES, OrbitalContext, Side
from tercel.guards._reports import Recorder
from tercel.guards._turn import TurnState
from tercel.guards._verdict import Verdict
from tercel.messages import Message, MessageLike, ToolCall, as_messages
from tercel.tools import Registry, Tool, as_tool
from tercel.tracing import Span

if TYPE_CHECKING:
    from tercel.guards._atom import Atom

History = Iterable[MessageLike]


class Transcript:
    """A history that is sorted as it grows, so that many checks need not each read it again.

    Attributes:
        steps: what the call and result orbitals are shown.
        words: what the input and output orbitals are shown.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.steps: list[Message] = []
        self.words: list[Message] = []
        self.extend(messages)

    def extend(self, messages: Iterable[Message]) -> None:
        steps = [one for one in messages if one.role != "system"]
        self.steps += steps
        self.words += [one for one in steps if one.role != "tool" and not one.calls]

    def __iter__(self) -> Iterator[Message]:
        return iter(self.steps)


class Sides:
    def __init__(self, atom: Atom[Any]) -> None:
        atom.validate()
        for side in SIDES:
            for one in atom._chain(side):
                one.bind(atom.connector)
        self.atom = atom
        self.tools = self._marked_tools()
        self._recorder = Recorder(atom.capture_content, atom.redactor)
        self._chains = {
            side: Chain(atom._chain(side), self._recorder, observe=atom.observe) for side in SIDES
        }

    def enforces(self, side: Side) -> bool:
        """Whether an orbital may stop or change what crosses `side`, and does not only observe."""
        return self._chains[side].enforces

    def _marked_tools(self) -> Registry:
        given = self.atom.tools
        tools = [self._marked(as_tool(tool)) for tool in given]
        if isinstance(given, Registry) and tools == list(given):
            return given
        # They have met their own registry's limits, which may be wider than the default.
        depth = max([1, *(tool.depth for tool in tools)])
        return Registry(tools, limits=Limits(max_tools=len(tools) + 1, max_depth=depth))

    def _marked(self, tool: Tool) -> Tool:
        """`tool` with what the atom says of its name."""
        if tool.name in self.atom.untrusted:
            tool = replace(tool, untrusted=True)
        return replace(tool, side_effects=False) if tool.name in self.atom.read_only else tool

    def _is_tainted(
        self, turn: TurnState, history: Sequence[Message], calls: Iterable[ToolCall] = ()
    ) -> bool:
        named = {*self.atom.untrusted, *turn._untrusted}
        return turn._is_tainted or provenance.is_tainted(history, calls, self.tools, named)

    def _words(self, verdict: Verdict) -> str:
        return verdict.reply if verdict.reply and verdict.reply.strip() else self.atom.refusal

    def _context(
        self,
        turn: TurnState,
        side: Side,
        text: str,
        history: History,
        call: ToolCall | None = None,
        tool: Tool | None = None,
    ) -> OrbitalContext:
        seen = history if isinstance(history, Transcript) else Transcript(as_messages(history))
        own = call.id if call else None
        calls = list(turn._calls.items())
        position = next((i for i, (key, _) in enumerate(calls) if key == own), len(calls))
        annotations = turn._call_annotations.get(own or "") if side == "result" else None
        return OrbitalContext(
            side,
            text,
            history=tuple(seen.words if call is None else seen.steps),
            annotations=annotations or turn._annotations,
            attempt=len(turn._attempts) + 1 if side == "output" else 1,
            turn_id=turn.turn_id,
            conversation_id=turn.conversation_id,
            call=call,
            tool=tool,
            earlier_calls=(*turn._done, *(earlier for _, earlier in calls[:position])),
        )

    def _labels(self, turn: TurnState) -> dict[str, Any]:
        return {
            "tercel.atom.name": self.atom.name,
            "tercel.turn.id": turn.turn_id,
            "tercel.conversation.id": turn.conversation_id,
        }

    def _span(self, turn: TurnState, ctx: OrbitalContext) -> Span:
        if ctx.call and not self._chains[ctx.side]:
            return Span()
        labels = {"tercel.attempt": ctx.attempt, "gen_ai.tool.name": ctx.call and ctx.call.name}
        return turn._span.child(f"tercel.{ctx.side}", self._labels(turn) | labels)
