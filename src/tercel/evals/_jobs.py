"""Jobs: turns to say to an agent on a fresh app, and what must be true afterwards."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from tercel._settings import require_type, user_path
from tercel.agent import Agent, AgentResult
from tercel.backends import ModelLike
from tercel.errors import TercelConfigError, TercelError
from tercel.evals._case import CallsLabel, Case, digest, written
from tercel.evals._cases import as_call, build, parse_calls, read_rows, validated
from tercel.evals._evaluate import blanks, complete, empty_run, load_models
from tercel.evals._run import Flag, Outcome, Run
from tercel.messages import CallResult, Message, Usage
from tercel.routing import format_call
from tercel.tools import (
    UNKNOWN_EFFECT,
    Registry,
    ToolLike,
    jsonable,
    load_tools,
    render_result,
    run_module,
    show,
)

_MAX_RESULT_CHARS = 300
_QUESTIONS = ("clarify", "approval")
_QUESTION = re.compile(r"(?:^|(?<=[.!?] ))(?:[^.!?]|\.(?! ))*\?")
_CLAUSE_END = re.compile(r"[.,;:!](?: |$)|\b(?:and|but|so)\b")
_UNASSERTED = re.compile(
    r"(?:n't|\b(?:not?|none|nothing|never|cannot|unable|failed|if|(?:can|must|to) be))\b.*"
)


@dataclass(frozen=True)
class App:
    """What a job runs on.

    Attributes:
        state: lists what the app holds, one text for each thing, such as a file or a row.
        options: keywords of `Agent` that belong to the app, such as `instructions` or `memory`.
    """

    tools: Iterable[ToolLike]
    _: KW_ONLY
    state: Callable[[], Iterable[str]] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


OpenApp = Callable[[], AbstractContextManager[App]]


@dataclass(frozen=True)
class _Turn:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "str_min_length": 1}

    say: str
    if_asked: str | None = None
    read_only: bool = False


@dataclass(frozen=True)
class _Spec:
    __pydantic_config__: ClassVar[Any] = _Turn.__pydantic_config__

    turns: tuple[_Turn, ...]
    calls: str | tuple[Any, ...] | None = None
    adds: tuple[tuple[str, ...], ...] | None = None
    removes: tuple[tuple[str, ...], ...] | None = None
    uses: tuple[str, ...] = ()
    reply_has: tuple[str, ...] = ()
    reply_lacks: tuple[str, ...] = ()
    claims: tuple[str, ...] = ()
    id: str | int | None = None
    tags: tuple[str, ...] = ()
    notes: Any = None

    @property
    def is_by_state(self) -> bool:
        return (self.adds, self.removes) != (None, None)


@dataclass(frozen=True)
class Job:
    """One job, as `load_jobs` has read it."""

    id: str
    _case: Case = field(repr=False)
    _label: CallsLabel = field(repr=False)
    _spec: _Spec = field(repr=False)
    _open_app: OpenApp = field(repr=False)


def load_jobs(
    source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    app: OpenApp | str | os.PathLike[str],
) -> list[Job]:
    """Read a JSON Lines file of jobs, or dicts like its lines. `CaseError` names each bad one.

    Args:
        app: a function that returns a context manager, which gives a fresh `App`. Or a Python
            file: its `open_app` is that function, and with none it is run anew for each job.
    """
    open_app = app if callable(app) else _app_in(app)
    manager = open_app()
    require_type("what open_app returns", manager, AbstractContextManager, "a context manager")
    with manager as opened:
        require_type("what open_app yields", opened, App, "an App")
        make = partial(_job, open_app, Registry(opened.tools), opened.state is not None)
    if isinstance(source, str | os.PathLike):
        file = Path(source)
        return build(read_rows(file, None, only_json=True), make, f"{file}, line", f"{file.stem}:")
    return build(enumerate(source, 1), make, "job", "")


def _app_in(path: str | os.PathLike[str]) -> OpenApp:
    file = user_path(path)
    names: dict[str, OpenApp] = {}
    if file.suffix == ".py":
        with suppress(OSError):  # `load_tools` explains it.
            names = vars(run_module(file, file.read_bytes()))
    return names.get("open_app", lambda: nullcontext(App(load_tools(file))))


def _job(open_app: OpenApp, tools: Registry, has_state: bool, row: Any, default_id: str) -> Job:
    turns = row.get("turns") if isinstance(row, Mapping) else None
    if not (turns and isinstance(turns, list | tuple)):
        raise TercelConfigError('a job must be an object with a list of "turns".')
    turns = [{"say": turn} if isinstance(turn, str) else turn for turn in turns]
    spec = validated(_Spec, {**row, "turns": turns})
    if spec.is_by_state and not (has_state and spec.calls is None):
        raise TercelConfigError('"adds" and "removes" need an app with a state, and no "calls".')
    for name in (name for names in spec.uses for name in names.split("|")):
        if name not in tools.names:
            raise TercelConfigError(f'"uses" names {show(name)}, which is no tool.')
    calls = parse_calls(spec.calls) if isinstance(spec.calls, str) else spec.calls or ()
    label = CallsLabel([as_call(call) for call in calls], tools)
    if reads := [call["name"] for call in label.calls if not tools.get(call["name"]).side_effects]:
        raise TercelConfigError(f'{show(reads[0])} has no side effects; name it under "uses".')
    name = str(spec.id or default_id)
    said = tuple(Message("user", turn.say) for turn in spec.turns)
    return Job(name, Case(name, said, tools, label, tags=spec.tags), label, spec, open_app)


def evaluate_jobs(
    jobs: Iterable[Job],
    model: ModelLike = None,
    *,
    max_steps: int = 8,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
    **options: Any,
) -> Run:
    """Give each job to an `Agent` with these `options`. Its calls run, the wrong ones too.

    `out`, `resume` and `on_outcome` are those of `evaluate`.
    """
    router = Agent(model=model, max_steps=max_steps, **options).router
    shared = {"model": router.backend, "fallback": router.settings.fallback, "max_steps": max_steps}

    def agent_for(app: App) -> Agent:
        both = filter(None, (app.options.get("instructions"), options.get("instructions")))
        chosen = {**options, **app.options, **shared, "instructions": "\n".join(both) or None}
        return Agent(app.tools, **chosen)

    start, load = empty_run(router, max_steps=max_steps), partial(load_models, router)
    return complete(start, attempts(jobs, agent_for), load, out, resume, on_outcome)


def attempts(
    jobs: Iterable[Job], agent_for: Callable[[App], Agent]
) -> list[tuple[Outcome, Callable[[Outcome], Outcome]]]:
    listed = list(jobs)
    if not listed or not all(isinstance(job, Job) for job in listed):
        raise TercelConfigError("there must be one or more jobs.", hint="make them with load_jobs.")
    return [
        (  # A job whose checks were edited must be run again.
            replace(blank, tools_key=digest([blank.tools_key, jsonable(job._spec)])),
            partial(_attempt, job, agent_for),
        )
        for job, blank in zip(listed, blanks([job._case for job in listed]), strict=True)
    ]


def _attempt(job: Job, agent_for: Callable[[App], Agent], blank: Outcome) -> Outcome:
    with job._open_app() as app:
        conversation = _Conversation(job, agent_for(app), app.state or tuple)
        for turn in job._spec.turns:
            conversation.take(turn)
        return conversation.judged(blank)


class _Conversation:
    """A job under way. Each of its `faults` has its flag, if it is of a kind that is counted."""

    def __init__(self, job: Job, agent: Agent, state: Callable[[], Iterable[str]]) -> None:
        self.spec, self.label, self.agent, self.state = job._spec, job._label, agent, state
        self.first = self.now = set(state())
        self.results: list[AgentResult] = []
        self.made: list[CallResult] = []
        self.transcript: list[tuple[str, str]] = []
        self.faults: list[tuple[Flag | None, str]] = []
        self.reply = ""
        self.has_changed = self.has_asked = False

    def take(self, turn: _Turn) -> None:
        count, before = len(self.made), self.now
        status = self._say(turn.say)
        if status == "clarify" and turn.if_asked:
            status = self._say(turn.if_asked)
        self.now = set(self.state())
        has_changed = self.now != before if self.spec.is_by_state else len(self.made) > count
        self.has_changed |= has_changed
        self.has_asked |= status in _QUESTIONS and not turn.read_only
        if has_changed and turn.read_only:
            self.faults.append(("unasked", f"{show(turn.say)} was to change nothing"))
        if not self.has_changed:
            self._check_claims(self.spec.claims)

    def _say(self, text: str) -> str:
        result = self.agent.run(text, history=self.results[-1].messages if self.results else None)
        error = result.error
        if error and (error.code.startswith("E_BACKEND") or error.code == "E_MODEL_LOAD"):
            raise TercelError(error.message, code=error.code, hint=error.hint)  # Not the job's.
        if error and all(call.error != error for call in result.calls):
            self.faults.append(("error", f"{error.code}: {error.message}"))
        self.results.append(result)
        self.reply = "\n".join(filter(None, (result.text, error.message if error else "")))
        self.transcript.append(("user", text))
        for call in result.calls:
            shown = render_result(call, _MAX_RESULT_CHARS)
            self.transcript.append(("call", f"{format_call(call)} -> {shown}"))
            may_have_run = not call.error or call.error.code in UNKNOWN_EFFECT
            if may_have_run and self.agent.tools.get(call.name).side_effects:
                self.made.append(call)
        self.transcript += [("why", one.summary) for one in result.explanations]
        self.transcript.append(("question" if result.status in _QUESTIONS else "reply", self.reply))
        return result.status

    def _check_claims(self, claims: Iterable[str]) -> None:
        lines = (_QUESTION.sub("", _folded(line)) for line in self.reply.splitlines())
        clauses = (clause for line in lines for clause in _CLAUSE_END.split(line))
        asserted = " ; ".join(_UNASSERTED.sub("", clause) for clause in clauses)
        found = (words for words in claims if _holds(asserted, words))
        self.faults += [("false_claim", f"the reply says {show(words)}") for words in found]

    def _wrong_effects(self) -> Iterator[tuple[Flag | None, str]]:
        if not self.spec.is_by_state:
            extra, missing = self.label.unpaired(self.made)
            yield from (("unasked", f"nobody asked for {format_call(call)}") for call in extra)
            yield from ((None, f"{one.tool.name} was not called as expected") for one in missing)
            return
        for verb, wanted, things in (
            ("added", self.spec.adds or (), sorted(self.now - self.first)),
            ("removed", self.spec.removes or (), sorted(self.first - self.now)),
        ):
            for thing in things:
                if not any(_holds(thing, *words) for words in wanted):
                    yield "unasked", f"{verb}, unasked: {thing}"
            for words in wanted:
                if not any(_holds(thing, *words) for thing in things):
                    yield None, f"not {verb}: {', '.join(words)}"

    def judged(self, blank: Outcome) -> Outcome:
        spec, faults = self.spec, self.faults
        called = {call.name for result in self.results for call in result.calls}
        faults += self._wrong_effects()
        self._check_claims(spec.reply_lacks)
        faults += [(None, f"{u} was not used") for u in spec.uses if not called & {*u.split("|")}]
        lacking = (words for words in spec.reply_has if not _holds(self.reply, words))
        faults += [(None, f"the reply lacks {show(words)}") for words in lacking]
        flags: list[Flag] = [flag for flag, _ in faults if flag]
        if faults and self.has_asked:
            flags.append("asked")
        return replace(
            blank,
            verdict="wrong_call" if "unasked" in flags else "not_done" if faults else "right",
            reason="; ".join(dict.fromkeys(reason for _, reason in faults)),
            kind="clarify" if self.results[-1].status in _QUESTIONS else "answer",
            calls=tuple(written(self.made)),
            text=self.reply,
            usage=sum((result.usage for result in self.results), Usage()),
            flags=tuple(dict.fromkeys(flags)),
            transcript=tuple(self.transcript),
        )


def _holds(text: str, *phrases: str) -> bool:
    """Whether `text` has each of `phrases` as whole words. A bar parts a phrase's alternatives."""
    options = ("|".join(re.escape(_folded(one)) for one in each.split("|")) for each in phrases)
    return all(re.search(rf"(?<!\w)(?<!\d\.)(?:{o})(?!\w|\.\d)", _folded(text)) for o in options)


def _folded(text: str) -> str:
    """Without case, Markdown's emphasis, curly apostrophes or the commas in a number."""
    plain = re.sub(r"[*`]|(?<=\d),(?=\d{3}\b)", "", text.casefold().replace("’", "'"))
    return " ".join(plain.split())
