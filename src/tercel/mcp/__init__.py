"""The Model Context Protocol, both ways: servers' tools for an agent, and tools for clients."""

from tercel._settings import needs_extra

with needs_extra("MCP", "mcp"):
    from tercel.mcp._client import MCPTools
    from tercel.mcp._server import create_server, serve_stdio

__all__ = ["MCPTools", "create_server", "serve_stdio"]
