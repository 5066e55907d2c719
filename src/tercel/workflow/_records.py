"""Outcomes and endings as the JSON that DBOS stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tercel.agent._results import read_error
from tercel.errors import TercelConfigError, TercelError
from tercel.messages import well_formed
from tercel.workflow._errors import WorkflowError, WorkflowPaused
from tercel.workflow._tasks import Asked, Done, Failed, Outcome, as_error
from tercel.workflow._values import JSON_HINT, NotJSONError, saveable

FORMAT_VERSION = 1

Record = dict[str, Any]


def write_outcome(outcome: Outcome) -> Record:
    try:
        if isinstance(outcome, Done):
            return {"done": saveable(outcome.value), "tainted": outcome.is_tainted}
        if isinstance(outcome, Asked):
            return {"asked": saveable(outcome.questions), "saved": saveable(outcome.saved)}
    except NotJSONError as error:
        outcome = Failed(f"gave an output that cannot be saved: {error}.", "E_NOT_JSON", JSON_HINT)
    failed = {"problem": outcome.problem, "code": outcome.code, "hint": outcome.hint}
    cause = asdict(outcome.raised.info) if isinstance(outcome.raised, TercelError) else None
    return {"failed": _encodable(failed), "cause": _encodable(cause), "saved": outcome.saved}


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    return well_formed(value) if isinstance(value, str) else value


def read_outcome(record: Mapping[str, Any]) -> Outcome:
    if "done" in record:
        return Done(record["done"], record["tainted"])
    if "asked" in record:
        return Asked(record["asked"], record["saved"])
    cause = read_error(record["cause"])
    return Failed(
        **record["failed"], raised=as_error(cause) if cause else None, saved=record["saved"]
    )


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
    if (version := record["version"]) != FORMAT_VERSION:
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
