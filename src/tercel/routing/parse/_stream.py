"""Show an answer while it is still being written."""

from __future__ import annotations

from collections.abc import Collection

from tercel.routing.parse._scanner import Scanner

# Held text is read again with each chunk up to this length, and past it only when it has grown
# by a quarter, which keeps the total time linear.
_EAGER_CHARS = 256


class AnswerStream:
    """Pass on the part of an unfinished reply that is safe to show.

    Reasoning, markers, trailing space and whatever may start a call are held back. If the whole
    reply parses as an answer, what `feed` returned is a prefix of it, however it was chunked. If
    it parses as calls, only the prose before the first of them was returned.

    One thing cannot be foreseen: without `thinking`, a `</think>` that nothing opened turns the
    prose before it into reasoning. If some of that was shown already, `feed` returns nothing
    more, and `finish` gives the whole answer as a new paragraph.
    """

    def __init__(self, names: Collection[str], *, thinking: bool = False) -> None:
        self._scanner = Scanner(names, thinking=thinking)
        self._held: list[str] = []
        self._chars_until_scan = 0
        self._trailing_space: list[str] = []
        self._shown: list[str] = []
        self._showed_reasoning = False

    def feed(self, chunk: str) -> str:
        """Take the next piece of the reply, and return the text that can now be shown."""
        scanner = self._scanner
        if scanner.stopped or self._showed_reasoning:
            return ""
        self._held.append(chunk)
        self._chars_until_scan -= len(chunk)
        if self._chars_until_scan > 0:
            return ""

        text = "".join(self._held)
        was_retracted = scanner.retracted
        held = text[scanner.scan_part(text) :]
        self._held = [held]
        self._chars_until_scan = len(held) // 4 if len(held) > _EAGER_CHARS else 0
        if scanner.retracted and not was_retracted and self._shown:
            self._showed_reasoning = True
            return ""
        prose = "".join(scanner.prose)
        scanner.prose.clear()
        return self._show(prose)

    def finish(self, answer: str) -> str:
        """Given the text of the parsed reply, return what is still to be shown of it."""
        shown = "".join(self._shown)
        if answer.startswith(shown):
            return answer[len(shown) :]
        return f"\n\n{answer}" if answer else ""

    def _show(self, prose: str) -> str:
        if not self._shown:
            prose = prose.lstrip()
        words = prose.rstrip()
        shown = ""
        if words:
            shown = "".join(self._trailing_space) + words
            self._trailing_space.clear()
            self._shown.append(shown)
        self._trailing_space.append(prose[len(words) :])
        return shown
