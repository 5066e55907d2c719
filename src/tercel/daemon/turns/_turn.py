"""What a request asks of its turn, and the one way in which the daemon runs one, for any API.

A turn waits for the model, puts what the client supplied to the orbitals, follows the agent's own
loop, and is accounted for however it ends. A route only translates, before and after.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tercel._runtime import wait
from tercel.agent import (
    INTERRUPTED,
    Agent,
    AgentResult,
    CallFinished,
    CallStarted,
    Progress,
    Run,
    RunFinished,
    Steering,
    Steps,
    write_result,
)
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ApiError, Data, as_api_error, check_count, invalid_chat, log
from tercel.daemon._jobs import Job
from tercel.daemon.turns._history_checks import History
from tercel.daemon.turns._transcript import SessionWindow, unanswered
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.guards import BlockingTurn, ClientEngine, Marks, OrbitalResult, new_id, write_call
from tercel.messages import CallResult, Message
from tercel.routing import Choice
from tercel.storage import Session
from tercel.tools import Registry, Tool, as_tool
from tercel.wire.hawk import SCOPE_KEY, ChatRequest, duration

StepsOf = Callable[[Run], Steps]

KEPT = {"tools", "system_prompt", "autonomy", "max_turns", "tool_choice", "parallel_tool_calls"}
"""The fields of a request that its pause keeps."""

_UNSUPERVISED = {"", "basic", "semi", "full", "yolo", "1", "2", "3", "4"}


@dataclass
class TurnOptions:
    """One request's settings.

    Attributes:
        kept: the request's `KEPT` fields, as plain JSON.
        untrusted: the names of the tools that the client itself marks so.
        unchecked_instructions: the client's own, if the orbitals have yet to see them.
        trims: earlier turns that do not fit the model are left out, and are no error.
        one_step: the client runs the loop, as in OpenAI's APIs. The agent's memory is not shown,
            and a reply that the token cap cut is no failure.
    """

    engine: ClientEngine
    steering: Steering
    max_steps: int
    kept: Data = field(default_factory=dict)
    untrusted: Collection[str] = ()
    unchecked_instructions: str | None = None
    trims: bool = True
    one_step: bool = False


def options_for(agent: Agent, request: ChatRequest) -> TurnOptions:
    """Raises `ApiError` or `ToolDefinitionError` for what cannot be done."""
    tools, is_dry = agent.engine.tools, bool(request.dry_run)
    check_count("tools", request.tools or (), "tools", agent.router.limits.max_tools)
    theirs = [client_tool(schema.model_dump()) for schema in request.tools or ()]
    if theirs or (is_dry and request.tools is not None):
        names = {tool.name for tool in theirs}
        own = [tool for tool in tools if not is_dry and tool.name not in names]
        tools = Registry([*own, *theirs], limits=agent.router.limits)
    engine = ClientEngine(agent.engine, tools, supervised=is_supervised(request.autonomy))
    choice, required = _read_choice(request.tool_choice or "auto", tools)
    steering = Steering(
        instructions=request.system_prompt,
        choice=choice,
        required=required,
        parallel=request.parallel_tool_calls is not False,
        chain=bool(theirs) and not is_dry,
        dry=is_dry,
        answer=request.answer is not False,
    )
    asked = max(request.max_turns or 0, 0)
    steps = asked or 1 if is_dry else min(asked or agent.max_steps, agent.max_steps)
    untrusted = [schema.name for schema in request.tools or () if schema.untrusted]
    kept = request.model_dump(include=KEPT)
    return TurnOptions(engine, steering, steps, kept, untrusted, request.system_prompt)


def _read_choice(text: str, tools: Registry) -> tuple[Choice, Registry | None]:
    if text in ("auto", "none"):
        return "auto" if text == "auto" else "none", None
    if text in ("required", "any") and tools:
        return "required", None
    if tool := tools.find(text):
        return "required", Registry([tool])
    message = f'"tool_choice" is "{text}", and there is no such tool to call.'
    raise invalid_chat(message, "use auto, none, required, or the name of a tool.")


def client_tool(schema: Data) -> Tool:
    """Whatever the client says of it, its results are untrusted for the daemon's own tools."""
    examples = tuple(schema.get("examples", ()))
    return _as_clients(as_tool(schema), schema.get("side_effects", True), examples)


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _as_clients(tool: Tool, side_effects: bool, examples: tuple[str, ...]) -> Tool:
    return replace(tool, untrusted=True, side_effects=side_effects, examples=examples)


def is_supervised(autonomy: str | None) -> bool:
    return (autonomy or "").strip().lower() not in _UNSUPERVISED


class Turn:
    """One request's part of a turn. Once its run has begun, it raises nothing: see `failure`.

    Attributes:
        emit: gets the run's events.
        window: the session's history, which follows any that the client sent.
        reply: as `/v1/chat` gives it, less its session. Its `calls` are those of this run alone.
        messages: what the run added to the conversation. No call in them lacks a result, but for
            those that a client is to run.
        failure: why there is no reply to give. A tool that raises does not fail the turn.
        is_cut: the token cap ended the reply.
    """

    def __init__(
        self, daemon: Daemon, job: Job, options: TurnOptions, session: Session | None = None
    ) -> None:
        self.daemon, self.job, self.options, self.emit = daemon, job, options, job.emit
        self.history = History(daemon, options.engine, session.id if session else new_id())
        self.window = SessionWindow()
        about = session.about if session else {}
        self._marks = Marks(**{name: about[name] for name in Marks._fields if name in about})
        # The daemon's own choice of memory stands.
        scope = {key: value for key, value in about.get("metadata", {}).items() if key == SCOPE_KEY}
        self._context = {**scope, **daemon.context}

    def begin(
        self, prompt: str | None, given: Sequence[Message] = (), checked: Container[int] = ()
    ) -> None:
        """Run from a request.

        Args:
            prompt: with `None`, the request is the user's last message in `given`, and the client
                may have taken steps for it already.
            given: the history that the client sent. The orbitals see all but the indexes `checked`.
        """
        history, atom = self.history, self.options.engine.atom
        history.given, history.checked = given, checked
        with self.job.at_model():
            self._check_instructions()
            if prompt is None:
                request = wait(history.admit_earlier())
                self._run(Progress([*history.messages]), lambda _: self._replaying(request))
                return
            if given and (atom.input_orbitals or atom.result_orbitals):
                wait(history.admit_before(prompt))
                given = history.messages
            progress = Progress([*given, *self.window.history])
            self._run(progress, lambda run: run.begin(prompt, self._save))

    def resume(self, progress: Progress, saved: Mapping[str, Any], steps_of: StepsOf) -> None:
        """Run from a pause. `steps_of` gives the run its approvals, or a client's results."""
        with self.job.at_model():
            self._check_instructions()
            self.job.shield()  # What was answered is carried out, even if the client goes.
            self._run(progress, steps_of, saved)

    def _save(self, checkpoint: Data | None = None) -> None:
        """Called once the request has passed, and around each side effect. A fault ends the run."""

    def _check_instructions(self) -> None:
        options = self.options
        if options.unchecked_instructions and options.engine.atom.input_orbitals:
            passed = wait(self.history.passed(options.unchecked_instructions))
            options.steering = replace(options.steering, instructions=passed)

    def _replaying(self, request: str) -> Steps:
        run, history = self.run, self.history
        progress, place = run.progress, len(run.progress.messages)

        def add_clients_steps() -> None:
            taken = wait(history.admit_steps(run.turn.state, progress.messages[place]))
            progress.messages[place:] = taken
            if run.steering.choice == "auto":  # A call that is required may be a repeat.
                find = history.engine.tools.find
                progress.made += [call for one in taken for call in one.calls if find(call.name)]

        try:
            return (yield from run.begin(request, add_clients_steps))
        finally:
            if len(history.messages) == place < len(progress.messages):  # An orbital stopped it.
                history.note_request(progress.messages[place])

    def _run(
        self, progress: Progress, steps_of: StepsOf, saved: Mapping[str, Any] | None = None
    ) -> None:
        daemon, options, engine = self.daemon, self.options, self.options.engine
        progress.conversation = name = self.history.conversation_id
        state = engine.resume_turn(saved) if saved else engine.start_turn(conversation_id=name)
        untrusted = [*options.untrusted, *self._marks.untrusted]
        engine.restore_marks(state, self._marks._replace(untrusted=untrusted))
        self.run = Run(
            daemon.agent.router,
            BlockingTurn(engine, state),
            max(options.max_steps, progress.step),
            progress,
            self._context,
            options.steering,
            self.window if options.trims else None,
            None if options.one_step else daemon.agent.memory,
            record=self._save,
        )
        self._started = time.monotonic()
        self._old_messages, self._old_calls = len(progress.messages), len(progress.calls)
        result, failure = self._follow(steps_of(self.run))
        self.is_cut = options.one_step and _is_cut(result.error)
        if self.is_cut:
            result = replace(result, status="final", error=None)
        if result.error and not any(call.error is result.error for call in progress.calls):
            failure = ApiError.of(result.error)
            log.warning("a turn failed with %s", result.error.code)
        if result.paused:  # As in a checkpoint, the history is left out.
            del result.paused["messages"][: len(progress.history)]
        self._account(result, progress, failure)
        daemon.metrics.turn(result.status, self.run.usage, self.reply["calls"])
        if self.messages and self.messages[-1].role == "assistant":
            daemon.note_reply(self.messages[-1].content)

    def _follow(self, steps: Steps) -> tuple[AgentResult, ApiError | None]:
        progress = self.run.progress
        has_results = bool(progress.handed)
        try:
            with closing(steps):
                while not isinstance(event := next(steps), RunFinished):
                    if isinstance(event, CallStarted):
                        self.job.shield()
                    elif isinstance(event, CallFinished):
                        self.job.unshield()
                    self.emit(event)
            return event.result, None
        except BaseException as error:
            # The client has made these calls, but their results never passed the orbitals.
            for call in unanswered(progress.messages) if has_results else ():
                progress.add_error(call, INTERRUPTED)
            if isinstance(error, TercelConfigError):  # The request was checked, so is not at fault.
                return AgentResult("error"), ApiError.of(error.info, 500)
            return AgentResult("error"), as_api_error(error)

    def _account(self, result: AgentResult, progress: Progress, failure: ApiError | None) -> None:
        """Set the attributes, for a run that ends with `result`."""
        run, report = self.run, self.run.turn.state.report
        self._progress, self._paused, self.failure = progress, result.paused, failure
        self.messages = progress.messages[self._old_messages :]
        handed = [] if failure else [write_call(call) for call in run.progress.handed]
        verdicts = [one for one in self.history.verdicts if one.action != "allow"]
        if report:
            drafts = [verdict for attempt in report.output for verdict in attempt.results]
            verdicts += [*report.input, *report.calls, *drafts]
        texts = result.text, result.error.message if result.error else ""
        self.reply: Data = {
            "response": "\n".join(filter(None, texts)),
            "tokens_in": run.usage.prompt_tokens,
            "tokens_out": run.usage.completion_tokens,
            "turns_taken": run.decisions_made,
            "tool_calls": handed,
            "finish_reason": "tool_calls" if handed else "stop",
            "status": result.status,
            "error": _error_record(result.error),
            "calls": [call_record(call) for call in progress.calls[self._old_calls :]],
            "confidence": run.progress.confidence,
            "guards": list(map(_guard_record, verdicts)),
            "duration": duration(time.monotonic() - self._started),
            "trimmed": self.window.trimmed(run.progress.messages),
        }


def call_record(call: CallResult) -> Data:
    return write_result(call) | {"error": _error_record(call.error)}


def _error_record(error: ErrorInfo | None) -> Data | None:
    return {"code": error.code, "message": error.message, "hint": error.hint} if error else None


def _guard_record(verdict: OrbitalResult) -> Data:
    shown = ("side", "action", "reason", "call_id", "observed")
    return {"orbital": verdict.name, **{name: getattr(verdict, name) for name in shown}}


def _is_cut(error: ErrorInfo | None) -> bool:
    return error is not None and (error.code == "E_TRUNCATED" or _is_cut(error.cause))
