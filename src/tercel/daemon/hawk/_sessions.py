"""The routes that make, read, change, count and delete sessions."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import ConfigDict

from tercel.daemon._daemon import daemon_of
from tercel.daemon._http import ApiError, Data, JsonReply, timestamp, to_json
from tercel.daemon.hawk._chat import check_cwd
from tercel.daemon.turns import new_session_id, to_wire
from tercel.memory import scope_name
from tercel.storage import AMOUNTS, Session
from tercel.tools import cut
from tercel.wire import hawk as wire
from tercel.wire.hawk import SCOPE_KEY

router = APIRouter(prefix="/v1", tags=["sessions"])

_PAGE = 50
_MAX_PAGE = 10_000
_MAX_UNPAGED = 1000
_MAX_OFFSET = 2**31 - 1
_MAX_DAYS = 36_500
# A client takes 32 MiB, and a result stands three times in its message.
_MAX_PAGE_CHARS = 4 << 20
_MAX_MESSAGE_CHARS = 24 << 20

Count = Annotated[str | None, Query(description="A whole number; anything else means the default.")]
Search = Annotated[str, Query(max_length=200, description="Text in a name or a message.")]


@router.post("/sessions", response_model=wire.SessionSummary)
def create_session(request: Request, body: wire.CreateSessionRequest | None = None) -> Response:
    """Make an empty session."""
    daemon, given = daemon_of(request), body.model_dump() if body else {}
    check_cwd(given.get("cwd"))
    if SCOPE_KEY in (metadata := given.get("metadata") or {}):
        scope_name(metadata[SCOPE_KEY])  # Or every chat in the session would fail.
    session = daemon.sessions.create(new_session_id(), given | {"model": daemon.model})
    return JsonReply(_summary(session), headers={wire.SESSION_HEADER: session.id})


@router.get(
    "/sessions",
    response_model=list[wire.SessionSummary] | wire.PaginatedResponse[wire.SessionSummary],
)
def list_sessions(
    request: Request, offset: Count = None, limit: Count = None, q: Search = ""
) -> Response:
    """Sessions, the last used first: a page, or with no `offset` or `limit` an array of up to 1000.

    `X-Total-Count` says how many there are.
    """
    is_paged = offset is not None or limit is not None
    start, size = _span(offset, limit) if is_paged else (0, _MAX_UNPAGED)
    sessions, total = daemon_of(request).sessions.page(start, size, q.strip())
    data = [_summary(session) for session in sessions]
    body = _page(data, total, start, size) if is_paged else data
    return JsonReply(body, headers={"X-Total-Count": str(total)})


@router.get("/sessions/{session_id}", response_model=wire.SessionDetail)
def get_session(request: Request, session_id: str) -> Response:
    session, daemon = _session(request, session_id), daemon_of(request)
    return JsonReply(
        {
            **_common(session),
            "updated_at": timestamp(session.updated_at or session.created_at),
            "model": session.about.get("model", daemon.model),
            "provider": "tercel",
            "message_count": session.message_count,
            "tool_calls": session.tool_calls,
            "metadata": session.about.get("metadata", {}),
            "autonomy": session.about.get("autonomy", ""),
            "running": daemon.sessions.is_running(session.id),
        }
    )


class UpdateSessionRequest(wire.UpdateSessionRequest):
    model_config = ConfigDict(defer_build=False)


@router.patch("/sessions/{session_id}", response_model=wire.SessionDetail)
def update_session(request: Request, session_id: str, body: UpdateSessionRequest) -> Response:
    """Rename a session, or set the autonomy of all its turns."""
    daemon_of(request).sessions.update(_session(request, session_id).id, body.model_dump())
    return get_session(request, session_id)


@router.get("/sessions/{session_id}/messages", response_model=wire.PaginatedResponse[wire.Message])
def list_messages(
    request: Request, session_id: str, offset: Count = None, limit: Count = None
) -> Response:
    """A session's messages, the oldest first. A page of large ones has fewer than `limit`."""
    session, (start, size) = _session(request, session_id), _span(offset, limit)
    data = list(
        map(to_wire, daemon_of(request).sessions.messages(session, start, size, _MAX_PAGE_CHARS))
    )
    if len(data) == 1 and len(to_json(data).encode(errors="replace")) > _MAX_MESSAGE_CHARS:
        data = [_shortened(data[0])]
    return JsonReply(_page(data, session.message_count, start, size))


@router.delete("/sessions/{session_id}", status_code=204)
def delete_session(request: Request, session_id: str) -> Response:
    """Delete a session with all of its text. Its running turn is stopped."""
    daemon = daemon_of(request)
    if not wire.is_valid_id(session_id):
        raise ApiError(400, "invalid_id", "that cannot be the id of a session.")
    if not daemon.sessions.delete(session_id):
        raise _not_found()
    daemon.turns.stop(session_id)
    return Response(status_code=204)


@router.get("/stats", response_model=wire.StatsResponse)
def get_stats(request: Request, days: Count = None) -> Response:
    """The use over the last `days` days in UTC, 30 by default. Only days with any are listed."""
    stats = daemon_of(request).sessions.stats(_count(days, 30, 1, _MAX_DAYS))
    models: Counter[str] = Counter()
    dates: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for spent in stats.spent:
        models[spent.model] += spent.requests
        dates[spent.day].update({name: getattr(spent, name) for name in AMOUNTS})
    return JsonReply(
        {
            "total_sessions": stats.sessions,
            "total_messages": stats.messages,
            "total_tool_calls": stats.tool_calls,
            "total_cost_usd": 0.0,
            "active_days": len(dates),
            "models": [
                {"model": m, "requests": n, "cost_usd": 0.0} for m, n in models.most_common()
            ],
            "days": [{"date": date, **amounts} for date, amounts in dates.items()],
        }
    )


def _session(request: Request, session_id: str) -> Session:
    if session := daemon_of(request).sessions.get(session_id):
        return session
    raise _not_found()


def _not_found() -> ApiError:
    return ApiError(404, "not_found", "there is no such session.")


def _common(session: Session) -> Data:
    about = session.about
    return {
        "id": session.id,
        "created_at": timestamp(session.created_at),
        "name": about.get("name", ""),
        "cwd": about.get("cwd", ""),
        **({"agent": about["agent"]} if about.get("agent") else {}),
    }


def _summary(session: Session) -> Data:
    last_used = timestamp(session.updated_at or session.created_at)
    return {**_common(session), "last_used": last_used, "turns": session.turns}


def _shortened(message: Data) -> Data:
    """A message that no client would take, with its longest results cut."""
    calls = message.get("calls", [])
    share = _MAX_PAGE_CHARS // (len(calls) + 1)
    for call in calls:
        if len(text := to_json(call["result"])) > share:
            call["result"] = cut(text, share)
    return message | {"content": cut(message["content"], share)}


def _span(offset: str | None, limit: str | None) -> tuple[int, int]:
    return _count(offset, 0, 0, _MAX_OFFSET), _count(limit, _PAGE, 1, _MAX_PAGE)


def _count(text: str | None, default: int, least: int, most: int) -> int:
    try:
        number = int(text or "")
    except ValueError:
        return default
    return default if number < least else min(number, most)


def _page(data: list[Data], total: int, offset: int, limit: int) -> Data:
    has_more = offset + len(data) < total
    return {"data": data, "total": total, "offset": offset, "limit": limit, "has_more": has_more}
