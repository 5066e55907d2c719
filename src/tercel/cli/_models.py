"""`tercel models`: the models in tercel's cache."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from tercel._machine import format_size
from tercel._settings import cache_dir
from tercel.backends import EmbeddedBackend, open_backend
from tercel.cli._command import JsonFlag, add_command
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.models import (
    ENCODER_PREFIX,
    SentenceEncoder,
    cached_model,
    default_encoder,
    encoder_spec,
    fetch_model,
    list_models,
    remove_model,
    verify_model,
)

_NOT_STORED = re.compile(r"(ollama|llamacpp|openai|replay):")


def pull(
    terminal: Terminal,
    specs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SPEC...", help="hf:OWNER/REPO[:QUANT], a model folder or encoder:OWNER/REPO."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download models for use offline, and check those that are here.

    Without SPEC it gets what the other commands use: the default model and the encoder.
    """
    specs = specs or _default_specs()
    for spec in filter(_NOT_STORED.match, specs):
        hint = 'a server keeps its own models; for Ollama, run "ollama pull NAME".'
        raise TercelConfigError(f"{spec} is not a model that tercel stores.", hint=hint)
    for spec in specs:
        if spec.startswith(ENCODER_PREFIX):
            SentenceEncoder(spec.removeprefix(ENCODER_PREFIX)).encode([])
        else:
            fetch_model(spec)
        if model := cached_model(spec):
            verify_model(model.path)
    terminal.report({"pulled": specs}, "\n".join(f"{spec} is ready." for spec in specs))


def list_stored(terminal: Terminal, as_json: JsonFlag = False) -> None:
    """List the models in the cache."""
    models = list_models()
    if as_json:
        terminal.print_json({"cache": cache_dir(), "models": models})
    elif not models:
        terminal.note(f'There are no models in {cache_dir()}; "tercel models pull" gets them.')
    else:
        rows = [(model.spec, format_size(model.size_bytes)) for model in models]
        terminal.print_table(("MODEL", "SIZE"), rows)
        terminal.note(f"{format_size(sum(m.size_bytes for m in models))} in {cache_dir()}")


def remove(
    terminal: Terminal,
    specs: Annotated[
        list[str], typer.Argument(metavar="SPEC...", help='A name from "tercel models list".')
    ],
    as_json: JsonFlag = False,
) -> None:
    """Delete models from the cache, and from nowhere else."""
    removed = []
    for spec in dict.fromkeys(specs):
        removed.append(model := remove_model(spec))
        if not as_json:
            terminal.print(f"Removed {model.spec} ({format_size(model.size_bytes)}).")
    if as_json:
        terminal.print_json({"removed": removed})


def _default_specs() -> list[str]:
    backend = open_backend()
    encoder = encoder_spec(default_encoder().name)
    return [backend.name, encoder] if isinstance(backend, EmbeddedBackend) else [encoder]


app = typer.Typer(help="Download, list and delete models.", rich_markup_mode=None)
add_command(app, "pull", pull)
add_command(app, "list", list_stored)
add_command(app, "rm", remove)
