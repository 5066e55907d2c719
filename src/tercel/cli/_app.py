"""The commands, by name. Only the one that was asked for is imported."""

from __future__ import annotations

from importlib import import_module
from typing import Annotated

import typer

from tercel import __version__
from tercel.cli._command import add_command

# Each command's module, and its function there or its group of commands.
_COMMANDS = {
    "run": ("_run", "run"),
    "chat": ("_chat", "chat"),
    "serve": ("_serve", "serve"),
    "tools": ("_tools", "show_tools"),
    "mcp": ("_mcp", "serve_mcp"),
    "doctor": ("_doctor", "doctor"),
    "models": ("_models", "app"),
    "eval": ("_eval", "app"),
    "memory": ("_memory", "app"),
}


def make_app(first_word: str = "--help") -> typer.Typer:
    """The app, with as many of its commands as a line that starts with `first_word` can need."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    app.callback()(_tercel)
    needs_all = first_word not in (*_COMMANDS, "--version")
    for name, (module, attribute) in _COMMANDS.items():
        if needs_all or name == first_word:
            command = getattr(import_module(f"tercel.cli.{module}"), attribute)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                add_command(app, name, command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tercel {__version__}")
        raise typer.Exit


def _tercel(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Make a small local model call your Python functions."""
