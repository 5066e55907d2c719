"""The routes that tell how the daemon is."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tercel import __version__
from tercel.daemon._daemon import daemon_of
from tercel.daemon._http import JsonReply, duration, timestamp
from tercel.wire import hawk as wire

router = APIRouter(prefix="/v1", tags=["status"])


@router.get("/health", response_model=wire.HealthResponse)
async def get_health(request: Request) -> Response:
    """Whether the process answers. It waits for neither the model nor the database."""
    daemon = daemon_of(request)
    return JsonReply(
        {
            "status": "ok",
            "version": __version__,
            "uptime": duration(daemon.uptime_seconds),
            "started_at": timestamp(daemon.started_at),
            "active_sessions": daemon.turns.held,
            "features": ["idempotency", "approvals"],
        }
    )


@router.get(
    "/ready",
    response_model=wire.ReadyResponse,
    responses={503: {"model": wire.ReadyResponse, "description": "Not ready, and why."}},
)
def get_ready(request: Request) -> Response:
    """Whether the model has loaded, and the database answers and takes writes."""
    daemon = daemon_of(request)
    reason = daemon.why_not_ready()
    body = {"ready": not reason, "uptime": duration(daemon.uptime_seconds)}
    return JsonReply(body | {"reason": reason}, 503) if reason else JsonReply(body)


@router.get(
    "/metrics",
    response_model=dict[str, float],
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def get_metrics(request: Request, format: str = "") -> Response:
    """Prometheus text, or with `format=json` the same samples as one object."""
    metrics = daemon_of(request).metrics
    if format == "json":
        return JsonReply(metrics.as_json())
    return Response(metrics.as_text(), media_type=CONTENT_TYPE_LATEST)
