"""What a runner is handed, what comes of it, and the JSON that is stored of both."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tercel.agent import read_error
from tercel.errors import ErrorInfo, TercelError
from tercel.tools import NotPlainError, describe_exception, jsonable, plain

if TYPE_CHECKING:
    from tercel.storage import Journal

Place = tuple[str, int | None]
Entries = dict[str, Any]
FORMAT_VERSION = 2
JSON_HINT = "use dicts with text keys, lists, text, numbers, booleans and None."

Record = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """One step, one item of a map, or a step's condition.

    It goes on from what it `saved` when it failed, or when it asked the questions that `answers`
    has by their ids. `is_tainted` says that `value` may hold text from an untrusted result.
    `log` is the `Log.entries` that it left then.
    """

    step: str
    value: Any
    item: int | None = None
    is_condition: bool = False
    answers: dict[str, bool] | None = None
    saved: Any = None
    is_tainted: bool = False
    log: Entries = field(default_factory=dict)

    @property
    def place(self) -> Place:
        return self.step, self.item


@dataclass(frozen=True)
class Log:
    """How far a task has come: `{"saved": ...}` to go on from, or its finished result.

    A run's state is written only when the run stops, and may be resumed twice. So a task that
    changes things also keeps a log, which outlasts its timeout and, with a `journal`, its process.

    Attributes:
        run: the id that all of the run's states have.
        key: the path to the task through nested workflows; empty for the run itself.
        entries: a revision and its data, by key, for an outermost task and those inside it.
    """

    run: str
    journal: Journal | None = None
    key: str = ""
    entries: Entries = field(default_factory=dict)
    is_nested: bool = False

    @property
    def revision(self) -> int:
        return int(self.entries.get(self.key, [0])[0])

    def of(self, task: Task) -> Log:
        key = self.key + json.dumps([task.step, task.item, task.is_condition])
        entries = self.entries if self.key else dict(task.log)
        return replace(self, key=key, entries=entries, is_nested=bool(self.key))

    def read(self) -> Any:
        if self.journal and (later := self.journal.read(self.run, self.key, self.revision)):
            self.entries[self.key] = list(later)
        return self.entries.get(self.key, [0, None])[1]

    def write(self, data: Any) -> None:
        """Raises `StorageError` if it is not on the disk, or another resumption wrote first."""
        if self.journal:
            self.journal.write(self.run, self.key, self.revision + 1, data)
        self.entries[self.key] = [self.revision + 1, data]

    def amend(self, data: Any) -> None:
        """Replace what was written last, but only for whoever is given this run's state."""
        if self.revision:
            self.entries[self.key] = [self.revision, data]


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
    log: Entries = field(default_factory=dict)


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
    log: Entries = field(default_factory=dict)


TaskResult = Done | Asked | Failed


def question(
    key: str, reason: str | None, *, value: Any = None, call: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`key` tells it from the task's other questions, and is empty if there can be none."""
    return {"id": key, "reason": reason, "input": value, "call": call}


def failure_from(error: BaseException) -> Failed:
    if isinstance(error, TercelError):
        may_have_run = not getattr(error, "safe_to_repeat", True)  # As the SDK's errors say.
        return Failed(
            f"failed: {error.message}", hint=error.hint, raised=error, is_final=may_have_run
        )
    return Failed(f"raised {describe_exception(error)}", raised=error)


def as_error(info: ErrorInfo) -> TercelError:
    """An exception whose `info` is this one, causes included."""
    error = TercelError(info.message, code=info.code, hint=info.hint)
    error.__cause__ = as_error(info.cause) if info.cause else None
    return error


class NotJSONError(ValueError):
    """The message completes "it cannot be saved:"."""


def saveable(value: Any) -> Any:
    """A copy of `value` as it will be read back, which differs only in that tuples are lists.

    A dataclass or a date could be written as JSON, but would come back as something else, and the
    next step would fail only after a pause or on a worker. So such a value is refused at once.
    """
    try:
        _check_kinds(value)
        return plain(value)
    except NotPlainError as error:
        raise NotJSONError(f"it needs {error}") from None
    except RecursionError:
        raise NotJSONError("it is nested too deeply, or holds itself") from None


def _check_kinds(value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise NotJSONError(f"a key of type {type(key).__name__} is not JSON")
            _check_kinds(item)
    elif isinstance(value, list) or type(value) is tuple:  # A named tuple would lose its names.
        for item in value:
            _check_kinds(item)
    elif not isinstance(value, str | int | float | None):
        raise NotJSONError(f"a value of type {type(value).__name__} is not JSON")


def write_result(result: TaskResult) -> Record:
    try:
        if isinstance(result, Done):
            return {"done": saveable(result.value), "tainted": result.is_tainted}
        if isinstance(result, Asked):
            asked = saveable(result.questions)
            return {"asked": asked, "saved": saveable(result.saved), "log": result.log}
    except NotJSONError as error:
        problem = f"gave an output that cannot be saved: {error}."
        result = Failed(problem, "E_NOT_JSON", JSON_HINT)
    failed = {"problem": result.problem, "code": result.code, "hint": result.hint}
    cause = result.raised.info if isinstance(result.raised, TercelError) else None
    record = {"failed": jsonable(failed), "cause": jsonable(cause)}
    return record | {"saved": result.saved, "log": result.log}


def read_result(record: Mapping[str, Any]) -> TaskResult:
    if "done" in record:
        return Done(record["done"], record["tainted"])
    saved, log = record["saved"], record.get("log", {})  # Format 1 has no log.
    if "asked" in record:
        return Asked(record["asked"], saved, log)
    raised = as_error(cause) if (cause := read_error(record["cause"])) else None
    return Failed(**record["failed"], raised=raised, saved=saved, log=log)
