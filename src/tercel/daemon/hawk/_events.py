"""A chat as the events of the Hawk protocol, framed so that each known SDK reads the same text."""

from __future__ import annotations

import re

from tercel.agent import CallFinished, CallStarted
from tercel.daemon._http import ApiError, Data, to_json
from tercel.daemon.turns import call_record
from tercel.guards import write_call
from tercel.messages import TextDelta
from tercel.wire import unsaid

_MAX_LINE_BYTES = 1_000_000  # Go reads no line of over 1 MiB.
_UNBOUNDED = ("response", "error", "calls")
_LINE_END = re.compile(r"\r\n?")
# Go and TypeScript drop newlines at the start of a frame, so each piece takes those that follow.
_PIECE = re.compile(r".{1,65536}\n*", re.DOTALL)


class HawkFrames:
    """`extended` adds the events that only tercel's clients know to tell from text.

    Other clients read nothing but text, so they also get as text a `response` that was not
    streamed: results, a fault, or a request for approval.
    """

    def __init__(self, *, extended: bool) -> None:
        self._extended = extended
        self._said: list[str] = []
        self._held = ""

    def event(self, event: object) -> str:
        match event:
            case TextDelta(text):
                return self._text(text)
            case CallStarted(call, vetoed=vetoed) if self._extended:
                data = write_call(call) | ({"vetoed": True} if vetoed else {})
                return self._flush() + _frame(to_json(data), "call_started")
            case CallFinished(call) if self._extended:
                return self._flush() + _frame(to_json(call_record(call)), "call_finished")
        return ""

    def done(self, reply: Data) -> str:
        rest = "" if self._extended else unsaid("".join(self._said), reply["response"])
        frames = self._text(rest) + self._flush()
        for call in reply["tool_calls"]:
            frames += _frame(to_json(call | {"arguments": to_json(call["arguments"])}), "tool_call")
        data = to_json(reply)
        if not self._extended and len(data.encode()) > _MAX_LINE_BYTES:
            data = to_json({key: reply[key] for key in reply if key not in _UNBOUNDED})
        return frames + _frame(data, "done")

    def error(self, error: ApiError) -> str:
        return self._flush() + _frame(_LINE_END.sub("\n", str(error.info)), "error")

    def _text(self, text: str) -> str:
        """Frames for all but the last character and the line ends after it, as more may follow."""
        self._said.append(text)
        pending = self._held + text
        end = max(len(pending.rstrip("\r\n")) - 1, 0)
        self._held = pending[end:]
        return _text_frames(pending[:end])

    def _flush(self) -> str:
        text, self._held = self._held, ""
        return _text_frames(text)


def _text_frames(text: str) -> str:
    frames = []
    for piece in _PIECE.findall(_LINE_END.sub("\n", text)):
        # Go unwraps a frame that is a JSON object with a "content".
        is_like_object = piece.lstrip().startswith("{") and piece.rstrip().endswith("}")
        end = piece.find("}")
        frames += [piece[:end], piece[end:]] if is_like_object else [piece]
    return "".join(map(_frame, frames))


def _frame(data: str, name: str | None = None) -> str:
    lines = "".join(f"data: {line}\n" for line in data.split("\n"))
    return f"event: {name}\n{lines}\n" if name else f"{lines}\n"
