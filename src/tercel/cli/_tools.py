"""`tercel tools`: tools as the model sees them, with their cost and warnings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tercel.backends import Backend
from tercel.cli._app import argument
from tercel.cli._models import MODEL
from tercel.cli._options import ToolOptions, why_not_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import BackendError, ModelLoadError, TercelConfigError
from tercel.models import Encoder, default_encoder
from tercel.routing import SHOW_ALL, Router
from tercel.tools import Tool

_BYTES_PER_TOKEN = 3.5
_SERVER_TOKENS = 4096

_ALIKE_COSINE = 0.85
_LONG_TOOL_TOKENS = 200
_MANY_PARAMETERS = 8
_ANNOTATIONS = {"title", "description", "default", "examples"}
_HINTS = {
    "W_ALIKE": "say what sets each apart, give them @tool(examples=...), or make them one tool.",
    "W_NO_DESCRIPTION": "say what it does in one literal sentence, in a user's own words.",
    "W_ANY_TYPE": "give it a type, and the model can write nothing else.",
    "W_MANY_PARAMETERS": "a small model fills in what nobody asked for; offer what users name.",
    "W_LONG": "shorten its description, or simplify its parameters.",
    "W_WINDOW": "offer fewer or shorter tools, or widen the window (TERCEL_CONTEXT).",
    "W_NOT_RUNNABLE": 'from here, only "tercel run --dry-run" can use it.',
}

_Warning = tuple[str, tuple[str, ...], str]
"""Its code, the tools that it is about, and its message."""


def show_tools(
    terminal: Terminal,
    given: ToolOptions,
    files: list[Path] | None = argument("FILE...", "The same as --tools.", None),
    model: str | None = MODEL,
) -> None:
    """Show tools as the model sees them, with their cost and warnings."""
    if not (registry := given.registry(*files or ())):
        raise TercelConfigError("no tools were given.", hint="write tercel tools --tools FILE.py.")
    router = Router(model)
    texts = {tool.name: router.describe(tool) for tool in registry}
    found = list(_check_each(registry))
    try:
        found += _check_likeness(registry, default_encoder())
    except ModelLoadError as error:
        terminal.note(f"The tools were not compared with each other: {error.message}", "yellow")
    counted = _count(terminal, router.backend, texts)
    tokens = counted or {
        name: math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)
        for name, text in texts.items()
    }
    found += _check_cost(tokens, router.backend)
    total, model = sum(tokens.values()), router.backend.name
    if terminal.json:
        shown = [t.to_dict() | {"text": texts[t.name], "tokens": tokens[t.name]} for t in registry]
        warnings = [
            {"code": code, "tools": names, "message": message, "hint": _HINTS[code]}
            for code, names, message in found
        ]
        cost = {"tokens": total, "estimated": not counted}
        terminal.print_json({"model": model, "tools": shown, **cost, "warnings": warnings})
        return
    about = "" if counted else "about "
    for name, text in texts.items():
        terminal.print(f"# {about}{tokens[name]} tokens", "dim")
        terminal.print(f"{text}\n\n")
    noun = "tool" if len(registry) == 1 else "tools"
    terminal.print(f"{len(registry)} {noun}, {about}{total} tokens for {model}", "bold")
    for code, _, message in found:
        terminal.print(f"\nwarning[{code}]: {message}\nhint: {_HINTS[code]}", "yellow")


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


def _check_each(tools: Sequence[Tool]) -> Iterator[_Warning]:
    for tool in tools:
        about, name = (tool.name,), f'tool "{tool.name}"'
        parameters = tool.parameters.get("properties", {})
        if not tool.description.strip():
            message = f"{name} has no description, so only its name can match a request."
            yield "W_NO_DESCRIPTION", about, message
        if len(parameters) > _MANY_PARAMETERS:
            yield "W_MANY_PARAMETERS", about, f"{name} has {len(parameters)} parameters."
        for key, schema in parameters.items():
            if schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS):
                yield "W_ANY_TYPE", about, f'{name} takes any value for "{key}".'
        if reason := why_not_runnable(tool):
            yield "W_NOT_RUNNABLE", about, reason


def _check_cost(tokens: Mapping[str, int], backend: Backend) -> Iterator[_Warning]:
    for name, count in tokens.items():
        if count > _LONG_TOOL_TOKENS:
            yield "W_LONG", (name,), f'tool "{name}" takes {count} tokens.'
    window = backend.context_tokens or _SERVER_TOKENS
    # The other half is for the worked examples, the conversation and the reply.
    if (total := sum(sorted(tokens.values())[-SHOW_ALL:])) > window // 2:
        message = f"the tools shown can take {total} tokens, over half of a window of {window}."
        yield "W_WINDOW", (), message


def _check_likeness(tools: Sequence[Tool], encoder: Encoder) -> Iterator[_Warning]:
    """Pair each tool with the most similar one before it, so that n twins give n - 1 warnings."""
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
            message = f'tools "{other.name}" and "{tool.name}" are described alike'
            yield "W_ALIKE", (other.name, tool.name), f"{message} ({cosine:.2f} of 1)."
