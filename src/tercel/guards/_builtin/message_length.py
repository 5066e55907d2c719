"""A limit on the length of a message."""

from __future__ import annotations

from typing import Any, Unpack

from tercel._settings import require_count
from tercel.errors import TercelConfigError
from tercel.guards._builtin._options import optional_text, require_text
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions, Verdict, instant


class MessageLengthOrbital(Orbital):
    """Blocks a long message with `reply`, and has a long draft written again under `guidance`.

    Words are what white space separates. The default guidance states the limits.
    """

    sides = frozenset({"input", "output"})
    calls_model = False

    def __init__(
        self,
        *,
        max_words: int | None = None,
        max_chars: int | None = None,
        reply: str = "That message is too long. Please send a shorter one.",
        guidance: str | None = None,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        if max_words is None and max_chars is None:
            raise TercelConfigError("a message's length needs max_words, max_chars or both.")
        self.max_words = None if max_words is None else require_count("max_words", max_words)
        self.max_chars = None if max_chars is None else require_count("max_chars", max_chars)
        self.reply = require_text("reply", reply)
        limits = {"words": max_words, "characters": max_chars}
        most = " and ".join(f"{limit} {unit}" for unit, limit in limits.items() if limit)
        self.guidance = optional_text("guidance", guidance) or f"Answer in at most {most}."

    @instant()
    async def check(self, ctx: OrbitalContext) -> Verdict:
        words, chars = len(ctx.message.split()), len(ctx.message)
        notes = {"words": words, "chars": chars}
        if words <= (self.max_words or words) and chars <= (self.max_chars or chars):
            return Verdict.allow(annotations=notes)
        if ctx.side == "input":
            return Verdict.block(self.reply, reason="message_too_long", annotations=notes)
        return Verdict.block(guidance=self.guidance, reason="reply_too_long", annotations=notes)

    def config(self) -> dict[str, Any]:
        names = ("max_words", "max_chars", "reply", "guidance")
        return super().config() | {name: getattr(self, name) for name in names}
