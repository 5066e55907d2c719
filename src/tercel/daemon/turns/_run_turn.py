"""Running one turn of the agent for a job, and accounting for it however it ends."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from tercel.agent import AgentResult, CallFinished, CallStarted, RunFinished
from tercel.agent._loop import Run, Steps
from tercel.agent._paused import Progress
from tercel.agent._results import write_result
from tercel.agent._window import Window
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ApiError, Data, duration
from tercel.daemon._jobs import Job, as_failure
from tercel.daemon.turns._options import TurnOptions
from tercel.daemon.turns._transcript import unanswered
from tercel.errors import ErrorInfo, TercelConfigError
from tercel.guards import BlockingTurn, OrbitalResult, TurnReport, TurnState, write_call
from tercel.messages import CallResult, Message
from tercel.storage import Session
from tercel.tools import render_result
from tercel.wire.hawk import SCOPE_KEY

_UNKNOWN = "the turn was stopped during this call, which may have had its effect."
_NOT_MADE = "the turn was stopped before this call was made."

_log = logging.getLogger("tercel.daemon")


@dataclass(frozen=True)
class TurnResult:
    """A run that has ended.

    Attributes:
        reply: the chat's reply, less its session. Its `calls` are those of this run alone.
        messages: what the run added to the conversation. No call in them lacks a result, but for
            those that a client is to run.
        failure: why there is no reply to give. A tool's failure is none.
        paused: the state to go on from.
    """

    reply: Data
    messages: list[Message]
    failure: ApiError | None
    paused: Data | None


def play(
    daemon: Daemon,
    job: Job,
    options: TurnOptions,
    state: TurnState,
    progress: Progress,
    steps_of: Callable[[Run], Steps],
    trimmed: int = 0,
    session: Session | None = None,
) -> TurnResult:
    """Never raises. The caller must have its place at the model."""
    started, old_messages, old_calls = time.monotonic(), len(progress.messages), len(progress.calls)
    turn, window = BlockingTurn(options.engine, state), Window(trimmed)
    steps = max(options.max_steps, progress.step)
    agent, context = daemon.agent, daemon.context
    if session and SCOPE_KEY in (metadata := session.about.get("metadata", {})):
        context = {SCOPE_KEY: metadata[SCOPE_KEY], **context}  # The daemon's own choice stands.
    run = Run(agent.router, turn, steps, progress, context, options.steering, window, agent.memory)
    result, failure = _follow(job, steps_of(run), progress)
    calls, usage = progress.calls[old_calls:], run.usage
    if result.error and not any(call.error is result.error for call in calls):
        failure = ApiError.of(result.error)
        _log.warning("a turn failed with %s", result.error.code)
    handed = [] if failure else [write_call(call) for call in progress.handed]
    texts = result.text, result.error.message if result.error else ""
    reply = {
        "response": "\n".join(filter(None, texts)),
        "tokens_in": usage.prompt_tokens,
        "tokens_out": usage.completion_tokens,
        "turns_taken": run.decisions_made,
        "duration": duration(time.monotonic() - started),
        "tool_calls": handed,
        "finish_reason": "tool_calls" if handed else "stop",
        "status": result.status,
        "error": error_record(result.error),
        "calls": (records := [call_record(call) for call in calls]),
        "confidence": progress.confidence,
        "guards": [*map(guard_record, options.objections), *guard_records(state.report)],
        "trimmed": window.start,
    }
    daemon.metrics.turn(result.status, usage, records)
    added = progress.messages[old_messages:]
    if added and added[-1].role == "assistant":
        daemon.recent_replies.add(added[-1].content)
    return TurnResult(reply, added, failure, result.paused)


def _follow(job: Job, steps: Steps, progress: Progress) -> tuple[AgentResult, ApiError | None]:
    under_way = {call.id for call in progress.handed}  # The client has made these already.
    earlier = 0 if under_way else len(progress.messages)
    try:
        with closing(steps):
            while not isinstance(event := next(steps), RunFinished):
                if isinstance(event, CallStarted):
                    job.shield()
                    under_way.add(event.call.id)
                elif isinstance(event, CallFinished):
                    job.unshield()
                job.emit(event)
        return event.result, None
    except BaseException as error:
        for call in unanswered(progress.messages[earlier:]):
            reason = ErrorInfo("E_INTERRUPTED", _UNKNOWN if call.id in under_way else _NOT_MADE)
            progress.calls.append(
                lost := CallResult(call.name, call.arguments, call.id, error=reason)
            )
            progress.messages.append(Message("tool", render_result(lost, None), call_id=call.id))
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


def outcome_of(reply: Data) -> Data:
    """The part of a reply that is stored with the last message of its turn."""
    names = ("status", "calls", "confidence", "guards", "approval_id")
    return {name: reply[name] for name in names if name in reply}
