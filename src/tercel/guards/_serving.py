"""What a server needs of the engine, for a client that brings its own tools and its own history."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tercel.guards import _provenance as provenance
from tercel.guards._chain import as_json
from tercel.guards._engine import Engine
from tercel.guards._orbital import OrbitalContext
from tercel.guards._reports import OrbitalResult
from tercel.guards._sides import Transcript
from tercel.guards._turn import TurnState
from tercel.messages import Message, ToolCall
from tercel.tools import Registry
from tercel.tracing import Span


@dataclass
class Client:
    """One request's rules. They are no orbitals, because an atom may be set only to observe those.

    Attributes:
        own: the engine without the client's tools.
        is_supervised: each call with side effects asks.
    """

    own: Engine
    is_supervised: bool
    has_read_marked: bool = False

    def is_spared(self, turn: TurnState, ctx: OrbitalContext) -> bool:
        """Whether the call is of the client's own tool, after no result but those it trusts."""
        if ctx.tool is None or ctx.tool.function is not None or self.has_read_marked:
            return False
        return not _holds_marked(self.own, turn, ctx.history, ctx.earlier_calls)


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


def for_client(engine: Engine, tools: Registry, *, supervised: bool = False) -> Engine:
    """`engine`, with the same orbitals, for one request that is offered `tools`."""
    own, engine = engine, copy.copy(engine)
    engine.tools, engine._client = tools, Client(own, supervised)
    return engine


def restore_marks(engine: Engine, turn: TurnState, marks: Marks) -> None:
    turn._untrusted |= {*marks.untrusted}
    turn._is_tainted |= marks.tainted
    if engine._client:
        engine._client.has_read_marked = marks.read_marked


def marks_after(own: Engine, turn: TurnState, messages: Sequence[Message], before: Marks) -> Marks:
    called = {call.name for message in messages for call in message.calls}
    has_read_marked = before.read_marked or _holds_marked(own, turn, messages)
    return Marks(sorted(called & turn._untrusted), turn.is_tainted, has_read_marked)


def span_of(turn: TurnState) -> Span:
    return turn._span


def earlier_turn(turn: TurnState, verdicts: list[OrbitalResult]) -> TurnState:
    """One from `turn`'s history, to check again. It adds to `verdicts`, and is never reported.

    It is open for results, whatever becomes of its request.
    """
    return TurnState(turn.turn_id, turn.conversation_id, _phase="open", _checks=verdicts)


async def check_earlier(engine: Engine, turn: TurnState, text: str, seen: Transcript) -> str | None:
    """An `earlier_turn`'s `text` as the input orbitals leave it, or `None` if one stops it."""
    # `run_input` would search the whole history for untrusted results, for each message.
    ctx = engine._context(turn, "input", text, seen)
    outcome = await engine._chains["input"].run(ctx, Span(), turn._checks.append)
    decision = engine._decide_input(turn, outcome)
    turn._phase = "open"
    return decision.message if decision.kind == "proceed" else None


async def annotate(engine: Engine, turn: TurnState, call: ToolCall, seen: Transcript) -> None:
    """Recover what the call orbitals said of `call`, which result orbitals may read.

    The call has been made, so their verdicts are void, and `run_call` would ask for approval.
    """
    tool = engine.tools.find(call.name)
    ctx = engine._context(turn, "call", as_json(call.arguments), seen, call, tool)
    outcome = await engine._chains["call"].run(ctx, Span(), lambda _: None)
    turn._call_annotations[call.id] = outcome.annotations


def _holds_marked(
    own: Engine, turn: TurnState, history: Sequence[Message], calls: Iterable[ToolCall] = ()
) -> bool:
    """Whether a tool that the atom or the client marks `untrusted` has been called."""
    # Every result of a client's is untrusted, so the tools' names must tell which it trusts.
    unmarked = [replace(one, untrusted=False) if one.untrusted else one for one in history]
    named = {*own.atom.untrusted, *turn._untrusted}
    return provenance.is_tainted(unmarked, calls, own.tools, named)
