"""A conversation at the terminal whose history is a session of a daemon."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from tercel import client as sdk
from tercel.agent import AgentEvent, RunFinished
from tercel.agent._loop import Steps
from tercel.cli._conversation import Conversation, Events
from tercel.cli._remote_turn import RemoteTurn, Session, as_paused
from tercel.cli._terminal import Terminal
from tercel.client._requests import require_id
from tercel.errors import TercelConfigError
from tercel.evals._remote import read_call
from tercel.messages import Message, as_messages
from tercel.routing._syntax import format_call


class RemoteConversation(Conversation):
    def __init__(self, terminal: Terminal, session: Session) -> None:
        super().__init__(terminal, session.steps)
        self._session = session
        self._turn = RemoteTurn(session)

    @property
    def session_id(self) -> str | None:
        return self._session.id

    def go_on_with(self, session_id: str) -> None:
        """Take up a stored session, and put again the question that it waits on."""
        session = self._session
        session.id = require_id("--session", session_id)
        try:
            session.client.session(session_id)
        except sdk.NotFoundError:
            raise TercelConfigError(
                f'the daemon has no session "{session_id}".',
                hint="leave out --session to start one.",
            ) from None
        for approval in session.client.approvals(session_id):
            self._paused = as_paused(approval.id, approval.calls)
            for call in approval.calls:
                question = f"Approve {format_call(read_call(call))}? ({call.reason})"
                self.terminal.note(question, "yellow")

    def forget(self) -> None:
        super().forget()
        self._session.id = None

    def _start(self, request: str) -> Events:
        self._turn = RemoteTurn(self._session)
        return self._with_history(self._turn.begin(request))

    def _resume(self, paused: dict[str, Any], approved: bool) -> Events:
        return self._with_history(self._turn.resume(paused["approval_id"], approved))

    def _with_history(self, events: Steps) -> Generator[AgentEvent, None, None]:
        """Fetch the result's `messages`, if they are to be printed."""
        with closing(events):
            for event in events:
                shown = event
                if isinstance(event, RunFinished) and self.terminal.json:
                    with suppress(sdk.HawkAPIError):  # The turn's own outcome matters more.
                        shown = RunFinished(replace(event.result, messages=self._history()))
                yield shown

    def _history(self) -> list[Message]:
        memory = sdk.MemoryConfig(session_id=self._session.id)
        return _read_messages(sdk.RemoteAgent(self._session.client, memory=memory).history())


def _read_messages(stored: Iterable[sdk.Message]) -> list[Message]:
    return as_messages(
        {
            "role": message.role,
            "content": message.content,
            "tool_calls": [call.model_dump() for call in message.tool_use or ()],
            "tool_call_id": message.tool_results[0].tool_use_id if message.tool_results else None,
        }
        for message in stored
    )
