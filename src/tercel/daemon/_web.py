"""The routes of the web page. Its files hold no data, so only they need no key."""

from __future__ import annotations

from pathlib import Path

from fastapi import APIRouter, Request, Response

from tercel.daemon._daemon import TheDaemon
from tercel.daemon._http import ApiError, JsonReply

router = APIRouter(include_in_schema=False)

# Not `mimetypes`: on Windows it reads the registry, where scripts are often plain text.
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy to make trusted values, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # An upgrade must not mix old modules with new ones.
}

WEB_FILES = {
    "/" if file.name == "index.html" else f"/web/{file.name}": file
    for file in sorted(Path(__file__).with_name("web").iterdir())
    if file.suffix in _TYPES
}
"""By path. A request picks among these, and never names a file itself."""


@router.api_route("/", methods=["GET", "HEAD"])
@router.api_route("/web/{name}", methods=["GET", "HEAD"])
def web_file(request: Request) -> Response:
    name = request.path_params.get("name")
    if (file := WEB_FILES.get(f"/web/{name}" if name else "/")) is None:
        raise ApiError(404, "not_found", "the web page has no such file.")
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])


@router.get("/v1/agent")
async def describe_agent(daemon: TheDaemon) -> Response:
    """The agent's own tools, and whether output orbitals check what a person is shown."""
    engine = daemon.agent.engine
    shown = ("name", "description", "parameters", "side_effects", "examples")
    tools = [{name: getattr(tool, name) for name in shown} for tool in engine.tools]
    return JsonReply({"tools": tools, "guards_output": engine.enforces("output")})
