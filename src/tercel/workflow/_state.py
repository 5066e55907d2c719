"""How far a run has come, how it ends without an output, and both as plain JSON."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

from tercel.agent import read_error
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.tools import NotPlainError, jsonable, plain
from tercel.workflow._plan import Asked, Done, Entries, Failed, Place, Plan, Step, TaskResult

FORMAT_VERSION = 2

Record = dict[str, Any]
Approved = bool | Collection[str] | Mapping[str, bool]

# The fields of `RunState` that are stored alike.
_SETS = ("finished", "skipped", "admitted", "tainted")
_BY_PLACE = ("asked", "begun", "logs")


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


@dataclass
class RunState:
    """All that is known of a run.

    Attributes:
        finished: the steps that are over, skipped ones included.
        outputs: theirs, where a skipped step's is its input. Saving drops those that are neither
            JSON nor needed any more.
        admitted: the steps whose condition held, which is never asked twice.
        items: the finished items of unfinished maps.
        asked: what each task that waits for answers can go on from.
        questions: theirs, as in `WorkflowPaused.pending`.
        answers: for each of those that has them, by the ids that it gave its questions.
        begun: what each task that failed part-way can go on from.
        tainted: the steps whose outputs may hold text from an untrusted result.
        is_input_tainted: the same of `input`, in a nested workflow.
        logs: what each task that asked or failed has left in its log.
        id: the same in all of a run's states.
    """

    plan: Plan
    input: Any
    finished: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)
    outputs: dict[str, Any] = field(default_factory=dict)
    admitted: set[str] = field(default_factory=set)
    items: dict[str, dict[int, Any]] = field(default_factory=dict)
    asked: dict[Place, Any] = field(default_factory=dict)
    questions: dict[Place, list[Record]] = field(default_factory=dict)
    answers: dict[Place, dict[str, bool]] = field(default_factory=dict)
    begun: dict[Place, Any] = field(default_factory=dict)
    tainted: set[str] = field(default_factory=set)
    is_input_tainted: bool = False
    logs: dict[Place, Entries] = field(default_factory=dict)
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def results(self) -> dict[str, Any]:
        return self._joined(name for name in self.plan.steps if name in self.outputs)

    @property
    def output(self) -> Any:
        last = self.plan.last
        return self.outputs[last[0]] if len(last) == 1 else self._joined(last)

    @property
    def left(self) -> list[Step]:
        return [step for step in self.plan.steps.values() if step.name not in self.finished]

    @property
    def needed(self) -> set[str]:
        """The finished steps whose outputs are yet to be used."""
        return self.finished & {*self.plan.last, *(name for s in self.left for name in s.needs)}

    def input_of(self, step: Step) -> Any:
        if not step.needs:
            return self.input
        return self._joined(step.needs) if step.joins else self.outputs[step.needs[0]]

    def is_any_tainted(self, names: Sequence[str]) -> bool:
        """Whether these steps' outputs are, or with no names, as in `needs`, the input."""
        return not self.tainted.isdisjoint(names) if names else self.is_input_tainted

    def finish(self, name: str, output: Any) -> None:
        self.finished.add(name)
        self.outputs[name] = output
        self.items.pop(name, None)
        if self.is_any_tainted(self.plan.steps[name].needs):
            self.tainted.add(name)

    def ask(self, place: Place, asked: Asked) -> None:
        """Two agents may give their calls the same id, and an answer must reach only one."""
        label, where = _label(*place), {"step": place[0], "item": place[1]}
        self.asked[place] = asked.saved
        self.questions[place] = [
            one | where | {"id": f"{label}:{one['id']}" if one["id"] else label}
            for one in asked.questions
        ]

    def _joined(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.outputs[name] for name in names if name not in self.skipped}


def saveable(value: Any, what: str, step: str | None = None) -> Any:
    """A copy of `value` as it will be read back, which differs only in that tuples are lists.

    A dataclass, a date or an enum could be written as JSON, but would come back as something else,
    and the next step would go wrong only after a pause or on a worker. So it is refused at once.
    """
    try:
        if not (fault := _foreign_part(value)):
            return plain(value)
    except NotPlainError as error:
        fault = f"it needs {error}"
    except RecursionError:
        fault = "it is nested too deeply, or holds itself"
    hint = "use dicts with text keys, lists, text, numbers, booleans and None."
    raise WorkflowError(
        f"{what} cannot be saved: {fault}.", code="E_NOT_JSON", hint=hint, step=step
    )


def _foreign_part(value: Any) -> str | None:
    if isinstance(value, dict):
        if keys := [key for key in value if not isinstance(key, str) or isinstance(key, Enum)]:
            return f"a key of type {type(keys[0]).__name__} is not JSON"
        value = list(value.values())
    if isinstance(value, list) or type(value) is tuple:  # A named tuple would lose its names.
        return next(filter(None, map(_foreign_part, value)), None)
    is_json = isinstance(value, str | int | float | None) and not isinstance(value, Enum)
    return None if is_json else f"a value of type {type(value).__name__} is not JSON"


def write_state(progress: RunState, status: str) -> Record:
    """Raises `WorkflowError` if a value that the rest of the run needs is not JSON."""

    def saved(value: Any, step: str) -> Any:
        return saveable(value, f'the output of step "{step}"', step)

    plan, needed, outputs = progress.plan, progress.needed, {}
    for name, output in progress.outputs.items():
        with nullcontext() if name in needed else suppress(WorkflowError):
            outputs[name] = saved(output, name)
    is_input_needed = not all(step.needs for step in progress.left)
    places = sorted(progress.asked, key=lambda place: (plan.ranks[place[0]], place[1]))
    return {
        "version": FORMAT_VERSION,
        "id": progress.id,
        "workflow": plan.name,
        "fingerprint": plan.fingerprint,
        "status": status,
        "input": saveable(progress.input, "the workflow's input") if is_input_needed else None,
        "input_tainted": progress.is_input_tainted,
        "outputs": outputs,
        "items": {
            name: [[index, saved(output, name)] for index, output in sorted(items.items())]
            for name, items in progress.items.items()
        },
        "pending": [saved(one, place[0]) for place in places for one in progress.questions[place]],
        **{key: sorted(vars(progress)[key]) for key in _SETS},
        **{key: [[*at, data] for at, data in vars(progress)[key].items()] for key in _BY_PLACE},
    }


def _label(step: str, item: int | None) -> str:
    return step if item is None else f"{step}[{item}]"


def read_state(plan: Plan, state: object, approved: Approved | None) -> RunState:
    if not isinstance(state, Mapping):
        raise TercelConfigError(
            f"the state must be a dict, not {type(state).__name__}.",
            hint="pass the `state` of a WorkflowPaused or a WorkflowError.",
        )
    if (version := state.get("version", FORMAT_VERSION)) == 1:
        state = {"id": secrets.token_hex(16), "logs": [], **state}
    elif version != FORMAT_VERSION:
        raise TercelConfigError(f"the state is in format {version!r}.", hint="upgrade tercel.")
    if state.get("fingerprint", plan.fingerprint) != plan.fingerprint:
        raise TercelConfigError(
            f'the state was saved by another definition of "{state.get("workflow")}".',
            hint="resume it with a workflow of the same name, version and steps.",
        )
    try:
        progress = _read(plan, copy.deepcopy(dict(state)))  # A step may change what it is given.
        needs_answer = state["status"] == "paused"
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TercelConfigError(f"the state is damaged: {error!r}.") from error
    if approved is not None:
        progress.answers = _answers(progress, approved)
    elif needs_answer:
        raise TercelConfigError("the run waits for approval.", hint="pass approved=True or False.")
    return progress


def _read(plan: Plan, state: Record) -> RunState:
    progress = RunState(plan, state["input"], outputs=dict(state["outputs"]), id=str(state["id"]))
    progress.is_input_tainted = bool(state["input_tainted"])
    progress.items = {name: dict(items) for name, items in state["items"].items()}
    for key in _SETS:
        setattr(progress, key, set(state[key]))
    for key in _BY_PLACE:
        setattr(progress, key, {(step, item): data for step, item, data in state[key]})
    for one in state["pending"]:
        place = one["step"], one["item"]
        progress.questions.setdefault(place, []).append(one | {"id": str(one["id"])})
    named = {*progress.finished, *progress.items, *(step for step, _ in progress.asked)}
    is_whole = named <= plan.steps.keys() and progress.needed <= progress.outputs.keys()
    is_shown = progress.asked.keys() == progress.questions.keys()
    if not (is_whole and is_shown and "fingerprint" in state):
        raise ValueError("its parts do not agree")
    return progress


def _answers(progress: RunState, approved: Approved) -> dict[Place, dict[str, bool]]:
    ids = {place: [one["id"] for one in asked] for place, asked in progress.questions.items()}
    given, answers = _by_id(approved, {key for keys in ids.values() for key in keys}), {}
    for place, keys in ids.items():
        if not (missing := [key for key in keys if key not in given]):
            answers[place] = {key[len(_label(*place)) + 1 :]: given[key] for key in keys}
        elif len(missing) < len(keys):
            hint = "answer all of a step's questions together."
            raise TercelConfigError(f'"{missing[0]}" has no answer.', hint=hint)
    return answers


def _by_id(approved: Approved, pending: set[str]) -> dict[str, bool]:
    if isinstance(approved, bool):
        return dict.fromkeys(pending, approved)
    if isinstance(approved, Mapping) and all(isinstance(one, bool) for one in approved.values()):
        given = dict(approved)
    elif isinstance(approved, list | tuple | set | frozenset):
        chosen = {key for key in approved if isinstance(key, str)}
        given = {key: key in chosen for key in pending}
    else:
        raise TercelConfigError(
            f"approved must be True, False, a list of ids or a dict of booleans, not {approved!r}."
        )
    if unknown := [key for key in approved if not isinstance(key, str) or key not in pending]:
        raise TercelConfigError(f"nothing with the id {unknown[0]!r} waits for approval.")
    return given


def write_stop(stop: WorkflowError | WorkflowPaused) -> Record:
    record = {"state": stop.state, "results": stop.results}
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
    error = WorkflowError(info["message"], code=info["code"], hint=info["hint"])
    vars(error).update({name: record[name] for name in ("step", "item", "results", "state")})
    error.partial = {name: dict(items) for name, items in record["partial"].items()}
    for note in record["notes"]:
        error.add_note(note)
    raise error from as_error(read_error(info["cause"]))


def write_result(result: TaskResult) -> Record:
    try:
        if isinstance(result, Done):
            value = saveable(result.value, "gave an output that")
            return {"done": value, "tainted": result.is_tainted}
        if isinstance(result, Asked):
            asked, saved = saveable([result.questions, result.saved], "gave an output that")
            return {"asked": asked, "saved": saved, "log": result.log}
    except WorkflowError as error:
        result = Failed(error.message, error.code, error.hint)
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
    raised = as_error(read_error(record["cause"]))
    return Failed(**record["failed"], raised=raised, saved=saved, log=log)


def as_error(info: ErrorInfo | None) -> TercelError | None:
    """An exception whose `info` is this one, causes included."""
    if info is None:
        return None
    error = TercelError(info.message, code=info.code, hint=info.hint)
    error.__cause__ = as_error(info.cause)
    return error
