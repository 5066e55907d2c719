"""The work behind a chat: a new prompt, a client's results, an approval, or a dry run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tercel.agent import Approved, answers_for
from tercel.daemon._http import ApiError, Data, invalid_chat
from tercel.daemon.turns import (
    NewTurn,
    SessionTurn,
    check_prompt,
    check_results,
    check_tools,
    from_wire,
    no_session,
    options_for,
    run_turn,
)
from tercel.errors import ErrorInfo
from tercel.messages import CallResult
from tercel.wire.hawk import ChatRequest, ToolResult, is_valid_id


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
    check_prompt(request.prompt, turn.daemon.agent)
    if request.dry_run:
        return _dry_run(turn, request)
    if request.answer is False:
        raise invalid_chat('"answer" can be false only in a "dry_run".')
    if results:
        return _take_results(turn, request, results)
    if reply := turn.repeat():
        return reply
    check_cwd(request.cwd)
    # These serve this one turn, and are not stored with it.
    given = [] if request.session_id else from_wire(request.messages or (), turn.daemon.limits)
    return turn.begin(request, given)


def answer_approval(turn: SessionTurn, approval_id: str, approved: Approved) -> Data:
    # Looked up before the key, which a twin of this request takes before it ends the pause.
    pause = turn.daemon.sessions.find_pause("approval", [approval_id])
    if reply := turn.repeat():
        return reply
    gone = ApiError(404, "approval_not_found", "the approval is unknown, answered or withdrawn.")
    if pause is None:
        raise gone
    answers = answers_for(pause.state["run"], approved)
    return turn.resume(pause, lambda run: run.resume(answers), gone)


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
    session = daemon.sessions.get(request.session_id) if request.session_id else None
    if request.session_id and session is None:  # Or it would be given another scope's facts.
        raise no_session()
    turn.job.accept()
    start = NewTurn(prompt=request.prompt, instructions=request.system_prompt, given=given)
    result = run_turn(daemon, turn.job, options, start, session=session)
    if result.failure:
        raise result.failure
    return {"session_id": "", **result.reply}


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
    return turn.resume(pause, lambda run: run.receive(made), gone, request)


def _as_result(call: Data, result: ToolResult) -> CallResult:
    if not result.is_error:
        return CallResult(call["name"], call["arguments"], call["id"], result=result.content)
    error = ErrorInfo("E_TOOL_EXCEPTION", result.content.removeprefix("error: "))
    return CallResult(call["name"], call["arguments"], call["id"], error=error)
