"""The two ways in which a run ends without an output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tercel.errors import TercelError


class WorkflowError(TercelError):
    """A step failed. `__cause__` is what it raised, if it ran in this process.

    Attributes:
        step: its name, or `None` where no step is at fault, as in a cancelled run.
        item: the index of the item that failed, if the step is a map.
        results: the output of each finished step, by name.
        partial: the finished items of each unfinished map, by name and then by index.
        state: for `resume`, as plain JSON; `None` if a value that is still needed is not JSON.
        run_id: that of a durable run.
    """

    code = "E_STEP_FAILED"
    run_id: str | None = None

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        hint: str | None = None,
        step: str | None = None,
        item: int | None = None,
    ) -> None:
        super().__init__(message, code=code, hint=hint)
        self.step = step
        self.item = item
        self.results: dict[str, Any] = {}
        self.partial: dict[str, dict[int, Any]] = {}
        self.state: dict[str, Any] | None = None


class WorkflowPaused(TercelError):
    """The run waits for approval. This is no failure, so it is no `WorkflowError`.

    Attributes:
        pending: each question, as a dict of `id`, `step`, `item`, `reason`, an approval step's
            `input`, and an agent's `call`.
        results: the output of each finished step, by name.
        state: for `resume`, as plain JSON.
        run_id: that of a durable run.
    """

    code = "E_PAUSED"
    run_id: str | None = None

    def __init__(self, state: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        self.state = dict(state)
        self.results = dict(results)
        self.pending: list[dict[str, Any]] = list(state["pending"])
        super().__init__(
            f'step "{self.pending[0]["step"]}" waits for approval.',
            hint="catch WorkflowPaused, and give the answer to resume.",
        )
