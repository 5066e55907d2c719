"""Who answers `run` and `chat`: an agent made from the options, the user's own, or a daemon."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import typer

from tercel.cli._conversation import Conversation, LocalConversation
from tercel.cli._daemon import DaemonOptions
from tercel.cli._options import (
    Ask,
    Explain,
    McpFiles,
    RouterOptions,
    Steps,
    ToolFiles,
    Trace,
    open_registry,
    require_runnable,
)
from tercel.cli._own_agent import decide_guarded, load_agent, refuse_settings
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError
from tercel.messages import Message
from tercel.routing import Decision


@dataclass(frozen=True)
class TurnOptions:
    tools: ToolFiles = None
    mcp: McpFiles = None
    agent: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Use this Agent, or native Atom.")
    ] = None
    steps: Steps = None
    ask: Ask = False
    explain: Explain = False
    trace: Trace = False


@dataclass(frozen=True)
class Setup:
    """Making one refuses options that do not go together, before any user's code has run."""

    turn: TurnOptions
    options: RouterOptions
    remote: DaemonOptions
    session_id: str | None = None

    def __post_init__(self) -> None:
        turn = self.turn
        if self.remote.is_wanted:
            self.remote.check(
                self.options, agent=turn.agent, explain=turn.explain, trace=turn.trace
            )
        elif self.session_id is not None:
            raise TercelConfigError(
                "--session needs a daemon, which is what stores sessions.",
                code="E_USAGE",
                hint="add --daemon.",
            )
        elif turn.agent is not None:
            has_settings = self.options != RouterOptions()
            refuse_settings(turn.tools, turn.mcp, turn.steps, turn.ask, has_settings)

    def decide(self, request: str) -> Decision:
        turn, chain = self.turn, (self.turn.steps or 1) > 1
        if turn.agent is not None:
            return decide_guarded(load_agent(turn.agent), request)
        if not self.remote.is_wanted:
            with open_registry(turn.tools, turn.mcp) as tools:
                return self.options.router().decide(request, tools, chain=chain)
        from tercel.evals import RemoteRouter

        with self.remote.connect() as client, open_registry(turn.tools, turn.mcp) as tools:
            router = RemoteRouter(client, self.options.instructions)
            return router.decide([Message("user", request)], tools or None, chain=chain)

    @contextmanager
    def conversation(self, terminal: Terminal) -> Iterator[Conversation]:
        turn = self.turn
        if self.remote.is_wanted:
            yield from self._at_daemon(terminal)
        elif turn.agent is not None:
            agent = load_agent(turn.agent)
            require_runnable(agent.tools)
            yield LocalConversation(terminal, agent, explain=turn.explain, trace=turn.trace)
        else:
            with open_registry(turn.tools, turn.mcp) as tools:
                agent = self.options.agent(tools, turn.steps or 1, ask=turn.ask)
                yield LocalConversation(terminal, agent, explain=turn.explain, trace=turn.trace)

    def _at_daemon(self, terminal: Terminal) -> Iterator[Conversation]:
        from tercel.cli._remote import RemoteConversation, Session

        turn = self.turn
        with self.remote.connect() as client, open_registry(turn.tools, turn.mcp) as tools:
            require_runnable(tools)
            session = Session(client, tools, turn.steps or 1, turn.ask, self.options.instructions)
            conversation = RemoteConversation(terminal, session)
            if self.session_id is not None:
                conversation.go_on_with(self.session_id)
            yield conversation
