"""The routes that run, stop and approve turns, and a turn's stream of events."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from tercel.agent import CallFinished, CallStarted, answers_for
from tercel.daemon._daemon import TheDaemon
from tercel.daemon._http import ApiError, Data, JsonReply, check_count, invalid_chat, to_json
from tercel.daemon._jobs import JobResponse
from tercel.daemon.turns import SessionRequest, Turn, call_record, from_wire, options_for
from tercel.errors import ErrorInfo
from tercel.guards import write_call
from tercel.messages import CallResult, Message, TextDelta
from tercel.routing import check_window
from tercel.storage import Key
from tercel.wire import hawk as wire
from tercel.wire import unsaid

router = APIRouter(prefix="/v1", tags=["chat"])

_MAX_LINE_BYTES = 1_000_000  # Go reads no line of over 1 MiB.
_UNBOUNDED = ("response", "error", "calls")
_LINE_END = re.compile(r"\r\n?")
# Go and TypeScript drop newlines at the start of a frame, so each piece takes those that follow.
_PIECE = re.compile(r".{1,65536}\n*", re.DOTALL)
_QUALITY = re.compile(r";\s*q\s*=\s*(\d*\.?\d+)")
_HEADERS = {
    wire.IDEMPOTENCY_HEADER: "A repeat with this key gets the first reply, and runs nothing.",
    wire.EXTENSIONS_HEADER: "1: no early 200; a stream has call events, and only answers as text.",
    "traceparent": "The W3C trace context that the turn's spans join.",
}
_LIKE_CHAT: dict[str, Any] = {
    "response_model": wire.ChatResponse,
    "responses": {
        200: {
            "description": "The reply; with `Accept: text/event-stream`, its events.",
            "content": {"text/event-stream": {}},
            "headers": {wire.SESSION_HEADER: {"schema": {"type": "string"}}},
        }
    },
    "openapi_extra": {
        "parameters": [
            {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
            for name, text in _HEADERS.items()
        ]
    },
}


@router.post("/chat", **_LIKE_CHAT)
async def chat(request: Request, body: wire.ChatRequest) -> Response:
    """Take a turn: a new `prompt`, or the `tool_results` that the last reply asked for."""
    return _respond(request, "chat", body, lambda asked: _chat(asked, body))


@router.post("/cancel")
def cancel(daemon: TheDaemon, body: wire.CancelRequest) -> wire.CancelResponse:
    """Stop the session's running turn, on whichever daemon it runs."""
    if not daemon.turns.stop(body.session_id):
        raise ApiError(404, "not_found", "no turn is running in this session.")
    return wire.CancelResponse(cancelled=True)


@router.get("/approvals", response_model=list[wire.Approval])
def list_approvals(daemon: TheDaemon, session_id: str = "") -> Response:
    """The turns that wait for a person, the oldest first."""
    waiting = daemon.sessions.approvals(session_id or None)
    return JsonReply([wire.Approval(**one._asdict()) for one in waiting])


@router.post("/approvals/{approval_id}", **_LIKE_CHAT)
async def answer_approval(
    request: Request, approval_id: str, body: wire.ApprovalRequest
) -> Response:
    """Approve all, none or some of the calls, and go on with the turn. It works once."""

    def work(asked: SessionRequest) -> Data:
        # Looked up before the key, which a twin of this request takes before it ends the pause.
        pause = asked.daemon.sessions.find_pause("approval", [approval_id])
        if reply := asked.repeat():
            return reply
        message = "the approval is unknown, answered or withdrawn."
        gone = ApiError(404, "approval_not_found", message)
        if pause is None:
            raise gone
        answers = answers_for(pause.state["run"], body.approved)
        return asked.resume(pause, lambda run: run.resume(answers), gone)

    return _respond(request, approval_id, body, work)


def _respond(
    request: Request, target: str, body: wire.WireModel, work: Callable[[SessionRequest], Data]
) -> Response:
    daemon, headers, key = request.app.state.daemon, request.headers, None
    if text := headers.get(wire.IDEMPOTENCY_HEADER, "").strip():
        # What was sent, without the ids that reading it made up.
        key = Key.of(text, [target, body.model_dump(exclude_unset=True)])
    extended = headers.get(wire.EXTENSIONS_HEADER, "").strip() == "1"
    streams = _wants_stream(",".join(headers.getlist("accept")))
    return JobResponse(
        daemon.jobs,
        lambda job: work(SessionRequest(daemon, job, key)),
        frames=HawkFrames(extended=extended) if streams else None,
        early=not extended,
    )


def _wants_stream(accept: str) -> bool:
    """Whether `accept` names a stream, and ranks JSON no higher. A wildcard means JSON."""
    ranks = {}
    for item in accept.lower().split(","):
        quality = _QUALITY.search(item)
        ranks[item.partition(";")[0].strip()] = float(quality[1]) if quality else 1.0
    plain = (ranks[kind] for kind in ("application/json", "application/*", "*/*") if kind in ranks)
    stream = ranks.get("text/event-stream", 0)
    return stream > 0 and stream >= next(plain, 0)


def _chat(asked: SessionRequest, request: wire.ChatRequest) -> Data:
    daemon, results, has_prompt = asked.daemon, request.tool_results, bool(request.prompt.strip())
    if not has_prompt and request.messages:
        results = results or request.messages[-1].tool_results
    if request.session_id and not wire.is_valid_id(request.session_id):
        message = '"session_id" must be 1 to 128 of the characters A-Z, a-z, 0-9, ".", "_" and "-".'
        raise ApiError(400, "invalid_session_id", message)
    if has_prompt and results:
        message = 'a request has a "prompt" or "tool_results", not both.'
        raise invalid_chat(message, "send the results with no prompt.")
    if not has_prompt and (request.dry_run or not results):
        raise invalid_chat('"prompt" is empty.')
    if not daemon.agent.engine.enforces("input"):  # An orbital may yet shorten it, or answer it.
        check_window([Message("user", request.prompt)], daemon.agent.router.backend)
    if request.dry_run:
        return _dry_run(asked, request)
    if request.answer is False:
        raise invalid_chat('"answer" can be false only in a "dry_run".')
    if results:
        return _take_results(asked, request, results)
    if reply := asked.repeat():
        return reply
    check_cwd(request.cwd)
    # These serve this one turn, and are not stored with it.
    given = [] if request.session_id else from_wire(request.messages or (), daemon.limits)
    return asked.begin(request, given)


def check_cwd(cwd: str | None) -> None:
    if cwd and not os.path.isdir(cwd):  # noqa: PTH112 (`Path` raises for one it may not look at)
        raise ApiError(400, "invalid_cwd", '"cwd" is not a directory on the daemon\'s machine.')


def _dry_run(asked: SessionRequest, request: wire.ChatRequest) -> Data:
    daemon = asked.daemon
    options = options_for(daemon.agent, request)
    given = from_wire(request.messages or (), daemon.limits)
    session = daemon.session(request.session_id) if request.session_id else None
    asked.job.accept()
    turn = Turn(daemon, asked.job, options, session)
    turn.begin(request.prompt, given)
    if turn.failure:
        raise turn.failure
    return {"session_id": "", **turn.reply}


def _take_results(
    asked: SessionRequest, request: wire.ChatRequest, results: Sequence[wire.ToolResult]
) -> Data:
    by_id = {result.tool_use_id: result for result in reversed(results)}
    check_count("tool_results", by_id, "results", asked.daemon.limits.max_calls)
    pause = asked.daemon.sessions.find_pause("client", by_id)
    if reply := asked.repeat():
        return reply
    message = "no turn waits for these results: they are unknown, partial, recorded or withdrawn."
    hint = 'send one result for each of the last reply\'s "tool_calls".'
    gone = ApiError(404, "tool_call_not_found", message, hint)
    if pause is None or request.session_id not in (None, "", pause.session_id):
        raise gone
    if odd := sorted(by_id.keys() ^ {call["id"] for call in pause.calls}):
        fault = "answers no call" if odd[0] in by_id else "has no result"
        raise invalid_chat(f'in "tool_results", the id "{odd[0]}" {fault}.', hint)
    made = [_as_result(call, by_id[call["id"]]) for call in pause.calls]
    return asked.resume(pause, lambda run: run.receive(made), gone, request)


def _as_result(call: Data, result: wire.ToolResult) -> CallResult:
    error = ErrorInfo("E_TOOL_EXCEPTION", result.content.removeprefix("error: "))
    outcome: Data = {"error": error} if result.is_error else {"result": result.content}
    return CallResult(**call, **outcome)


class HawkFrames:
    """A chat as events, framed so that each known SDK reads the same text.

    `extended` adds those that only tercel's clients know to tell from text. Others also get as text
    a `response` that was not streamed: results, a fault, or a request for approval.
    """

    def __init__(self, *, extended: bool) -> None:
        self._extended = extended
        self._said: list[str] = []
        self._held = ""

    def event(self, event: object) -> str:
        match event:
            case TextDelta(text):
                return self._text(text)
            case CallStarted(call, vetoed=vetoed) if self._extended:
                data = write_call(call) | ({"vetoed": True} if vetoed else {})
                return self._flush() + _frame(to_json(data), "call_started")
            case CallFinished(call) if self._extended:
                return self._flush() + _frame(to_json(call_record(call)), "call_finished")
        return ""

    def done(self, reply: Data) -> str:
        rest = "" if self._extended else unsaid("".join(self._said), reply["response"])
        frames = self._text(rest) + self._flush()
        for call in reply["tool_calls"]:
            frames += _frame(to_json(call | {"arguments": to_json(call["arguments"])}), "tool_call")
        data = to_json(reply)
        if not self._extended and len(data.encode()) > _MAX_LINE_BYTES:
            data = to_json({key: reply[key] for key in reply if key not in _UNBOUNDED})
        return frames + _frame(data, "done")

    def error(self, error: ApiError) -> str:
        return self._flush() + _frame(_LINE_END.sub("\n", str(error.info)), "error")

    def _text(self, text: str) -> str:
        """Frames for all but the last character and the line ends after it, as more may follow."""
        self._said.append(text)
        pending = self._held + text
        end = max(len(pending.rstrip("\r\n")) - 1, 0)
        self._held = pending[end:]
        return _text_frames(pending[:end])

    def _flush(self) -> str:
        text, self._held = self._held, ""
        return _text_frames(text)


def _text_frames(text: str) -> str:
    frames = []
    for piece in _PIECE.findall(_LINE_END.sub("\n", text)):
        # Go unwraps a frame that is a JSON object with a "content".
        is_like_object = piece.lstrip().startswith("{") and piece.rstrip().endswith("}")
        end = piece.find("}")
        frames += [piece[:end], piece[end:]] if is_like_object else [piece]
    return "".join(map(_frame, frames))


def _frame(data: str, name: str | None = None) -> str:
    lines = "".join(f"data: {line}\n" for line in data.split("\n"))
    return f"event: {name}\n{lines}\n" if name else f"{lines}\n"
