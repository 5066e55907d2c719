"""The engine for a server's request, whose client brings its own tools and its own history."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercel.guards._chain import as_json
from tercel.guards._engine import Engine, calls_untrusted, rule_asks
from tercel.guards._orbital import OrbitalContext
from tercel.guards._state import Transcript, TurnState
from tercel.messages import Message, ToolCall
from tercel.tools import Registry


class Marks(NamedTuple):
    """What a conversation must remember of untrusted results, as its history may lose the cause.

    Attributes:
        untrusted: the names of tools that only a client marked so.
        tainted: the atom's own tools ask.
        read_marked: a client's tools ask too.
    """

    untrusted: Sequence[str] = ()
    tainted: bool = False
    read_marked: bool = False


class ClientEngine(Engine):
    """`engine`, with the same orbitals, for one request that is offered `tools`.

    If it is `supervised`, each call with side effects asks. That is no orbital, because an atom may
    be set only to observe those.
    """

    def __init__(
        self, engine: Engine, tools: Registry | None = None, *, supervised: bool = False
    ) -> None:
        vars(self).update(vars(engine))
        self.tools = engine.tools if tools is None else tools
        self._own_tools = engine.tools
        self._is_supervised = supervised
        self._has_read_marked = False

    def restore_marks(self, turn: TurnState, marks: Marks) -> None:
        turn.distrust(marks.untrusted, tainted=marks.tainted)
        self._has_read_marked = marks.read_marked

    def marks_after(self, turn: TurnState, messages: Sequence[Message], before: Marks) -> Marks:
        called = {call.name for message in messages for call in message.calls}
        has_read_marked = before.read_marked or self._holds_marked(turn, messages)
        return Marks(sorted(called & turn.untrusted), turn.is_tainted, has_read_marked)

    async def check_earlier(self, aside: TurnState, text: str, seen: Transcript) -> str | None:
        """An earlier message's `text` as the input orbitals leave it, or `None` if one stops it."""
        # `run_input` would search the whole history for untrusted results, for each message.
        ctx = aside.context("input", text, seen)
        outcome = await self._chains["input"].run(ctx, record=aside.record)
        aside.open(outcome.annotations)
        return None if outcome.stop else outcome.ctx.message

    async def annotate(self, turn: TurnState, call: ToolCall, seen: Transcript) -> None:
        """Recover what the call orbitals said of `call`, which result orbitals may read.

        The call has been made, so their verdicts are void, and `run_call` would ask for approval.
        """
        ctx = turn.context("call", as_json(call.arguments), seen, call, self.tools.find(call.name))
        outcome = await self._chains["call"].run(ctx)
        turn.annotate({call.id: outcome.annotations})

    def _own_question(self, turn: TurnState, call: ToolCall, ctx: OrbitalContext) -> str | None:
        if self._is_supervised and self.has_effects(call, ctx.tool):
            turn.record(rule_asks(call, "autonomy", "supervised"))
            return "the turn is supervised"
        # Every result of a client's is untrusted, but its own tools ask only after a marked one.
        is_clients = ctx.tool is not None and ctx.tool.function is None
        if is_clients and not (
            self._has_read_marked or self._holds_marked(turn, ctx.history, ctx.earlier_calls)
        ):
            return None
        return super()._own_question(turn, call, ctx)

    def _holds_marked(
        self, turn: TurnState, history: Sequence[Message], calls: Iterable[ToolCall] = ()
    ) -> bool:
        """Whether a tool that the atom or the client marks `untrusted` has been called."""
        others = turn.untrusted.union(self.atom.untrusted)
        return calls_untrusted(history, calls, self._own_tools, others)
