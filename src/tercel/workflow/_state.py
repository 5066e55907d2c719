"""How far a run has come, how it ends without an output, and both as plain JSON."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tercel.agent import read_error
from tercel.errors import TercelConfigError, TercelError
from tercel.workflow._plan import Plan, Step
from tercel.workflow._tasks import (
    FORMAT_VERSION,
    JSON_HINT,
    Asked,
    Entries,
    NotJSONError,
    Place,
    Record,
    as_error,
    saveable,
)

Approved = bool | Collection[str] | Mapping[str, bool]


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
        asked: the tasks that wait for answers.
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
    asked: dict[Place, Asked] = field(default_factory=dict)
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

    def _joined(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.outputs[name] for name in names if name not in self.skipped}


def write_state(progress: RunState, status: str) -> dict[str, Any]:
    """Raises `WorkflowError` if a value that the rest of the run needs is not JSON."""
    plan, left, needed = progress.plan, progress.left, progress.needed
    outputs = {}
    for name, output in progress.outputs.items():
        try:
            outputs[name] = _saved(output, name)
        except WorkflowError:
            if name in needed:
                raise
    return {
        "version": FORMAT_VERSION,
        "id": progress.id,
        "workflow": plan.name,
        "fingerprint": plan.fingerprint,
        "status": status,
        "input": None if all(step.needs for step in left) else _saved(progress.input, None),
        "finished": sorted(progress.finished),
        "skipped": sorted(progress.skipped),
        "outputs": outputs,
        "admitted": sorted(progress.admitted),
        "items": {
            name: [[index, _saved(output, name)] for index, output in sorted(items.items())]
            for name, items in progress.items.items()
        },
        "asked": [[*place, asked.saved] for place, asked in progress.asked.items()],
        "pending": _pending(progress),
        "begun": [[*place, saved] for place, saved in progress.begun.items()],
        "logs": [[*place, entries] for place, entries in progress.logs.items() if entries],
        "tainted": sorted(progress.tainted),
        "input_tainted": progress.is_input_tainted,
    }


def _saved(value: Any, step: str | None) -> Any:
    try:
        return saveable(value)
    except NotJSONError as error:
        what = "the workflow's input" if step is None else f'the output of step "{step}"'
        raise WorkflowError(
            f"{what} cannot be saved: {error}.", code="E_NOT_JSON", hint=JSON_HINT, step=step
        ) from None


def _pending(progress: RunState) -> list[dict[str, Any]]:
    ranks = progress.plan.ranks
    places = sorted(progress.asked, key=lambda place: (ranks[place[0]], place[1]))
    return [
        _saved(one, step) | {"id": _full_id((step, item), one["id"]), "step": step, "item": item}
        for step, item in places
        for one in progress.asked[step, item].questions
    ]


def _full_id(place: Place, key: str) -> str:
    """Two agents may give their calls the same id, and an answer must reach only one."""
    step, item = place
    label = step if item is None else f"{step}[{item}]"
    return f"{label}:{key}" if key else label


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
        progress = _read(plan, state)
        needs_answer = state["status"] == "paused"
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TercelConfigError(f"the state is damaged: {error!r}.") from error
    if approved is not None:
        progress.answers = _answers(progress, approved)
    elif needs_answer:
        raise TercelConfigError("the run waits for approval.", hint="pass approved=True or False.")
    return progress


def _read(plan: Plan, state: Mapping[str, Any]) -> RunState:
    progress = RunState(
        plan,
        saveable(state["input"]),  # Copies, since a step may change what it is given.
        set(state["finished"]),
        set(state["skipped"]),
        {name: saveable(output) for name, output in state["outputs"].items()},
        set(state["admitted"]),
        {
            name: {int(index): saveable(output) for index, output in items}
            for name, items in state["items"].items()
        },
        {(step, item): Asked([], saved) for step, item, saved in state["asked"]},
        begun={(step, item): saved for step, item, saved in state["begun"]},
        tainted=set(state["tainted"]),
        is_input_tainted=bool(state["input_tainted"]),
        logs={(step, item): dict(entries) for step, item, entries in state["logs"]},
        id=str(state["id"]),
    )
    for one in state["pending"]:
        place = one["step"], one["item"]
        key = one["id"].removeprefix(_full_id(place, "")).removeprefix(":")
        progress.asked[place].questions.append(one | {"id": key})
    named = {*progress.finished, *progress.items, *(step for step, _ in progress.asked)}
    is_whole = named <= plan.steps.keys() and progress.needed <= progress.outputs.keys()
    is_shown = all(asked.questions for asked in progress.asked.values())
    if not (is_whole and is_shown and "fingerprint" in state):
        raise ValueError("its parts do not agree")
    return progress


def _answers(progress: RunState, approved: Approved) -> dict[Place, dict[str, bool]]:
    ids = {
        place: {_full_id(place, one["id"]): one["id"] for one in asked.questions}
        for place, asked in progress.asked.items()
    }
    given = _by_id(approved, {full for keys in ids.values() for full in keys})
    answers = {}
    for place, keys in ids.items():
        missing = [full for full in keys if full not in given]
        if not missing:
            answers[place] = {key: given[full] for full, key in keys.items()}
        elif len(missing) < len(keys):
            raise TercelConfigError(
                f'"{missing[0]}" has no answer.', hint="answer all of a step's questions together."
            )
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
    cause = read_error(info["cause"])
    raise error from (as_error(cause) if cause else None)
