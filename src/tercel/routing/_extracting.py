"""Typed data from text."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Generator, Sequence
from dataclasses import replace

from tercel.errors import CallError
from tercel.messages import Message
from tercel.routing._checking import is_deeper, restored
from tercel.routing._job import Settings
from tercel.routing._schema import resolve, type_of
from tercel.routing._shapes import Shape, T, wrap
from tercel.routing.decode import (
    Draft,
    Event,
    constrained_pass,
    is_constrained,
    value_constraint,
    with_repairs,
)
from tercel.routing.prompt import Prompt, extracting_prompt
from tercel.routing.read import with_excerpts

_OPENERS = {"object": "{", "array": "["}
_END_OF_THOUGHT = "</think>"


def extract(
    settings: Settings, conversation: Sequence[Message], shape: Shape[T], max_tokens: int | None
) -> Generator[Event, None, tuple[T, str]]:
    """Return the validated value, and the JSON that it was read from."""
    backend, limits, schema = settings.backend, settings.limits, shape.schema
    opener = _OPENERS.get(type_of(resolve(schema.get("$ref", "#"), schema)) or "")
    # A bare number has no end that a grammar can see: decoding would stop at its first digit.
    wrapped = opener is None and is_constrained(backend)
    if wrapped:
        schema, opener = wrap(schema), "{"
    constraint = value_constraint(schema)

    def write(prompt: Prompt) -> Generator[Event, None, Draft]:
        return constrained_pass(backend, prompt, constraint, source=conversation[-1].content)

    def read(draft: Draft) -> tuple[T, str]:
        value = _read_value(draft, opener)
        if wrapped and isinstance(value, dict):
            value = value.get("value", value)
        if is_deeper(value, limits.max_depth):
            raise CallError("E_LIMIT", f"the reply is more than {limits.max_depth} levels deep.")
        text = json.dumps(restored(value, limits.max_depth))
        return shape.read(text), text

    shown = with_excerpts(conversation, limits.max_result_chars, sys.maxsize)
    prompt = replace(extracting_prompt(shown, schema), max_tokens=max_tokens)
    return with_repairs(prompt, write, read, settings.max_repairs)


def _read_value(draft: Draft, opener: str | None) -> object:
    """The JSON in a reply that may have reasoning, prose or a code fence around it."""
    text = draft.text.strip()
    cut = CallError(
        "E_TRUNCATED",
        "the reply was cut off at the token limit.",
        hint="raise the backend's max_output_tokens, or ask for less at once.",
    )
    if text.startswith("<think>") or (draft.thinking and not draft.steps):
        _, ended, text = text.partition(_END_OF_THOUGHT)
        if not ended:
            raise cut
    if not text.strip():
        raise cut if draft.cut else CallError("E_EMPTY", "the reply was empty.")
    if draft.cut and opener is None:
        raise cut
    # The tag ends reasoning that a server's template opened, unless it is inside the value.
    before, ended, after = text.partition(_END_OF_THOUGHT)
    try:
        try:
            value, end = _decode(text, opener)
        except ValueError:
            if not ended:
                raise
            end = 0
        return _decode(after, opener)[0] if ended and end <= len(before) else value
    except ValueError as error:
        syntax = CallError("E_BAD_SYNTAX", f"the reply is not JSON: {error}.")
        raise (cut if draft.cut else syntax) from error
    except RecursionError as error:
        raise CallError("E_LIMIT", "the reply is nested too deeply.") from error


def _decode(text: str, opener: str | None) -> tuple[object, int]:
    start = text.find(opener) if opener else -1
    if start < 0:
        start = len(text) - len(text.lstrip())
    decoder = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
    return decoder.raw_decode(text, start)


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError(f"{word[:20]} is not a finite number")
    return number
