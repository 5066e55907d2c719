"""What a runner is handed, and what comes of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tercel.errors import ErrorInfo, TercelError
from tercel.tools._render import describe_exception

Place = tuple[str, int | None]


@dataclass(frozen=True)
class Task:
    """One step, one item of a map, or a step's condition.

    It goes on from what it `saved` when it failed, or when it asked the questions that `answers`
    has by their ids. `is_tainted` says that `value` may hold text from an untrusted result.
    """

    step: str
    value: Any
    item: int | None = None
    is_condition: bool = False
    answers: dict[str, bool] | None = None
    saved: Any = None
    is_tainted: bool = False

    @property
    def place(self) -> Place:
        return self.step, self.item


@dataclass(frozen=True)
class Done:
    """`is_tainted` if the task met an untrusted result. Its input's taint passes on anyway."""

    value: Any
    is_tainted: bool = False


@dataclass(frozen=True)
class Asked:
    """The task waits for the answers to `questions`, each made by `question`."""

    questions: list[dict[str, Any]]
    saved: Any = None


@dataclass(frozen=True)
class Failed:
    """`problem` completes a sentence that starts with the step's name.

    `is_final` bars a retry. `saved` is what a resumption can go on from.
    """

    problem: str
    code: str = "E_STEP_FAILED"
    hint: str | None = None
    raised: BaseException | None = None
    is_final: bool = False
    saved: Any = None


Outcome = Done | Asked | Failed


def question(
    key: str, reason: str | None, *, value: Any = None, call: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`key` tells it from the task's other questions, and is empty if there can be none."""
    return {"id": key, "reason": reason, "input": value, "call": call}


def failure_from(error: BaseException) -> Failed:
    if isinstance(error, TercelError):
        return Failed(f"failed: {error.message}", hint=error.hint, raised=error)
    return Failed(f"raised {describe_exception(error)}", raised=error)


def as_error(info: ErrorInfo) -> TercelError:
    """An exception whose `info` is this one, causes included."""
    error = TercelError(info.message, code=info.code, hint=info.hint)
    error.__cause__ = as_error(info.cause) if info.cause else None
    return error
