"""Reading a chat or text completion in OpenAI's format, streamed or whole."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field

from tercel.backends._base import Chunk, Request
from tercel.backends._framing import Json, Scanner, malformed, objects, optional, parse
from tercel.messages import ToolCall, Usage, new_call_id, well_formed
from tercel.wire import read_json


@dataclass
class _PartialCall:
    id: str
    name: str = ""
    _pieces: list[str] = field(default_factory=list)
    _scanner: Scanner = field(default_factory=Scanner)
    _is_closed: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self._pieces)

    def extend(self, text: str) -> None:
        self._pieces.append(text)
        self._is_closed = self._is_closed or self._scanner.find_end(text) is not None

    def read_arguments(self) -> Json | None:
        return {} if self.arguments.strip() in ("", "null") else parse(self.arguments)

    def is_continued_by(self, id: str, name: str) -> bool:
        """Some servers give every call the index 0, and some repeat the name in every piece."""
        if id and self.id and id != self.id:
            return not name
        if not (name and self.name):
            return True
        return name == self.name and not self._is_closed


def read_reply(
    events: Iterable[Json], request: Request, on_thinking: Callable[[], None]
) -> Generator[Chunk, None, None]:
    """Yield the text as it comes, and the calls at the end. Reasoning is left out.

    LM Studio holds a thinking model to a schema from its first token, and then reports the value
    as reasoning. So under a schema, reasoning that is one JSON value stands in for a missing text.
    """
    thoughts: list[str] = []
    calls: list[_PartialCall] = []
    latest: dict[int, _PartialCall] = {}  # By the index that the server gives.
    reason, usage, pieces, is_blank = "", None, 0, True
    for event in events:
        if counts := optional(event, "usage", dict):
            usage = _usage(counts)
        for choice in objects(event, "choices")[:1]:
            whole = "message" in choice and "delta" not in choice
            delta = optional(choice, "message" if whole else "delta", dict)
            if whole and not delta:
                raise malformed('has no valid "message"')
            for piece in objects(delta, "tool_calls"):
                _add(calls, latest, piece, whole)
            if thought := optional(delta, "reasoning_content", str):
                on_thinking()
                thoughts.append(thought)
            elif isinstance(delta.get("reasoning"), str):  # Gateways put objects there too.
                thoughts.append(delta["reasoning"])
            text = optional(delta, "content", str) or optional(delta, "refusal", str)
            if text := text or optional(choice, "text", str):
                pieces, is_blank = pieces + 1, is_blank and text.isspace()
                yield Chunk(text)
            reason = optional(choice, "finish_reason", str) or reason
    if not reason:
        return
    if reason in ("error", "abort"):
        raise malformed("was abandoned by the server")
    usage = usage or Usage(completion_tokens=pieces)
    if request.schema is not None and is_blank and _is_json(value := "".join(thoughts)):
        yield Chunk(well_formed(value))
    at_cap = usage.completion_tokens >= request.max_tokens
    yield _last_chunk(calls, reason == "length", at_cap, usage)


def _is_json(text: str) -> bool:
    try:
        read_json(text)
    except ValueError:
        return False
    return True


def _add(
    calls: list[_PartialCall], latest: dict[int, _PartialCall], piece: Json, whole: bool
) -> None:
    function = optional(piece, "function", dict)
    index, id = optional(piece, "index", int), optional(piece, "id", str)
    name = optional(function, "name", str)
    arguments = function.get("arguments")
    if not isinstance(arguments, str | None):
        arguments = json.dumps(arguments)
    call = latest.get(index)
    repeated = call is not None and bool(id) and id == call.id and not arguments
    if whole or call is None or not (repeated or call.is_continued_by(id, name)):
        call = latest[index] = _PartialCall(id)
        calls.append(call)
    call.id, call.name = call.id or id, call.name or name
    call.extend(arguments or "")


def _last_chunk(calls: list[_PartialCall], cut: bool, at_cap: bool, usage: Usage) -> Chunk:
    # Some servers report a call that the cap cut short as if it were whole.
    cut = cut or (at_cap and bool(calls) and parse(calls[-1].arguments) is None)
    whole: dict[str, ToolCall] = {}
    for call in calls:
        if not call.name or (arguments := call.read_arguments()) is None:
            # That is the model's fault, which the router can repair if it gets the text.
            return Chunk(_as_text(calls), finish="length" if cut else "stop", usage=usage)
        id = call.id if call.id and call.id not in whole else new_call_id()
        whole[id] = ToolCall(call.name, arguments, id)
    return Chunk(calls=tuple(whole.values()), finish="length" if cut else "stop", usage=usage)


def _as_text(calls: list[_PartialCall]) -> str:
    written = (
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for call in calls
    )
    return "".join(f"<tool_call>{call}</tool_call>" for call in written)


def _usage(counts: Json) -> Usage:
    details = optional(counts, "prompt_tokens_details", dict)
    return Usage(
        prompt_tokens=optional(counts, "prompt_tokens", int),
        cached_tokens=optional(details, "cached_tokens", int),
        completion_tokens=optional(counts, "completion_tokens", int),
    )
