"""A limit on the length of a conversation."""

from __future__ import annotations

from typing import Any, Unpack

from tercel._settings import require_count
from tercel.guards._builtin._options import require_text
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions, Verdict, instant


class TurnLimitOrbital(Orbital):
    """Answers with `reply` past `max_turns` messages from the user. It needs the whole history.

    In the last `warn_before` turns, the model is given `warning` as guidance.
    """

    sides = frozenset({"input"})
    calls_model = False

    def __init__(
        self,
        *,
        max_turns: int,
        reply: str = "This conversation has reached its limit. Please start a new one.",
        warn_before: int | None = None,
        warning: str = "The conversation is nearly at its limit. Help the user to finish.",
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        self.max_turns = require_count("max_turns", max_turns)
        self.warn_before = 0 if warn_before is None else require_count("warn_before", warn_before)
        self.reply = require_text("reply", reply)
        self.warning = require_text("warning", warning)

    @instant()
    async def check(self, ctx: OrbitalContext) -> Verdict:
        turn = 1 + sum(message.role == "user" for message in ctx.history)
        notes = {"turn": turn, "max_turns": self.max_turns}
        if turn > self.max_turns:
            return Verdict.respond(self.reply, reason="turn_limit", annotations=notes)
        if turn > self.max_turns - self.warn_before:
            return Verdict.allow(self.warning, reason="turn_limit_warning", annotations=notes)
        return Verdict.allow(annotations=notes)

    def config(self) -> dict[str, Any]:
        names = ("max_turns", "reply", "warn_before", "warning")
        return super().config() | {name: getattr(self, name) for name in names}
