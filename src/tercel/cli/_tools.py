"""`tercel tools`: what the model sees, what that costs, and what may go wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from tercel.backends import Backend, EmbeddedBackend
from tercel.cli._advice import check_cost, check_each, check_likeness
from tercel.cli._command import JsonFlag
from tercel.cli._options import McpFiles, ModelSpec, RouterOptions, ToolFiles, open_registry
from tercel.cli._terminal import Terminal
from tercel.errors import BackendError, ModelLoadError, TercelConfigError
from tercel.models import default_encoder

_BYTES_PER_TOKEN = 3.5
_USUAL_WINDOW_TOKENS = 4096


def show_tools(
    terminal: Terminal,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="The same as --tools.")
    ] = None,
    tools: ToolFiles = None,
    mcp: McpFiles = None,
    model: ModelSpec = None,
    as_json: JsonFlag = False,
) -> None:
    """Show tools as the model sees them, with their cost and warnings."""
    with open_registry([*(files or ()), *(tools or ())], mcp) as registry:
        if not registry:
            hint = "write tercel tools --tools FILE.py."
            raise TercelConfigError("no tools were given.", hint=hint)
    router = RouterOptions(model=model).router()
    texts = {tool.name: router.describe(tool) for tool in registry}
    warnings = list(check_each(registry))
    try:
        warnings += check_likeness(registry, default_encoder())
    except ModelLoadError as error:
        terminal.note(f"The tools were not compared with each other: {error.message}", "yellow")
    counted = _count(terminal, router.backend, texts)
    tokens = counted or {name: _estimate(text) for name, text in texts.items()}
    warnings += check_cost(tokens, _window_tokens(router.backend))
    total = sum(tokens.values())

    if as_json:
        terminal.print_json(
            {
                "model": router.backend.name,
                "tools": [
                    {**tool.to_dict(), "text": texts[tool.name], "tokens": tokens[tool.name]}
                    for tool in registry
                ],
                "tokens": total,
                "estimated": not counted,
                "warnings": warnings,
            }
        )
        return
    about = "" if counted else "about "
    for name, text in texts.items():
        terminal.print(f"# {about}{tokens[name]} tokens", "dim")
        terminal.print(f"{text}\n\n")
    noun = "tool" if len(registry) == 1 else "tools"
    terminal.print(
        f"{len(registry)} {noun}, {about}{total} tokens for {router.backend.name}", "bold"
    )
    for warning in warnings:
        terminal.print(f"\n{warning}", "yellow")


def _count(terminal: Terminal, backend: Backend, texts: Mapping[str, str]) -> dict[str, int] | None:
    counts = {}
    try:
        for name, text in texts.items():
            if (count := backend.count_tokens(text)) is None:
                return None
            counts[name] = count
    except BackendError as error:
        terminal.note(f"The tokens were not counted: {error.message}", "yellow")
        return None
    return counts


def _estimate(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


def _window_tokens(backend: Backend) -> int:
    if isinstance(backend, EmbeddedBackend):
        return backend.context_tokens
    return _USUAL_WINDOW_TOKENS
