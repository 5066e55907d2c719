"""The options that commands share. Those that build a router are here and nowhere else."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tercel import guards
from tercel.agent import Agent
from tercel.errors import TercelConfigError
from tercel.routing import Router
from tercel.tools import Registry, Tool, load_tools

if TYPE_CHECKING:
    from tercel.memory import Memory

ToolFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--tools",
        "-t",
        metavar="FILE",
        help="A .py file of functions or a .json file of schemas. May be repeated.",
    ),
]
McpFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--mcp",
        metavar="CONFIG.json",
        help="An mcpServers file, whose servers' tools are offered too. May be repeated.",
    ),
]
ModelSpec = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="SPEC",
        help="hf:OWNER/REPO[:QUANT], a model folder, a .gguf file, ollama:NAME, llamacpp:URL, "
        "openai:NAME@URL or replay:FILE. By default TERCEL_MODEL, or else the default model.",
    ),
]
Steps = Annotated[
    int | None,
    typer.Option(
        "--steps",
        min=1,
        metavar="N",
        help="1, the default, prints the results of the calls. More lets the model go on.",
    ),
]
Explain = Annotated[
    bool,
    typer.Option("--explain", help="Show the shortlist, the odds and the source of each value."),
]
Ask = Annotated[bool, typer.Option("--ask", help="Ask before each call that has side effects.")]
Trace = Annotated[bool, typer.Option("--trace", help="Show what took how long, as a tree.")]


@dataclass(frozen=True)
class RouterOptions:
    """Each field is a flag, and the keyword of that name for both `Router` and `Agent`."""

    model: ModelSpec = None
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Standing directions for the model.")
    ] = None
    min_confidence: Annotated[
        float | None,
        typer.Option(metavar="P", help="Ask before calls that are less sure than this, 0 to 1."),
    ] = None
    fallback: Annotated[
        str | None, typer.Option(metavar="SPEC", help="A larger model, for doubtful requests.")
    ] = None
    grounding: Annotated[
        bool, typer.Option(help="Check that the request asks for each call and gives its values.")
    ] = True
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append each decision to FILE, for --model replay:FILE."),
    ] = None
    learned: Annotated[
        Path | None, typer.Option(metavar="FILE", help='Route with what "tercel learn" wrote.')
    ] = None

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        usual = vars(RouterOptions())
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    def router(self) -> Router:
        return Router(**self.given)

    def agent(
        self, tools: Registry, steps: int = 1, *, ask: bool = False, memory: Memory | None = None
    ) -> Agent:
        require_runnable(tools)
        asking = [guards.ask()] if ask else []
        return Agent(tools, max_steps=steps, memory=memory, call_orbitals=asking, **self.given)


def load_registry(files: Iterable[Path] | None) -> Registry:
    """The tools in all of `files`. One that two files offer counts once."""
    unique = {file.resolve(): file for file in files or ()}.values()
    return Registry(list(dict.fromkeys(tool for file in unique for tool in load_tools(file))))


@contextmanager
def open_registry(files: Iterable[Path] | None, configs: list[Path] | None) -> Iterator[Registry]:
    """The tools in `files`, and those of the MCP servers in `configs`, which run meanwhile."""
    own = load_registry(files)
    if not configs:
        yield own
        return
    from tercel.mcp import MCPTools

    if not logging.getLogger("tercel").isEnabledFor(logging.DEBUG):
        # The SDK logs tracebacks, addresses included, for failures that tercel reports itself.
        logging.getLogger("mcp").setLevel(logging.CRITICAL)
    with MCPTools(configs, reserved=own.names) as remote:
        yield Registry([*own, *remote])


def require_runnable(tools: Registry) -> None:
    for tool in tools:
        if reason := why_not_runnable(tool):
            raise TercelConfigError(
                reason, hint='"tercel run --dry-run" shows the calls without running them.'
            )


def why_not_runnable(tool: Tool) -> str | None:
    """What keeps the command line from running `tool`, if anything does."""
    if tool.function is None:
        return f'tool "{tool.name}" is only a schema, with no function to run.'
    if tool.injected:
        return (
            f'tool "{tool.name}" has no default for the injected value "{tool.injected[0]}", '
            "which only Python code can pass."
        )
    return None
