"""`tercel tools`: tools as the model sees them, with their cost and warnings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from tercel.backends import Backend, EmbeddedBackend
from tercel.cli._command import JsonFlag
from tercel.cli._options import (
    McpFiles,
    ModelSpec,
    RouterOptions,
    ToolFiles,
    open_registry,
    why_not_runnable,
)
from tercel.cli._terminal import Terminal
from tercel.errors import BackendError, ModelLoadError, TercelConfigError
from tercel.models import Encoder, default_encoder
from tercel.routing import SHOW_ALL
from tercel.tools import Tool

_BYTES_PER_TOKEN = 3.5
_USUAL_WINDOW_TOKENS = 4096

_ALIKE_COSINE = 0.85
_LONG_TOOL_TOKENS = 200
_MANY_PARAMETERS = 8
_ANNOTATIONS = {"title", "description", "default", "examples"}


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


@dataclass(frozen=True)
class Advice:
    """A warning about `tools`, or about the whole set if that is empty."""

    code: str
    tools: tuple[str, ...]
    message: str
    hint: str

    def __str__(self) -> str:
        return f"warning[{self.code}]: {self.message}\nhint: {self.hint}"


def check_each(tools: Sequence[Tool]) -> Iterator[Advice]:
    for tool in tools:
        about, parameters = (tool.name,), tool.parameters.get("properties", {})
        if not tool.description.strip():
            yield Advice(
                "W_NO_DESCRIPTION",
                about,
                f'tool "{tool.name}" has no description, so only its name can match a request.',
                "say what it does in one literal sentence, in the words that a user would choose.",
            )
        if len(parameters) > _MANY_PARAMETERS:
            yield Advice(
                "W_MANY_PARAMETERS",
                about,
                f'tool "{tool.name}" has {len(parameters)} parameters.',
                "a small model fills in what nobody asked for; offer only those that users name.",
            )
        for name, schema in parameters.items():
            if schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS):
                yield Advice(
                    "W_ANY_TYPE",
                    about,
                    f'tool "{tool.name}" takes any value for "{name}".',
                    "give it a type, and the model can write nothing else.",
                )
        if reason := why_not_runnable(tool):
            yield Advice(
                "W_NOT_RUNNABLE",
                about,
                reason,
                'from here, only "tercel run --dry-run" can use it.',
            )


def check_cost(tokens: Mapping[str, int], window_tokens: int) -> Iterator[Advice]:
    for name, count in tokens.items():
        if count > _LONG_TOOL_TOKENS:
            yield Advice(
                "W_LONG",
                (name,),
                f'tool "{name}" takes {count} tokens.',
                "shorten its description, or simplify its parameters.",
            )
    # The other half is for the worked examples, the conversation and the reply.
    shown = sorted(tokens.values())[-SHOW_ALL:]
    if (total := sum(shown)) > window_tokens // 2:
        yield Advice(
            "W_WINDOW",
            (),
            f"the tools shown can take {total} tokens, over half of a window of {window_tokens}.",
            "offer fewer or shorter tools, or widen the window (TERCEL_CONTEXT).",
        )


def check_likeness(tools: Sequence[Tool], encoder: Encoder) -> Iterator[Advice]:
    """Pair each tool with the likest one before it, so that n twins give n - 1 warnings."""
    described = [tool for tool in tools if tool.description.strip()]
    if len(described) < 2:
        return
    # Like names can make up for different words, and different names can hide a copied docstring.
    named = encoder.encode([f"{t.name.replace('_', ' ')}: {t.description}" for t in described])
    bare = encoder.encode([tool.description for tool in described])
    for index, tool in enumerate(described[1:], 1):
        cosines = (named[:index] @ named[index]).clip(min=bare[:index] @ bare[index])
        if (cosine := float(cosines.max())) >= _ALIKE_COSINE:
            other = described[int(cosines.argmax())]
            yield Advice(
                "W_ALIKE",
                (other.name, tool.name),
                f'tools "{other.name}" and "{tool.name}" are described alike ({cosine:.2f} of 1).',
                "say what sets each apart, give them @tool(examples=...), or make them one tool.",
            )
