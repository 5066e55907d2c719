"""What a server may change about one run, and fitting a conversation to the model's window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from tercel.errors import CallError, TercelError
from tercel.messages import Message
from tercel.routing import Choice, Shape
from tercel.tools import Registry


@dataclass(frozen=True, kw_only=True)
class Steering:
    """The defaults are those of `Agent.run`.

    Attributes:
        instructions: join the agent's own.
        choice: `none` holds for the whole turn, and `required` until it has made a call.
        required: the tools among which a required call is chosen, if not all.
        parallel: a step may have several calls.
        chain: results will reach the model, however few steps are left.
        dry: end at the first calls, unchecked and unrun; they are left in `Progress.handed`.
        answer: false ends with no words where no tool fits. Questions and refusals keep theirs.
        shape: the answer is JSON of this shape, unless it is a refusal. Tools still come first.
        max_tokens: for each reply of the model, if below the backend's own cap.
    """

    instructions: str | None = None
    choice: Choice = "auto"
    required: Registry | None = None
    parallel: bool = True
    chain: bool = False
    dry: bool = False
    answer: bool = True
    shape: Shape[Any] | None = None
    max_tokens: int | None = None


@dataclass
class Window:
    """What the router is shown: the instructions, and the messages from `start` on."""

    start: int = 0

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        instructions = (one for one in messages[: self.start] if one.role == "system")
        return [*instructions, *messages[self.start :]]

    def shrink(self, messages: Sequence[Message]) -> bool:
        """Leave out the older half of the earlier turns, and say whether there were any.

        Dropping one turn at a time would change the start of every prompt, and so defeat the
        engine's cache of it.
        """
        shown = messages[self.start :]
        turns = [index for index, one in enumerate(shown) if index and one.role == "user"]
        if not turns:
            return False
        before = [0, *accumulate(map(_size, shown))]
        self.start += next(index for index in turns if 2 * before[index] >= before[turns[-1]])
        return True


def is_too_long(error: TercelError) -> bool:
    is_size_limit = error.code == "E_LIMIT" and not isinstance(error, CallError)
    return is_size_limit or error.code == "E_CONTEXT_OVERFLOW"


def _size(message: Message) -> int:
    return len(message.content) + sum(len(str(call.arguments)) for call in message.calls)
