"""Telling a model what was wrong with its reply, and asking again."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeVar

from tercel.errors import CallError
from tercel.routing._passes import Draft, Event
from tercel.routing._prompt import Prompt

T = TypeVar("T")


def with_repairs(
    prompt: Prompt,
    write: Callable[[Prompt], Generator[Event, None, Draft]],
    read: Callable[[Draft], T],
    max_repairs: int,
) -> Generator[Event, None, T]:
    """Ask until `read` accepts a reply, each time telling the model what was wrong."""
    repairs = 0
    while True:
        draft = yield from write(prompt)
        try:
            return read(draft)
        except CallError as error:
            if not max_repairs or error.code == "E_LIMIT":
                raise
            if repairs == max_repairs:
                raise CallError(
                    "E_RETRY_EXHAUSTED",
                    f"no valid reply in {repairs + 1} tries; the last had {error.code}: "
                    f"{error.message}",
                    hint=error.hint or "reword the request, or use a larger model.",
                ) from error
            repairs += 1
            prompt = prompt.then(draft.raw, f"That is not valid: {error.message} Try again.")
