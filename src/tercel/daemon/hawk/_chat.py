"""The work behind a chat: a new prompt, a client's results, an approval, or a dry run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from tercel.agent._loop import Run, Steps
from tercel.agent._paused import Approved, answers_for, read_paused
from tercel.daemon._http import ApiError, Data, invalid_chat
from tercel.daemon.turns import (
    NewTurn,
    ResumedTurn,
    SessionTurn,
    as_history,
    check_results,
    check_tools,
    continued,
    from_wire,
    options_for,
    run_turn,
    unanswered,
)
from tercel.errors import ErrorInfo
from tercel.messages import CallResult, Message
from tercel.storage import Hold, Pause
from tercel.wire.hawk import ChatRequest, ToolResult, is_valid_id

_NO_RESULT = "error: the client sent no result for this call."


def chat(turn: SessionTurn, request: ChatRequest) -> Data:
    check_tools(request.tools or (), turn.daemon.limits)
    results = request.tool_results
    if not request.prompt.strip() and request.messages:
        results = results or request.messages[-1].tool_results
    if request.session_id and not is_valid_id(request.session_id):
        message = '"session_id" must be 1 to 128 of the characters A-Z, a-z, 0-9, ".", "_" and "-".'
        raise ApiError(400, "invalid_session_id", message)
    if request.prompt.strip() and results:
        message = 'a request has a "prompt" or "tool_results", not both.'
        raise invalid_chat(message, "send the results with no prompt.")
    if not request.prompt.strip() and (request.dry_run or not results):
        raise invalid_chat('"prompt" is empty.')
    if request.dry_run:
        return _dry_run(turn, request)
    if request.answer is False:
        raise invalid_chat('"answer" can be false only in a "dry_run".')
    if results:
        return _take_results(turn, request, results)
    return turn.repeat() or _take_prompt(turn, request)


def answer_approval(turn: SessionTurn, approval_id: str, approved: Approved) -> Data:
    # Looked up before the key, which a twin of this request takes before it ends the pause.
    pause = turn.daemon.sessions.find_pause("approval", [approval_id])
    if reply := turn.repeat():
        return reply
    gone = ApiError(404, "approval_not_found", "the approval is unknown, answered or withdrawn.")
    if pause is None:
        raise gone
    answers = answers_for(pause.state["run"], approved)
    return _go_on(turn, pause, ChatRequest(), lambda run: run.resume(answers), gone)


def check_cwd(cwd: str | None) -> None:
    try:
        is_valid = not cwd or Path(cwd).is_dir()
    except OSError:
        is_valid = False
    if not is_valid:
        raise ApiError(400, "invalid_cwd", '"cwd" is not a directory on the daemon\'s machine.')


def _dry_run(turn: SessionTurn, request: ChatRequest) -> Data:
    daemon = turn.daemon
    options = options_for(daemon.agent, request)
    given = from_wire(request.messages or (), daemon.limits)
    turn.job.accept()
    start = NewTurn(prompt=request.prompt, instructions=request.system_prompt, given=given)
    result = run_turn(daemon, turn.job, options, start)
    if result.failure:
        raise result.failure
    return {"session_id": "", **result.reply}


def _take_prompt(turn: SessionTurn, request: ChatRequest) -> Data:
    check_cwd(request.cwd)
    daemon, job = turn.daemon, turn.job
    options = options_for(daemon.agent, request)
    # These serve this one turn, and are not stored with it.
    given = [] if request.session_id else from_wire(request.messages or (), daemon.limits)

    def take_turn(hold: Hold) -> Data:
        session = hold.session
        history = as_history(daemon.sessions.messages(session))
        closing = [Message("tool", _NO_RESULT, call_id=call.id) for call in unanswered(history)]
        is_same_model = session.about.get("model") == daemon.model
        trimmed = session.about.get("trimmed", 0) if is_same_model else 0
        start = NewTurn(
            prompt=request.prompt,
            instructions=request.system_prompt,
            given=given,
            stored=[*history, *closing],
        )
        result = run_turn(daemon, job, options, start, session=session, trimmed=trimmed)
        about = session.about | request.model_dump(include={"cwd", "agent"})
        # A turn that failed may have given up the history for nothing.
        about["trimmed"] = trimmed if result.failure or given else result.reply["trimmed"]
        return turn.finish(hold, result, about, closing=closing)

    return turn.in_session(request.session_id, take_turn)


def _take_results(turn: SessionTurn, request: ChatRequest, results: Sequence[ToolResult]) -> Data:
    by_id = {result.tool_use_id: result for result in reversed(results)}
    check_results(len(by_id), turn.daemon.limits)
    pause = turn.daemon.sessions.find_pause("client", by_id)
    if reply := turn.repeat():
        return reply
    gone = ApiError(
        404,
        "tool_call_not_found",
        "no turn waits for these results: they are unknown, incomplete, recorded or withdrawn.",
        'send one result for each of the last reply\'s "tool_calls".',
    )
    if pause is None or request.session_id not in (None, "", pause.session_id):
        raise gone
    if odd := sorted(by_id.keys() ^ {call["id"] for call in pause.calls}):
        fault = "answers no call" if odd[0] in by_id else "has no result"
        message = f'in "tool_results", the id "{odd[0]}" {fault}.'
        raise invalid_chat(message, gone.info.hint)
    made = [_as_result(call, by_id[call["id"]]) for call in pause.calls]
    return _go_on(turn, pause, request, lambda run: run.receive(made), gone)


def _go_on(
    turn: SessionTurn,
    pause: Pause,
    request: ChatRequest,
    steps_of: Callable[[Run], Steps],
    gone: ApiError,
) -> Data:
    daemon, job = turn.daemon, turn.job
    options = options_for(daemon.agent, continued(pause.state["request"], request))
    progress, saved = read_paused(pause.state["run"], options.engine.tools)

    def take_turn(hold: Hold) -> Data:
        def claim() -> None:
            if not turn.consume(hold, pause):
                raise gone

        # Clients send their `messages` again, but the pause has its own, which were checked.
        start = ResumedTurn(
            progress=progress,
            saved=saved,
            claim=claim,
            steps_of=steps_of,
            instructions=request.system_prompt,
        )
        session, trimmed = hold.session, pause.state["trimmed"]
        result = run_turn(daemon, job, options, start, session=session, trimmed=trimmed)
        return turn.finish(hold, result, session.about)

    return turn.in_session(pause.session_id, take_turn)


def _as_result(call: Data, result: ToolResult) -> CallResult:
    if not result.is_error:
        return CallResult(call["name"], call["arguments"], call["id"], result=result.content)
    error = ErrorInfo("E_TOOL_EXCEPTION", result.content.removeprefix("error: "))
    return CallResult(call["name"], call["arguments"], call["id"], error=error)
