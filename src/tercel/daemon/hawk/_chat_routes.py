"""The routes that run, stop and approve turns."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from tercel.daemon._daemon import daemon_of
from tercel.daemon._http import ApiError, Data, JsonReply, timestamp
from tercel.daemon._job_response import JobResponse
from tercel.daemon.hawk import _chat
from tercel.daemon.hawk._events import HawkFrames
from tercel.daemon.turns import SessionTurn
from tercel.storage import Key
from tercel.wire import hawk as wire

router = APIRouter(prefix="/v1", tags=["chat"])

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


# FastAPI makes pydantic warn about a body whose type, like the wire's, is built on first use.


class ChatRequest(wire.ChatRequest):
    """`prompt` is empty only when `tool_results` continue a turn."""

    model_config = ConfigDict(defer_build=False)


class CancelRequest(wire.CancelRequest):
    model_config = ConfigDict(defer_build=False)


class ApprovalRequest(wire.ApprovalRequest):
    """All of the calls, none, or those with the listed ids."""

    model_config = ConfigDict(defer_build=False)


@router.post("/chat", **_LIKE_CHAT)
async def chat(request: Request, body: ChatRequest) -> Response:
    """Take a turn: a new `prompt`, or the `tool_results` that the last reply asked for."""
    return _respond(request, "chat", body, lambda turn: _chat.chat(turn, body))


@router.post("/cancel", response_model=wire.CancelResponse)
def cancel(request: Request, body: CancelRequest) -> Response:
    """Stop the session's running turn, on whichever daemon it runs."""
    if not daemon_of(request).turns.stop(body.session_id):
        raise ApiError(404, "not_found", "no turn is running in this session.")
    return JsonReply({"cancelled": True})


@router.get("/approvals", response_model=list[wire.Approval])
def list_approvals(request: Request, session_id: str = "") -> Response:
    """The turns that wait for a person, the oldest first."""
    return JsonReply(
        [
            {
                "id": pause.id,
                "session_id": pause.session_id,
                "created_at": timestamp(pause.created_at),
                "calls": pause.calls,
            }
            for pause in daemon_of(request).sessions.approvals(session_id or None)
        ]
    )


@router.post("/approvals/{approval_id}", **_LIKE_CHAT)
async def answer_approval(request: Request, approval_id: str, body: ApprovalRequest) -> Response:
    """Approve all, none or some of the calls, and go on with the turn. It works once."""

    def work(turn: SessionTurn) -> Data:
        return _chat.answer_approval(turn, approval_id, body.approved)

    return _respond(request, approval_id, body, work)


def _respond(
    request: Request, target: str, body: BaseModel, work: Callable[[SessionTurn], Data]
) -> Response:
    daemon, headers, key = daemon_of(request), request.headers, None
    if text := headers.get(wire.IDEMPOTENCY_HEADER, "").strip():
        # What was sent, without the ids that reading it made up.
        key = Key.of(text, [target, body.model_dump(exclude_unset=True)])
    extended = headers.get(wire.EXTENSIONS_HEADER, "").strip() == "1"
    streams = _wants_stream(",".join(headers.getlist("accept")))
    return JobResponse(
        daemon.jobs,
        lambda job: work(SessionTurn(daemon, job, key)),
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
