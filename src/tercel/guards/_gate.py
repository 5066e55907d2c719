"""Streaming under output orbitals: text is let out once they have passed it, and never before.

The gate only holds text back. `Engine.run_output` has the last word, on the whole draft, so a
verdict on a part of it that more text overturns (a word that was the start of a longer one) costs
nothing but a wait.
"""

from __future__ import annotations

from dataclasses import replace

from tercel.guards._chain import Chain, Flow
from tercel.guards._orbital import OrbitalContext
from tercel.tracing import Span

# Each check reads the draft from its start. Checking a long one only after it has grown by this
# share keeps the sum of them linear.
_GROWTH = 1 / 64
_BREAK = "\n\n"


class Gate:
    """`OutputGate`, with no I/O."""

    def __init__(self, chain: Chain, ctx: OrbitalContext) -> None:
        self._chain = chain
        self._lookahead = chain.lookahead
        self._ctx = replace(ctx, partial=True)
        # In pieces, since adding to a string would copy all of it for each one.
        self._draft: list[str] = []
        self._shown: list[str] = []
        self._chars = self._checked_chars = 0
        self._needs_break = False

    @property
    def shown(self) -> str:
        """All that it has let out of the current draft."""
        return "".join(self._shown)

    def check(self, text: str) -> Flow[str]:
        """Take the next piece of the draft, and return what may now be shown."""
        if not self._chain.enforces:
            return self._let_out(text)
        self._draft.append(text)
        self._chars += len(text)
        is_due = self._chars >= self._checked_chars * (1 + _GROWTH)
        if self._lookahead is None or self._chars <= self._lookahead or not is_due:
            return ""
        self._checked_chars = self._chars
        ctx = replace(self._ctx, message="".join(self._draft))
        outcome = yield from self._chain.run(ctx, Span(), lambda _: None)
        return "" if outcome.stop else self._release(outcome.ctx.message)

    def restart(self) -> None:
        """Drop what is held, for a new draft after a regeneration or a step of calls."""
        self._needs_break |= bool(self.shown)
        self._draft, self._shown = [], []
        self._chars = self._checked_chars = 0

    def finish(self, reply: str) -> str:
        """What is left to show of the settled `reply`; all of it, if it replaces what was shown."""
        shown = self.shown
        if shown.rstrip().endswith(reply.strip()):
            return ""
        if reply.startswith(shown.lstrip()):
            self._shown = [shown.lstrip()]
        elif not reply.startswith(shown):
            self.restart()
        return self._release(reply)

    def _release(self, passed: str) -> str:
        shown = self.shown
        return self._let_out(passed[len(shown) :]) if passed.startswith(shown) else ""

    def _let_out(self, text: str) -> str:
        if not text:
            return ""
        self._shown.append(text)
        gap, self._needs_break = _BREAK if self._needs_break else "", False
        return gap + text
