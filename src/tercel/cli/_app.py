"""The commands, by name. Every module named here is imported at each start, so keep them light."""

from __future__ import annotations

from typing import Annotated

import typer

from tercel import __version__
from tercel.cli import _chat, _doctor, _eval, _mcp, _memory, _models, _run, _serve, _tools
from tercel.cli._command import add_command

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tercel {__version__}")
        raise typer.Exit


@app.callback()
def _tercel(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Make a small local model call your Python functions."""


add_command(app, "run", _run.run)
add_command(app, "chat", _chat.chat)
add_command(app, "serve", _serve.serve)
add_command(app, "tools", _tools.show_tools)
add_command(app, "mcp", _mcp.serve_mcp)
add_command(app, "doctor", _doctor.doctor)

models = typer.Typer(help="Download, list and delete models.", rich_markup_mode=None)
add_command(models, "pull", _models.pull)
add_command(models, "list", _models.list_stored)
add_command(models, "rm", _models.remove)
app.add_typer(models, name="models")
app.add_typer(_eval.app, name="eval")
app.add_typer(_memory.app, name="memory")
