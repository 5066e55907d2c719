"""What a server's client may ask of one run, beyond what the agent was built with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tercel.routing._job import Choice
from tercel.routing._shapes import Shape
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
