"""The route that stores a session's decision as a case, for evaluation and learning."""

from __future__ import annotations

import sys

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict

from tercel.daemon._daemon import Daemon, daemon_of
from tercel.daemon._http import ApiError, JsonReply
from tercel.daemon.turns import check_tools, from_stored, no_session, options_for
from tercel.evals import PastTurn, mark_turn
from tercel.guards import write_call
from tercel.storage import drop_marks
from tercel.wire import hawk as wire

router = APIRouter(prefix="/v1", tags=["sessions"])

_REACH = 192  # Messages on each side: the model is shown no more.


class MarkRequest(wire.MarkRequest):
    model_config = ConfigDict(defer_build=False)


@router.post("/marks", response_model=list[wire.ToolCall])
def mark(request: Request, body: MarkRequest) -> Response:
    """Mark a turn's first decision right, or correct it. The reply has the stored calls."""
    daemon = daemon_of(request)
    check_tools(body.tools or (), daemon.limits)
    engine = options_for(daemon.agent, wire.ChatRequest(tools=body.tools)).engine
    calls = mark_turn(
        turns := _turns(daemon, body),
        engine.tools,
        body.model_dump().get("calls"),
        session_id=body.session_id,
        guards_output=engine.enforces("output"),
    )
    try:  # A deletion or an erasure may have come in between, and missed this mark.
        is_intact = _turns(daemon, body)[:-1] == turns[:-1]
    except ApiError:
        is_intact = False
    if not is_intact:
        drop_marks([body.session_id])
        raise ApiError(409, "session_lost", "the session was deleted or erased meanwhile.")
    return JsonReply(list(map(write_call, calls)))


def _turns(daemon: Daemon, body: wire.MarkRequest) -> list[PastTurn]:
    """The turn that has the position, after those before it. None told a forgotten fact."""
    if (session := daemon.sessions.get(body.session_id)) is None:
        raise no_session()
    gone = ApiError(404, "not_found", "there is no such turn, or it told a fact that is forgotten.")
    if not 0 <= body.position < session.message_count:
        raise gone
    first = max(body.position - _REACH, 0)
    stored = daemon.sessions.messages(session, first, 2 * _REACH, sys.maxsize)
    _, withheld = daemon.sessions.history(session.id, first, body.position + 1)
    starts = [at for at, data in enumerate(stored, first) if data["role"] == "user"]
    turns = {}
    for start, end in zip(starts, [*starts[1:], sys.maxsize], strict=False):
        if start <= body.position:
            its = stored[start - first : end - first]
            is_blocked = any(data.get("outcome", {}).get("status") == "blocked" for data in its)
            turns[start] = PastTurn([from_stored(d) for d in its if "note" not in d], is_blocked)
    if not turns or max(turns) in withheld:
        raise gone
    return [turn for start, turn in turns.items() if start not in withheld]
