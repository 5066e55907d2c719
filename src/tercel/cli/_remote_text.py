"""Telling the model's answer from the rest of a daemon's streamed text.

For clients that read nothing else, a daemon also streams as text a request for approval, and the
results and the fault that end a run. At the terminal some of those belong on stderr. So text is
held back for as long as it could be one of them; the reply at the end has all of it.
"""

from __future__ import annotations

from tercel.messages import CallResult
from tercel.tools import render_result

_ASKING = "Approve "


class AnswerFilter:
    def __init__(self) -> None:
        self._others = [_ASKING]
        self._held: str | None = ""

    def after(self, call: CallResult) -> None:
        """Take what follows as a new text, which may be the outcome of `call`."""
        outcome = call.error.message if call.error else render_result(call, None)
        self._others.append(outcome.lstrip())
        self._held = ""

    def feed(self, text: str) -> str:
        """What is now known to be part of the answer."""
        if self._held is None:
            return text
        text = self._held + text
        line = text.lstrip().partition("\n")[0]
        is_doubtful = line.startswith(_ASKING) or any(o.startswith(line) for o in self._others)
        self._held = text if is_doubtful else None
        return "" if is_doubtful else text
