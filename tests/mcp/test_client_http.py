"""The SDK's server, over streamable HTTP and SSE."""

import socket
from contextlib import contextmanager

import pytest
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from sse_starlette.sse import AppStatus
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

from tercel import TercelError
from tercel.mcp import MCPTools
from tests.mcp.servers import call, config, serving

SECRET = "tok" + "Zq81" * 4
KINDS = ["newer", "older", "sse"]


class Site:
    """A server behind a gate that wants a key. An `older` one has sessions."""

    def __init__(self, kind):
        self.kind, self.port, self.status, self.calls = kind, 0, None, []

    @property
    def entry(self):
        path = "sse" if self.kind == "sse" else "mcp"
        return {"url": f"http://127.0.0.1:{self.port}/{path}", "headers": {"X-Key": SECRET}}

    @contextmanager
    def up(self):
        server = MCPServer("site", log_level="CRITICAL")

        @server.tool()
        def repeat(text: str, times: int = 1) -> str:
            self.calls.append(text)
            return text * times

        @server.tool()
        def tell() -> str:
            raise ToolError(f"the key {SECRET} has expired")

        app = server.sse_app() if self.kind == "sse" else server.streamable_http_app()

        async def gate(scope, receive, send):
            status = None
            if scope["type"] == "http":
                headers = Headers(scope=scope)
                status = self.status if headers.get("x-key") == SECRET else 401
                if self.kind == "older" and headers.get("mcp-method") == "server/discover":
                    status = status or 400
            await (PlainTextResponse(SECRET, status) if status else app)(scope, receive, send)

        AppStatus.should_exit = False  # It is set, for the whole process, when any server stops.
        with serving(gate, self.port) as self.port:
            yield self


@pytest.fixture(params=KINDS)
def site(request):
    with Site(request.param).up() as site:
        yield site


def test_a_call_carries_the_headers_and_goes_round_any_proxy(site, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("HTTP_PROXY", "ALL_PROXY", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with MCPTools(config(a=site.entry)) as tools:
            assert call(tools, "repeat", text="€5", times=300_000).result == "€5" * 300_000
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_errors_name_the_status_and_no_secret(site):
    wrong = {"url": f"{site.entry['url']}?key={SECRET}", "headers": {"X-Key": f"{SECRET}x"}}
    with MCPTools(config(a=site.entry, b=wrong)) as tools:
        told = call(tools, "tell").error.message
        site.status = 503
        refused = call(tools, "repeat", text="first").error.message
        site.status = None
        assert call(tools, "repeat", text="second").result == "second"

    (problem,) = tools.problems
    assert "HTTP 401" in problem.message and "headers" in problem.hint
    assert "has expired" in told and "HTTP 503" in refused
    assert SECRET not in f"{problem} {told} {refused} {tools._specs}"
    assert site.calls == ["second"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_was_down_is_found_again(kind):
    site = Site(kind)
    with site.up():
        tools = MCPTools(config(a=site.entry)).__enter__()
    try:
        assert call(tools, "repeat", text="first").error.code == "E_TOOL_EXCEPTION"
        with pytest.raises(TercelError, match="ConnectError"), MCPTools(config(a=site.entry)):
            pass
        with site.up():
            assert call(tools, "repeat", text="second").result == "second"
    finally:
        tools.__exit__()
    assert site.calls == ["second"]


def test_a_forgotten_session_fails_one_call():
    site = Site("older")
    with site.up():
        tools = MCPTools(config(a=site.entry)).__enter__()
    with site.up():
        results = [call(tools, "repeat", text=text) for text in ("first", "second")]
        tools.__exit__()

    assert "HTTP 404" in results[0].error.message
    assert site.calls == ["second"]
