"""The options that commands share. Those that build a router are here and nowhere else."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tercel import guards
from tercel._settings import user_path
from tercel.agent import Agent, as_agent
from tercel.cli._app import flag, option
from tercel.cli._models import MODEL
from tercel.errors import TercelConfigError, TercelError
from tercel.routing import Router
from tercel.tools import Registry, Tool, describe_exception, load_tools, run_module

if TYPE_CHECKING:
    from tercel.client import HawkClient
    from tercel.memory import Memory

TOOLS = option("FILE", "A .py or .json file. May be repeated.", "--tools", "-t")
AGENT = option("MODULE:NAME", "Your own Agent, or native Atom.")
ASK = flag("--ask", "Ask before each call that has side effects.")

_AGENT_FORM = "write --agent MODULE:NAME or --agent FILE.py:NAME."
_PATIENCE_SECONDS = 10
_ITS_OWN = "the daemon has its own model and settings.", 'give it to "tercel serve".'
_LOCAL = "leave out --daemon to use it."
_REASONS = {
    "agent": ("the daemon has its own agent.", _ITS_OWN[1]),
    "record": ("the decisions are made in the daemon.", _ITS_OWN[1]),
    "explain": ("the daemon does not tell how it decided.", _LOCAL),
    "trace": ("the spans are recorded in the daemon.", _LOCAL),
    "calibrate": ("the daemon withholds the calls that are under its own threshold.", _LOCAL),
    "against": (
        "the daemon serves one model.",
        'run each with --out FILE, and then "tercel eval compare".',
    ),
}


@dataclass(frozen=True)
class RouterOptions:
    """Each field is a flag, and the keyword of that name for both `Router` and `Agent`."""

    model: str | None = MODEL
    instructions: str | None = option("TEXT", "Standing directions for the model.")
    min_confidence: float | None = option(
        "P", "Ask before calls that are less sure than this, 0 to 1."
    )
    fallback: str | None = option("SPEC", "A larger model, for doubtful requests.")
    grounding: bool = typer.Option(
        True, help="Check that the request asks for each call and gives its values."
    )
    record: Path | None = option("FILE", "Append each decision to FILE, for --model replay:FILE.")
    learned: Path | None = option("FILE", 'Route with what "tercel learn" wrote.')

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        usual = vars(RouterOptions)
        return {name: value for name, value in vars(self).items() if value != usual[name].default}

    def open(self) -> Router:
        return Router(**self.given)


@dataclass(frozen=True)
class ToolOptions:
    resources: ExitStack
    tools: list[Path] | None = TOOLS
    mcp: list[Path] | None = option("CONFIG.json", "An mcpServers file. May be repeated.")

    def registry(self, *files: Path) -> Registry:
        """These tools and those in `files`. The MCP servers run until the command ends."""
        own = load_registry([*files, *(self.tools or ())])
        if not self.mcp:
            return own
        from tercel.mcp import MCPTools

        if not logging.getLogger("tercel").isEnabledFor(logging.DEBUG):
            # The SDK logs tracebacks, addresses included, for failures that tercel reports itself.
            logging.getLogger("mcp").setLevel(logging.CRITICAL)
        remote = self.resources.enter_context(MCPTools(self.mcp, reserved=own.names))
        return Registry([*own, *remote])


@dataclass(frozen=True, kw_only=True)
class AgentOptions(ToolOptions):
    agent: str | None = AGENT
    steps: int | None = option(
        "N", "Steps of calls in a turn: by default 1, and for serve 4.", min=1
    )
    ask: bool = ASK
    router: RouterOptions

    def open(self, steps: int = 1, memory: Memory | None = None) -> Agent:
        """The user's own agent, or one made from the options. `steps` is the default."""
        if self.agent is not None:
            others = self.tools, self.mcp, self.steps, self.ask, self.router.given, memory
            return as_agent(load_named(self.agent, *others), f'"{self.agent}" is')
        tools = self.registry()
        return Agent(
            require_runnable(Registry([*tools, *memory.tools()]) if memory else tools),
            max_steps=self.steps or steps,
            memory=memory,
            call_orbitals=[guards.ask()] if self.ask else [],
            **self.router.given,
        )


@dataclass(frozen=True)
class DaemonOptions:
    resources: ExitStack
    daemon: bool = flag("--daemon", "Use the running daemon: HAWK_BASE_URL, or the run file's.")
    daemon_url: str | None = option("URL", "Use the daemon at this address, or at serve's link.")

    @property
    def is_wanted(self) -> bool:
        return self.daemon or self.daemon_url is not None

    def check(self, options: RouterOptions, **flags: object) -> None:
        """Refuse each of `flags` that was given, and each of `options` but the instructions."""
        given = {name: value for name, value in options.given.items() if name != "instructions"}
        given |= {name: value for name, value in flags.items() if value not in (None, False)}
        for name, value in given.items():
            word = ("--no-" if value is False else "--") + name.replace("_", "-")
            reason, hint = _REASONS.get(name, _ITS_OWN)
            message = f"{word} cannot be used with a daemon: {reason}"
            raise TercelConfigError(message, code="E_USAGE", hint=hint)

    def connect(self) -> HawkClient:
        """A client of the daemon, which has answered. No port is guessed."""
        return self.resources.enter_context(_connection(self.daemon_url))


@dataclass(frozen=True, kw_only=True)
class TurnOptions(AgentOptions):
    explain: bool = flag("--explain", "Show the shortlist, and the source of each value.")
    trace: bool = flag("--trace", "Show what took how long.")
    remote: DaemonOptions

    def __post_init__(self) -> None:
        if self.remote.is_wanted:
            self.remote.check(self.router, agent=self.agent, explain=self.explain, trace=self.trace)


@contextmanager
def _connection(url: str | None) -> Iterator[HawkClient]:
    from tercel.client import HawkAPIError, HawkClient, discover, find_address
    from tercel.evals import as_local

    if (found := discover(url, ports=(), timeout=_PATIENCE_SECONDS)) is None:
        message = "no daemon is running."
        if tried := find_address(url):
            sources = {"environment": ", from HAWK_BASE_URL", "run_file": ", from the run file"}
            message = f"no daemon answers at {tried[0]}{sources.get(tried[1], '')}."
        hint = 'start one with "tercel serve --tools FILE.py", or name one with --daemon-url URL.'
        raise TercelError(message, code="E_DAEMON_UNREACHABLE", hint=hint)
    try:
        # Only the address as it was given still has the link's key and a proxy's credentials.
        with HawkClient(found.base_url if found.source == "run_file" else url) as client:
            yield client
    except TercelError as error:
        if error.code == "unauthorized":  # The client's own hint is for Python.
            error.hint = "set HAWK_API_KEY, or give --daemon-url the link that serve printed."
        if isinstance(error, HawkAPIError):
            raise as_local(error) from None
        raise


def load_named(spec: str, *others: object) -> Any:
    """Whatever `--agent` names. It is refused beside `others`, the options that would build one."""
    if any(others):
        hint = "set them where the agent is made, or leave --agent out."
        raise TercelConfigError("--agent brings its own tools, model and settings.", hint=hint)
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise TercelConfigError(f'"{spec}" does not name an agent.', hint=_AGENT_FORM)
    try:
        if source.endswith(".py"):
            file = user_path(source)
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
