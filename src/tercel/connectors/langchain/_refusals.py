"""What would get round the guards. It is looked for at build, and again at each model call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tercel.connectors._shared import refusals
from tercel.guards import Engine


def require_guardable(engine: Engine, tools: Iterable[object], response_format: object) -> None:
    checks_replies = engine.enforces("output")
    for tool in tools:
        if isinstance(tool, Mapping):
            raise refusals.hosted_tool(tool.get("name") or tool.get("type"))
        if checks_replies and getattr(tool, "return_direct", False):
            raise refusals.unguardable(
                f'return_direct on tool "{getattr(tool, "name", tool)}"',
                "its result would be a reply that skips the output orbitals",
                "let the model answer from the result.",
            )
    if checks_replies and response_format is not None:
        raise refusals.unguardable(
            "response_format", "it would skip the output orbitals", "use one or the other."
        )
