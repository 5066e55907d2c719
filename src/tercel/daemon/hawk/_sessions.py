"""The routes that make, read, change, mark, count and delete sessions."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from tercel.daemon._daemon import Daemon, TheDaemon, new_session_id
from tercel.daemon._http import ApiError, Data, JsonReply, to_json
from tercel.daemon.hawk._chat import check_cwd
from tercel.daemon.turns import from_stored, options_for, to_wire
from tercel.evals import PastTurn, mark_turn
from tercel.guards import write_call
from tercel.memory import scope_name
from tercel.storage import AMOUNTS, Session, drop_marks
from tercel.tools import cut
from tercel.wire import hawk as wire

router = APIRouter(prefix="/v1", tags=["sessions"])

_PAGE = 50
_MAX_PAGE = 10_000
_MAX_UNPAGED = 1000
_MAX_OFFSET = 2**31 - 1
_MAX_DAYS = 36_500
_REACH = 192  # Messages on each side of a mark: the model is shown no more.
# A client takes 32 MiB, and a result stands three times in its message.
_MAX_PAGE_CHARS = 4 << 20
_MAX_MESSAGE_CHARS = 24 << 20

Count = Annotated[str | None, Query(description="A whole number; anything else means the default.")]
Search = Annotated[str, Query(max_length=200, description="Text in a name or a message.")]


def _session_in_path(daemon: TheDaemon, session_id: str) -> Session:
    if session := daemon.sessions.get(session_id):
        return session
    raise ApiError(404, "not_found", "there is no such session.")


TheSession = Annotated[Session, Depends(_session_in_path)]


@router.post("/sessions", response_model=wire.SessionSummary)
def create_session(
    daemon: TheDaemon, response: Response, body: wire.CreateSessionRequest | None = None
) -> Data:
    """Make an empty session."""
    given = body.model_dump() if body else {}
    check_cwd(given.get("cwd"))
    if wire.SCOPE_KEY in (metadata := given.get("metadata") or {}):
        scope_name(metadata[wire.SCOPE_KEY])  # Or every chat in the session would fail.
    session = daemon.sessions.create(new_session_id(), given | {"model": daemon.model})
    response.headers[wire.SESSION_HEADER] = session.id
    return _fields(session)


@router.get(
    "/sessions",
    response_model=list[wire.SessionSummary] | wire.PaginatedResponse[wire.SessionSummary],
)
def list_sessions(
    daemon: TheDaemon, offset: Count = None, limit: Count = None, q: Search = ""
) -> Response:
    """Sessions, the last used first: a page, or with no `offset` or `limit` an array of up to 1000.

    `X-Total-Count` says how many there are.
    """
    is_paged = offset is not None or limit is not None
    start, size = _span(offset, limit) if is_paged else (0, _MAX_UNPAGED)
    sessions, total = daemon.sessions.page(start, size, q.strip())
    data = [wire.SessionSummary(**_fields(session)).model_dump() for session in sessions]
    body = _page(data, total, start, size) if is_paged else data
    return JsonReply(body, headers={"X-Total-Count": str(total)})


@router.get("/sessions/{session_id}", response_model=wire.SessionDetail)
def get_session(daemon: TheDaemon, session: TheSession) -> Data:
    running = daemon.sessions.is_running(session.id)
    return {"model": daemon.model, "provider": "tercel", "running": running, **_fields(session)}


@router.patch("/sessions/{session_id}", response_model=wire.SessionDetail)
def update_session(daemon: TheDaemon, session: TheSession, body: wire.UpdateSessionRequest) -> Data:
    """Rename a session, or set the autonomy of all its turns."""
    daemon.sessions.update(session.id, body.model_dump())
    return get_session(daemon, _session_in_path(daemon, session.id))


@router.get("/sessions/{session_id}/messages", response_model=wire.PaginatedResponse[wire.Message])
def list_messages(
    daemon: TheDaemon, session: TheSession, offset: Count = None, limit: Count = None
) -> Response:
    """A session's messages, the oldest first. A page of large ones has fewer than `limit`."""
    start, size = _span(offset, limit)
    data = list(map(to_wire, daemon.sessions.messages(session, start, size, _MAX_PAGE_CHARS)))
    if len(data) == 1 and len(to_json(data).encode(errors="replace")) > _MAX_MESSAGE_CHARS:
        data = [_shortened(data[0])]
    return JsonReply(_page(data, session.message_count, start, size))


@router.delete("/sessions/{session_id}", status_code=204)
def delete_session(daemon: TheDaemon, session_id: str) -> None:
    """Delete a session with all of its text and its marks. Its running turn is stopped."""
    if not wire.is_valid_id(session_id):
        raise ApiError(400, "invalid_id", "that cannot be the id of a session.")
    if not daemon.sessions.delete(session_id):
        raise ApiError(404, "not_found", "there is no such session.")
    daemon.turns.stop(session_id)


@router.get("/stats", response_model=wire.StatsResponse)
def get_stats(daemon: TheDaemon, days: Count = None) -> Data:
    """The use over the last `days` days in UTC, 30 by default. Only days with any are listed."""
    stats = daemon.sessions.stats(_read_count(days, 30, 1, _MAX_DAYS))
    models: Counter[str] = Counter()
    dates: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for spent in stats.spent:
        models[spent.model] += spent.requests
        dates[spent.day].update({name: getattr(spent, name) for name in AMOUNTS})
    return {
        "total_sessions": stats.sessions,
        "total_messages": stats.messages,
        "total_tool_calls": stats.tool_calls,
        "active_days": len(dates),
        "models": [{"model": name, "requests": count} for name, count in models.most_common()],
        "days": [{"date": date, **amounts} for date, amounts in dates.items()],
    }


@router.post("/marks", response_model=list[wire.ToolCall])
def mark(daemon: TheDaemon, body: wire.MarkRequest) -> list[Data]:
    """Mark a turn's first decision right, or correct it. The reply has the stored calls."""
    engine = options_for(daemon.agent, wire.ChatRequest(tools=body.tools)).engine
    calls = mark_turn(
        turns := _turns_up_to(daemon, body),
        engine.tools,
        body.model_dump().get("calls"),
        session_id=body.session_id,
        guards_output=engine.enforces("output"),
    )
    try:  # A deletion or an erasure may have come in between, and missed this mark.
        is_intact = _turns_up_to(daemon, body)[:-1] == turns[:-1]
    except ApiError:
        is_intact = False
    if not is_intact:
        drop_marks([body.session_id])
        raise ApiError(409, "session_lost", "the session was deleted or erased meanwhile.")
    return list(map(write_call, calls))


def _turns_up_to(daemon: Daemon, body: wire.MarkRequest) -> list[PastTurn]:
    """The turn that has the position, after those before it. None told a forgotten fact."""
    session = daemon.session(body.session_id)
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


def _fields(session: Session) -> Data:
    """All that is known of it, of which each reply's type takes its own."""
    used = dict.fromkeys(("updated_at", "last_used"), session.updated_at or session.created_at)
    return session.about | session._asdict() | used | {"agent": session.about.get("agent") or None}


def _shortened(message: Data) -> Data:
    """A message that no client would take, with its longest results cut."""
    calls = message.get("calls", [])
    share = _MAX_PAGE_CHARS // (len(calls) + 1)
    for call in calls:
        if len(text := to_json(call["result"])) > share:
            call["result"] = cut(text, share)
    return message | {"content": cut(message["content"], share)}


def _span(offset: str | None, limit: str | None) -> tuple[int, int]:
    return _read_count(offset, 0, 0, _MAX_OFFSET), _read_count(limit, _PAGE, 1, _MAX_PAGE)


def _read_count(text: str | None, default: int, least: int, most: int) -> int:
    try:
        number = int(text or "")
    except ValueError:
        return default
    return default if number < least else min(number, most)


def _page(data: list[Data], total: int, offset: int, limit: int) -> Data:
    has_more = offset + len(data) < total
    return {"data": data, "total": total, "offset": offset, "limit": limit, "has_more": has_more}
