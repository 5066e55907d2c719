"""The options that commands share. Those that build a router are here and nowhere else."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tercel import guards
from tercel.agent import Agent, as_agent
from tercel.errors import TercelConfigError, TercelError
from tercel.routing import Router
from tercel.tools import Registry, Tool, describe_exception, load_tools, run_module

if TYPE_CHECKING:
    from tercel.memory import Memory

ToolFiles = Annotated[
    list[Path] | None,
    typer.Option("--tools", "-t", metavar="FILE", help="A .py or .json file. May be repeated."),
]
McpFiles = Annotated[
    list[Path] | None,
    typer.Option("--mcp", metavar="CONFIG.json", help="An mcpServers file. May be repeated."),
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
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The encoding of CASES, such as cp1251.")
]
AgentSpec = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your own Agent, or native Atom.")
]
Ask = Annotated[bool, typer.Option("--ask", help="Ask before each call that has side effects.")]

_AGENT_FORM = "write --agent MODULE:NAME or --agent FILE.py:NAME."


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


@dataclass(frozen=True)
class AgentOptions:
    tools: ToolFiles = None
    mcp: McpFiles = None
    agent: AgentSpec = None
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Steps of calls in a turn: by default 1, and for serve 4."
        ),
    ] = None
    ask: Ask = False

    def check(self, *others: object) -> None:
        """Refuse, beside `--agent`, these options and any `others` that would build an agent."""
        if self.agent is not None and any((self.tools, self.mcp, self.steps, self.ask, *others)):
            raise TercelConfigError(
                "--agent brings its own tools, model and settings.",
                hint="set them where the agent is made, or leave --agent out.",
            )

    @contextmanager
    def open(
        self, options: RouterOptions, steps: int = 1, memory: Memory | None = None
    ) -> Iterator[Agent]:
        """The user's own agent, or one made from the options. `steps` is the default."""
        if self.agent is not None:
            yield as_agent(load_named(self.agent), f'"{self.agent}" is')
            return
        with open_registry(self.tools, self.mcp) as tools:
            yield Agent(
                require_runnable(Registry([*tools, *memory.tools()]) if memory else tools),
                max_steps=self.steps or steps,
                memory=memory,
                call_orbitals=[guards.ask()] if self.ask else [],
                **options.given,
            )


@dataclass(frozen=True)
class TurnOptions(AgentOptions):
    explain: Annotated[
        bool, typer.Option("--explain", help="Show the shortlist, and the source of each value.")
    ] = False
    trace: Annotated[bool, typer.Option("--trace", help="Show what took how long.")] = False


def load_named(spec: str) -> Any:
    """Whatever `spec` names."""
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise TercelConfigError(f'"{spec}" does not name an agent.', hint=_AGENT_FORM)
    try:
        if source.endswith(".py"):
            file = Path(source).expanduser()
            module = run_module(file, file.read_bytes())
        else:
            sys.path.insert(0, str(Path.cwd()))
            module = import_module(source)
    except TercelError:
        raise
    except (Exception, SystemExit) as error:
        message = f'cannot import "{source}": {describe_exception(error)}.'
        raise TercelConfigError(message, hint=_AGENT_FORM) from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise TercelConfigError(f'"{source}" has no "{name}".', hint=_AGENT_FORM) from error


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


def require_runnable(tools: Registry) -> Registry:
    for reason in filter(None, map(why_not_runnable, tools)):
        hint = '"tercel run --dry-run" shows the calls without running them.'
        raise TercelConfigError(reason, hint=hint)
    return tools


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
