"""Values, the results of tasks and the endings of runs, as the JSON that is stored.

A dataclass or a date could be written as JSON, but would come back as something else, and the next
step would fail only after a pause or on a worker. So such a value is refused at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tercel.agent import read_error
from tercel.errors import TercelConfigError, TercelError
from tercel.messages import well_formed
from tercel.tools import NotPlainError, plain
from tercel.workflow._errors import WorkflowError, WorkflowPaused
from tercel.workflow._tasks import Asked, Done, Failed, TaskResult, as_error

FORMAT_VERSION = 2
JSON_HINT = "use dicts with text keys, lists, text, numbers, booleans and None."

Record = dict[str, Any]


class NotJSONError(ValueError):
    """The message completes "it cannot be saved:"."""


def saveable(value: Any) -> Any:
    """A copy of `value` as it will be read back, which differs only in that tuples are lists."""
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
    cause = asdict(result.raised.info) if isinstance(result.raised, TercelError) else None
    record = {"failed": _encodable(failed), "cause": _encodable(cause)}
    return record | {"saved": result.saved, "log": result.log}


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    return well_formed(value) if isinstance(value, str) else value


def read_result(record: Mapping[str, Any]) -> TaskResult:
    if "done" in record:
        return Done(record["done"], record["tainted"])
    saved, log = record["saved"], record.get("log", {})  # Format 1 has no log.
    if "asked" in record:
        return Asked(record["asked"], saved, log)
    raised = as_error(cause) if (cause := read_error(record["cause"])) else None
    return Failed(**record["failed"], raised=raised, saved=saved, log=log)


def write_output(output: Any) -> Record:
    return {"version": FORMAT_VERSION, "status": "done", "output": output}


def write_stop(stop: WorkflowError | WorkflowPaused) -> Record:
    record = {"version": FORMAT_VERSION, "state": stop.state, "results": stop.results}
    if isinstance(stop, WorkflowPaused):
        return record | {"status": "paused"}
    return record | {
        "status": "failed",
        "error": asdict(stop.info),
        "step": stop.step,
        "item": stop.item,
        "partial": {name: list(items.items()) for name, items in stop.partial.items()},
        "notes": getattr(stop, "__notes__", []),
    }


def read_ending(record: Mapping[str, Any]) -> Any:
    """Return the run's output, or raise what it raised."""
    if (version := record["version"]) not in (1, FORMAT_VERSION):
        raise TercelConfigError(f"the run is in format {version!r}.", hint="upgrade tercel.")
    if record["status"] == "done":
        return record["output"]
    if record["status"] == "paused":
        raise WorkflowPaused(record["state"], record["results"])
    info = record["error"]
    error = WorkflowError(
        info["message"],
        code=info["code"],
        hint=info["hint"],
        step=record["step"],
        item=record["item"],
    )
    error.results, error.state = record["results"], record["state"]
    error.partial = {name: dict(items) for name, items in record["partial"].items()}
    for note in record["notes"]:
        error.add_note(note)
    cause = read_error(info["cause"])
    raise error from (as_error(cause) if cause else None)
