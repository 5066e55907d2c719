"""Streaming under output orbitals: text is let out once they have passed it, and never before.

The gate only holds text back. `Engine.run_output` has the last word, on the whole draft, so a
verdict on a part of it that more text overturns (a word that was the start of a longer one) costs
nothing but a wait.
"""

from __future__ import annotations

from dataclasses import replace

from tercel.guards._chain import Chain
from tercel.guards._orbital import OrbitalContext
from tercel.tracing import Span

# Each check reads the draft from its start. Checking a long one only after it has grown by this
# share keeps the sum of them linear.
_GROWTH = 1 / 64
_BREAK = "\n\n"


class OutputGate:
    """Feed it the model's text, show what it returns, and end with `finish`.

    Attributes:
        shown: all that it has let out of the current draft.
    """

    def __init__(self, chain: Chain, ctx: OrbitalContext) -> None:
        self._chain = chain
        self._lookahead = chain.lookahead
        self._ctx = replace(ctx, partial=True)
        self._draft = ""
        self._checked_chars = 0
        self._needs_break = False
        self.shown = ""

    @property
    def checks(self) -> bool:
        """Whether `feed` runs orbitals. Otherwise it lets all text out, or none."""
        return self._chain.enforces and self._lookahead is not None

    async def feed(self, text: str) -> str:
        """Take the next piece of the draft, and return what may now be shown."""
        self._draft += text
        if not self._chain.enforces:
            return self._release(self._draft)
        size, lookahead = len(self._draft), self._lookahead
        if lookahead is None or size <= lookahead or size < self._checked_chars * (1 + _GROWTH):
            return ""
        self._checked_chars = size
        ctx = replace(self._ctx, message=self._draft)
        outcome = await self._chain.run(ctx, Span(), lambda _: None)
        return "" if outcome.stop else self._release(outcome.ctx.message)

    def restart(self) -> None:
        """Drop what is held, for a new draft after a regeneration or a step of calls."""
        self._needs_break |= bool(self.shown)
        self._draft, self._checked_chars, self.shown = "", 0, ""

    def finish(self, reply: str) -> str:
        """What is left to show of the settled `reply`; all of it, if it replaces what was shown."""
        if self.shown.rstrip().endswith(reply.strip()):
            return ""
        if reply.startswith(self.shown.lstrip()):
            self.shown = self.shown.lstrip()
        elif not reply.startswith(self.shown):
            self.restart()
        return self._release(reply)

    def _release(self, passed: str) -> str:
        if not passed.startswith(self.shown) or not (text := passed[len(self.shown) :]):
            return ""
        self.shown = passed
        gap, self._needs_break = _BREAK if self._needs_break else "", False
        return gap + text
