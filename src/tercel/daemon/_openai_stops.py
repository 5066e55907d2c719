"""Ending a text at a client's stop sequence, which may come in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class Stops:
    """One text's filter. It holds back as much as could still turn out to be a stop sequence."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self._sequences = sequences
        self._reach = max(map(len, sequences), default=1) - 1
        self._held = ""

    def feed(self, text: str) -> str:
        """Take the next piece, and return what may now be shown."""
        self._held += text
        end = min(len(self.cut(self._held)), max(len(self._held) - self._reach, 0))
        shown, self._held = self._held[:end], self._held[end:]
        return shown

    def finish(self) -> str:
        return self.cut(self._held)

    def cut(self, text: str) -> str:
        starts = (text.find(sequence) for sequence in self._sequences)
        return text[: min((start for start in starts if start >= 0), default=len(text))]
