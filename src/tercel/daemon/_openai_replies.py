"""A completion on the wire: one object, or a stream of chunks."""

from __future__ import annotations

import json
import secrets
import time

from tercel.daemon._http import ApiError, Data
from tercel.daemon._openai_errors import error_body
from tercel.daemon._openai_turn import Outcome, Turn
from tercel.daemon._replies import guard_records
from tercel.messages import Message, TextDelta
from tercel.routing._chat import total_tokens


def new_head(model: str) -> Data:
    """What a completion and all of its chunks have in common."""
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}


def completion(head: Data, turn: Turn, outcome: Outcome) -> Data:
    message = Message("assistant", outcome.text, calls=outcome.calls).to_dict() | {"refusal": None}
    if outcome.is_refusal:
        message |= {"content": None, "refusal": outcome.text}
    elif outcome.calls and not outcome.text:
        message["content"] = None
    usage, ending = turn.router.usage, outcome.finish_reason
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": total_tokens(usage),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "tercel": {
            "status": outcome.status,
            "confidence": outcome.confidence,
            "guards": guard_records(turn.state.report),
            "altered": sorted(turn.history.altered),
        },
    }


class ChunkFrames:
    """The content of the completion that ends a stream must start with all that was sent."""

    def __init__(self, head: Data, *, include_usage: bool) -> None:
        self._head = head | {"object": "chat.completion.chunk"}
        self._include_usage = include_usage
        self._role = {"role": "assistant"}
        self._sent_chars = 0

    def event(self, event: object) -> str:
        if not isinstance(event, TextDelta):
            return ""
        self._sent_chars += len(event.text)
        return self._chunk({"content": event.text})

    def done(self, reply: Data) -> str:
        (choice,) = reply["choices"]
        message, deltas = choice["message"], []
        if rest := (message["content"] or "")[self._sent_chars :]:
            deltas.append({"content": rest})
        if message["refusal"]:
            deltas.append({"refusal": message["refusal"]})
        for index, call in enumerate(message.get("tool_calls", ())):
            deltas.append({"tool_calls": [{"index": index, **call}]})
        frames = "".join(map(self._chunk, deltas))
        frames += self._chunk({}, choice["finish_reason"], tercel=reply["tercel"])
        if self._include_usage:
            frames += _frame(self._head | {"choices": [], "usage": reply["usage"]})
        return frames + "data: [DONE]\n\n"

    def error(self, error: ApiError) -> str:
        return _frame(error_body(error))

    def _chunk(self, delta: Data, ending: str | None = None, **more: Data) -> str:
        # Clients join the strings of all deltas, so the role is said once.
        delta, self._role = self._role | delta, {}
        choice = {"index": 0, "delta": delta, "finish_reason": ending, "logprobs": None}
        usage = {"usage": None} if self._include_usage else {}
        return _frame({**self._head, "choices": [choice], **usage, **more})


def _frame(data: Data) -> str:
    # In ASCII, since some clients also end a line at U+0085, U+2028 and U+2029.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
