"""What would get round the guards. It is looked for at build, and again at each model call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tercel.connectors.langchain._run import enforces
from tercel.errors import TercelConfigError
from tercel.guards import Engine


def require_guardable(engine: Engine, tools: Iterable[object], response_format: object) -> None:
    checks_replies = enforces(engine, "output")
    for tool in tools:
        if isinstance(tool, Mapping):
            raise TercelConfigError(
                f"the hosted tool {tool.get('name') or tool.get('type')!r} runs at the provider, "
                "where no guard can check it.",
                hint="give the agent a function that does the same.",
            )
        if checks_replies and getattr(tool, "return_direct", False):
            raise TercelConfigError(
                f'tool "{getattr(tool, "name", tool)}" has return_direct, so its result would be '
                "a reply that skips the output orbitals.",
                hint="let the model answer from the result.",
            )
    if checks_replies and response_format is not None:
        raise TercelConfigError(
            "response_format would skip the output orbitals, which check text.",
            hint="use one or the other.",
        )
