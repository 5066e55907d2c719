"""The routes that tell how the daemon is."""

from __future__ import annotations

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tercel import __version__
from tercel.daemon._daemon import TheDaemon
from tercel.daemon._http import Data
from tercel.wire import hawk as wire

router = APIRouter(prefix="/v1", tags=["status"])


@router.get("/health", response_model=wire.HealthResponse)
async def get_health(daemon: TheDaemon) -> Data:
    """Whether the process answers. It waits for neither the model nor the database."""
    return {
        "status": "ok",
        "version": __version__,
        "uptime": wire.duration(daemon.uptime_seconds),
        "started_at": daemon.started_at,
        "active_sessions": daemon.turns.held,
        "features": ["idempotency", "approvals"],
    }


@router.get("/ready", responses={503: {"model": wire.ReadyResponse}})
def get_ready(daemon: TheDaemon, response: Response) -> wire.ReadyResponse:
    """Whether the model has loaded, and the database answers and takes writes."""
    reason, uptime = daemon.why_not_ready(), wire.duration(daemon.uptime_seconds)
    response.status_code = 503 if reason else 200
    return wire.ReadyResponse(ready=not reason, reason=reason, uptime=uptime)


@router.get(
    "/metrics",
    response_model=dict[str, float],
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def get_metrics(daemon: TheDaemon, format: str = "") -> Response | dict[str, str]:
    """Prometheus text, or with `format=json` each sample under its name and labels in that text."""
    text = generate_latest(daemon.metrics.registry).decode()
    if format != "json":
        return Response(text, media_type=CONTENT_TYPE_LATEST)
    return dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
