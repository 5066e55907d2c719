"""What a caller gives the graph, taken apart for the input orbitals and put together again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage, convert_to_messages
from langgraph.graph.message import add_messages
from langgraph.types import Command

from tercel.connectors._shared import Arrival, refusals
from tercel.connectors.langchain._messages import read_messages, require_text, role_of, text_of
from tercel.connectors.langchain._run import SAVED_KEY, UNTRUSTED_KEY, Run
from tercel.errors import TercelConfigError
from tercel.guards import InputDecision
from tercel.messages import Message

_EXAMPLE = 'pass {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True)
class Input:
    fields: Mapping[str, Any]
    messages: Arrival[BaseMessage]
    history: list[Message]

    @property
    def text(self) -> str:
        return Arrival.join(map(text_of, self.messages.new))

    def checked(self, decision: InputDecision) -> dict[str, Any]:
        """The input for the graph, with no text that `decision` did not pass."""
        if decision.message == self.text:
            return dict(self.fields)
        stand_in = HumanMessage(decision.message, id=self.messages.new[0].id)
        return {**self.fields, "messages": self.messages.replaced(stand_in)}


def read_input(given: object, stored: Sequence[BaseMessage], run: Run) -> Input:
    if not isinstance(given, Mapping) or "messages" not in given:
        raise TercelConfigError('the input must be a dict with "messages".', hint=_EXAMPLE)
    arrival = Arrival(_read_messages(given["messages"]), _speaker)
    earlier, new = arrival.others, arrival.new
    if not new:
        raise refusals.no_message(_EXAMPLE)
    if run.engine.enforces("input"):
        require_text("input orbitals", new)
        if run.has_checkpointer:
            _require_stored(earlier, stored)
    both: tuple[Any, Any] = list(stored), earlier
    merged: Any = add_messages(*both)
    replaced = {message.id for message in new}
    history = read_messages(one for one in merged if one.id not in replaced)
    return Input(given, arrival, history)


def require_plain_resume(command: Command[Any]) -> None:
    """Refuse a command that would write messages or run nodes round the guards."""
    update = {} if command.update is None else command.update
    guarded = {"messages", "jump_to", SAVED_KEY, UNTRUSTED_KEY}
    if command.goto or not isinstance(update, Mapping) or guarded & update.keys():
        raise refusals.unguardable(
            "a Command that adds messages or goes to a node",
            "it would go round the orbitals",
            "send Command(resume=...), and new messages as an input of their own.",
        )


def _read_messages(given: Any) -> list[BaseMessage]:
    try:
        return convert_to_messages(given if isinstance(given, list) else [given])
    except (ValueError, TypeError, NotImplementedError) as error:
        raise TercelConfigError(
            'the input\'s "messages" are not all messages.', hint=_EXAMPLE
        ) from error


def _speaker(message: BaseMessage) -> str:
    """A removal is nobody's word, so it stands aside as the system's do."""
    return "system" if isinstance(message, RemoveMessage) else role_of(message)


def _require_stored(earlier: Sequence[BaseMessage], stored: Sequence[BaseMessage]) -> None:
    known = {message.id: message.content for message in stored}
    if any(_speaker(one) == "user" and known.get(one.id) != one.content for one in earlier):
        raise TercelConfigError(
            "the input has an earlier message from the user, which would be stored unchecked.",
            hint="send only the new message; update_state gives a thread a history that you trust.",
        )
