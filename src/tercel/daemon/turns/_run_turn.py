"""The one way in which the daemon runs a turn, whichever API asked for it.

It waits for the model, puts what the client supplied to the orbitals, follows the agent's own loop,
and accounts for the turn however it ends. A route only translates, before and after.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from tercel._runtime import wait
from tercel.agent import (
    INTERRUPTED,
    AgentEvent,
    AgentResult,
    CallFinished,
    CallStarted,
    Progress,
    Run,
    RunFinished,
    Steps,
    read_paused,
    write_result,
)
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ApiError, Data, duration
from tercel.daemon._jobs import Job, as_failure
from tercel.daemon.turns._history_checks import History
from tercel.daemon.turns._options import TurnOptions
from tercel.daemon.turns._transcript import SessionWindow, unanswered
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.guards import BlockingTurn, OrbitalResult, TurnReport, TurnState, new_id, write_call
from tercel.messages import CallResult, Message, Usage
from tercel.storage import Session
from tercel.wire.hawk import SCOPE_KEY

_NOT_RUN = ("E_BLOCKED", "E_NOT_RUN")
_INTERRUPTED = ApiError(409, "interrupted", "the daemon stopped during the turn.")

_log = logging.getLogger("tercel.daemon")


@dataclass(frozen=True, kw_only=True)
class NewTurn:
    """A turn that starts with a request.

    Attributes:
        prompt: with `None`, the request is the user's last message in `given`, and the client may
            have taken steps for it already.
        instructions: the client's own, which the orbitals have yet to see.
        given: the history that the client sent. The orbitals see all but the indexes `checked`.
    """

    prompt: str | None = None
    instructions: str | None = None
    given: Sequence[Message] = ()
    checked: Container[int] = ()


@dataclass(frozen=True, kw_only=True)
class ResumedTurn:
    """A turn that goes on from a pause.

    Attributes:
        saved: the guards' state of it.
        steps_of: gives the run its approvals, or a client's results.
    """

    progress: Progress
    saved: Mapping[str, Any]
    steps_of: Callable[[Run], Steps]
    instructions: str | None = None


@dataclass(frozen=True, kw_only=True)
class TurnResult:
    """A run that has ended.

    Attributes:
        reply: as `/v1/chat` gives it, less its session. Its `calls` are those of this run alone.
        messages: what the run added to the conversation. No call in them lacks a result, but for
            those that a client is to run.
        calls_run: how many of its calls were neither stopped nor skipped.
        failure: why there is no reply to give. A tool that raises does not fail the turn.
        is_cut: the token cap ended the reply.
        paused: the state to go on from, with the options that are `kept`. The history is not in
            it: that is what the client has `given`, as the orbitals left it, and the session's.
        marks: what the session must remember of untrusted results.
    """

    reply: Data
    messages: list[Message]
    calls_run: int
    failure: ApiError | None
    is_cut: bool = False
    paused: Data | None
    given: list[Message]
    kept: Data
    marks: Data
    usage: Usage
    state: TurnState
    history: History


def run_turn(
    daemon: Daemon,
    job: Job,
    options: TurnOptions,
    start: NewTurn | ResumedTurn,
    *,
    session: Session | None = None,
    window: SessionWindow | None = None,
    save: Callable[[TurnResult], None] | None = None,
    watch: Callable[[AgentEvent, TurnState], None] | None = None,
) -> TurnResult:
    """Once the run has begun this never raises: see the result's `failure`.

    Args:
        window: the session's history, which follows any that the client sent.
        save: gets the result that the turn has if the daemon dies now: once the request has passed
            the orbitals, and before and after each side effect. If it raises, the turn ends.
        watch: gets the run's events, in place of the job's stream.
    """
    engine, about = options.engine, session.about if session else {}
    name, stored = session.id if session else new_id(), window or SessionWindow()
    history = History(daemon, engine, name)

    def account(result: AgentResult, progress: Progress, failure: ApiError | None) -> TurnResult:
        calls, earlier = progress.calls[old_calls:], run.progress.history
        reply = _reply(run, result, calls, history, has_failed=bool(failure))
        reply["duration"] = duration(time.monotonic() - started)
        reply["trimmed"] = stored.trimmed(run.progress.messages)
        return TurnResult(
            reply=reply,
            messages=progress.messages[old_messages:],
            calls_run=sum(progress.errors.get(call.id) not in _NOT_RUN for call in calls),
            failure=failure,
            paused=result.paused,
            given=earlier[: len(earlier) - len(stored.history)],
            kept=options.kept,
            marks=options.marks_to_keep(state, progress.messages, about) if session else {},
            usage=run.usage,
            state=state,
            history=history,
        )

    def record(checkpoint: Data | None = None) -> None:
        if save:
            progress = run.progress
            if checkpoint:
                progress, _ = read_paused(checkpoint, engine.tools, progress.history)
            save(account(AgentResult("error", paused=checkpoint), progress, _INTERRUPTED))

    with job.at_model():
        if start.instructions and engine.atom.input_orbitals:
            options = options.with_instructions(wait(history.passed(start.instructions)))
        if isinstance(start, NewTurn):
            progress, steps_of = _begin(start, history, stored.history, record)
            state = engine.start_turn(conversation_id=name)
        else:
            job.shield()  # What was answered is carried out, even if the client goes.
            progress, steps_of = start.progress, start.steps_of
            state = engine.resume_turn(start.saved)
        options.restore_marks(state, about)
        progress.conversation = name
        run = Run(
            daemon.agent.router,
            BlockingTurn(engine, state),
            max(options.max_steps, progress.step),
            progress,
            context_of(daemon, about),
            options.steering,
            stored if options.trims else None,
            None if options.one_step else daemon.agent.memory,
            record=record,
        )
        emit = (lambda event: watch(event, state)) if watch else job.emit
        started = time.monotonic()
        old_messages, old_calls = len(progress.messages), len(progress.calls)
        result, failure = _follow(job, steps_of(run), progress, emit)
    if is_cut := options.one_step and _is_cut(result.error):
        result = replace(result, status="final", error=None)
    if result.error and not any(call.error is result.error for call in progress.calls):
        failure = ApiError.of(result.error)
        _log.warning("a turn failed with %s", result.error.code)
    if result.paused:  # As in a checkpoint, the history is left out.
        own = result.paused["messages"][len(progress.history) :]
        result = replace(result, paused=result.paused | {"messages": own})
    turn = replace(account(result, progress, failure), is_cut=is_cut)
    daemon.metrics.turn(result.status, run.usage, turn.reply["calls"])
    if turn.messages and turn.messages[-1].role == "assistant":
        daemon.recent_replies.add(turn.messages[-1].content)
    return turn


def context_of(daemon: Daemon, about: Data) -> Mapping[str, Any]:
    """The values that a session's tools are given. The daemon's own choice of scope stands."""
    if SCOPE_KEY in (metadata := about.get("metadata", {})):
        return {SCOPE_KEY: metadata[SCOPE_KEY], **daemon.context}
    return daemon.context


def _begin(
    start: NewTurn, history: History, stored: Sequence[Message], passed: Callable[[], None]
) -> tuple[Progress, Callable[[Run], Steps]]:
    """The conversation before the request, as the model may read it, and how the run starts."""
    history.given, history.checked, atom = start.given, start.checked, history.engine.atom
    if (prompt := start.prompt) is None:
        request = wait(history.admit_earlier())
        return Progress([*history.messages]), lambda run: _with_clients_steps(run, request, history)
    given = start.given
    if given and (atom.input_orbitals or atom.result_orbitals):
        wait(history.admit_before(prompt))
        given = history.messages
    return Progress([*given, *stored]), lambda run: run.begin(prompt, passed)


def _with_clients_steps(run: Run, request: str, history: History) -> Steps:
    progress, place = run.progress, len(run.progress.messages)

    def replay() -> None:
        taken = wait(history.admit_steps(run.turn.state, progress.messages[place]))
        progress.messages[place:] = taken
        if run.steering.choice == "auto":  # A call that is required may be a repeat.
            tools = history.engine.tools
            progress.made += [call for one in taken for call in one.calls if tools.find(call.name)]

    try:
        return (yield from run.begin(request, replay))
    finally:
        if len(history.messages) == place < len(progress.messages):  # An orbital stopped it.
            history.note_request(progress.messages[place])


def _is_cut(error: ErrorInfo | None) -> bool:
    return error is not None and (error.code == "E_TRUNCATED" or _is_cut(error.cause))


def _reply(
    run: Run, result: AgentResult, calls: list[CallResult], history: History, *, has_failed: bool
) -> Data:
    handed = [] if has_failed else [write_call(call) for call in run.progress.handed]
    texts = result.text, result.error.message if result.error else ""
    objections = [verdict for verdict in history.verdicts if verdict.action != "allow"]
    return {
        "response": "\n".join(filter(None, texts)),
        "tokens_in": run.usage.prompt_tokens,
        "tokens_out": run.usage.completion_tokens,
        "turns_taken": run.decisions_made,
        "tool_calls": handed,
        "finish_reason": "tool_calls" if handed else "stop",
        "status": result.status,
        "error": error_record(result.error),
        "calls": [call_record(call) for call in calls],
        "confidence": run.progress.confidence,
        "guards": [*map(guard_record, objections), *guard_records(run.turn.state.report)],
    }


def _follow(
    job: Job, steps: Steps, progress: Progress, emit: Callable[[AgentEvent], None]
) -> tuple[AgentResult, ApiError | None]:
    has_results = bool(progress.handed)
    try:
        with closing(steps):
            while not isinstance(event := next(steps), RunFinished):
                if isinstance(event, CallStarted):
                    job.shield()
                elif isinstance(event, CallFinished):
                    job.unshield()
                emit(event)
        return event.result, None
    except BaseException as error:
        # The client has made these calls, but their results never passed the orbitals.
        for call in unanswered(progress.messages) if has_results else ():
            progress.add_error(call, INTERRUPTED)
        if isinstance(error, TercelConfigError):  # The request was checked, so it is not at fault.
            return AgentResult("error"), ApiError.of(error.info, 500)
        return AgentResult("error"), as_failure(error)


def call_record(call: CallResult) -> Data:
    return write_result(call) | {"error": error_record(call.error)}


def error_record(error: ErrorInfo | None) -> Data | None:
    return {"code": error.code, "message": error.message, "hint": error.hint} if error else None


def guard_records(report: TurnReport | None) -> list[Data]:
    if report is None:
        return []
    drafts = [result for attempt in report.output for result in attempt.results]
    return [guard_record(result) for result in [*report.input, *report.calls, *drafts]]


def guard_record(result: OrbitalResult) -> Data:
    return {
        "orbital": result.name,
        "side": result.side,
        "action": result.action,
        "reason": result.reason,
        "call_id": result.call_id,
        "observed": result.observed,
    }
