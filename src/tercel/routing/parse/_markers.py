"""The control markers of every model family, as data."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto


class Marker(Enum):
    CALL_START = auto()
    CALL_END = auto()
    THINK_START = auto()
    THINK_END = auto()
    TURN_END = auto()


XML_FUNCTION = "<function="

THINK_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
}

_SPELLINGS: dict[Marker, Iterable[str]] = {
    Marker.CALL_START: (
        "<tool_call>",
        "<tool_calls>",
        "<function_call>",
        "<|tool_call>",
        "<|tool_call|>",
        "<|tool_calls|>",
        "<|tool_call_start|>",
        "<|python_tag|>",
        "<start_function_call>",
        "[TOOL_CALLS]",
        XML_FUNCTION,
    ),
    Marker.CALL_END: (
        "</tool_call>",
        "</tool_calls>",
        "</function_call>",
        "<tool_call|>",
        "<|/tool_call|>",
        "<|/tool_calls|>",
        "<|tool_call_end|>",
        "<end_function_call>",
        "[/TOOL_CALLS]",
    ),
    Marker.THINK_START: THINK_TAGS.keys(),
    Marker.THINK_END: THINK_TAGS.values(),
    # The start of another turn, a tool's result included, ends this one too.
    Marker.TURN_END: (
        "<|im_end|>",
        "<|im_start|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|start_header_id|>",
        "<|start_of_role|>",
        "<|end|>",
        "<|assistant|>",
        "<|user|>",
        "<|system|>",
        "<end_of_turn>",
        "<start_of_turn>",
        "<turn|>",
        "<|turn>",
        "<eos>",
        "</s>",
        "[INST]",
        "[TOOL_RESULTS]",
        "<tool_response>",
        "<|tool_response>",
        "<|tool_response|>",
        "<|tool_response_start|>",
        "<start_function_response>",
    ),
}

MARKERS = {tag: kind for kind, tags in _SPELLINGS.items() for tag in tags}

_ANY = "|".join(map(re.escape, MARKERS))
MARKER = re.compile(_ANY)
# A marker alone between backticks is being talked about, not used.
MARKER_OR_MENTION = re.compile(f"`(?:{_ANY})`|{_ANY}")

LONGEST_MARKER = max(map(len, MARKERS))


def _index_beginnings() -> dict[str, set[Marker]]:
    beginnings: dict[str, set[Marker]] = {}
    for tag, kind in MARKERS.items():
        for length in range(1, len(tag)):
            beginnings.setdefault(tag[:length], set()).add(kind)
    return beginnings


_BEGINNINGS = _index_beginnings()


def unfinished_marker(text: str, start: int) -> set[Marker]:
    """The kinds of marker that the text from `start` to its end is the beginning of."""
    return _BEGINNINGS.get(text[start : start + LONGEST_MARKER], set())


def find_unfinished_marker(text: str) -> int:
    """Where the text ends in the beginning of a marker, or else its length."""
    for start in range(max(0, len(text) - LONGEST_MARKER), len(text)):
        if unfinished_marker(text, start):
            return start
    return len(text)


def find_unfinished_mention(text: str) -> int:
    """Where the text ends in a backtick that may open the mention of a marker, or its length."""
    start = text.rfind("`", -LONGEST_MARKER - 1)
    if start < 0:
        return len(text)
    rest = text[start + 1 :]
    return start if not rest or rest in _BEGINNINGS or rest in MARKERS else len(text)
