"""What a caller gives the graph, taken apart for the input orbitals and put together again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage, convert_to_messages
from langgraph.graph.message import add_messages
from langgraph.types import Command

from tercel.connectors.langchain._messages import other_part, role_of, text_of, to_messages
from tercel.connectors.langchain._run import SAVED_KEY, UNTRUSTED_KEY, Run, enforces
from tercel.errors import TercelConfigError
from tercel.guards import InputDecision
from tercel.messages import Message

_EXAMPLE = 'pass {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True)
class Arrival:
    """The user's messages since the model last spoke are checked as one text.

    Attributes:
        earlier: the messages that came with them, which are history.
    """

    fields: Mapping[str, Any]
    earlier: list[BaseMessage]
    new: list[BaseMessage]
    history: list[Message]

    @property
    def text(self) -> str:
        return "\n\n".join(map(text_of, self.new))

    def checked(self, decision: InputDecision) -> dict[str, Any]:
        """The input for the graph, with no text that `decision` did not pass."""
        if decision.message == self.text:
            return dict(self.fields)
        stand_in = HumanMessage(decision.message, id=self.new[0].id)
        return {**self.fields, "messages": [*self.earlier, stand_in]}


def read_input(given: object, stored: Sequence[BaseMessage], run: Run) -> Arrival:
    if not isinstance(given, Mapping) or "messages" not in given:
        raise TercelConfigError('the input must be a dict with "messages".', hint=_EXAMPLE)
    earlier: list[BaseMessage] = []
    new: list[BaseMessage] = []
    for message in _read_messages(given["messages"]):
        if role_of(message) in ("assistant", "tool"):
            earlier, new = [*earlier, *new], []
        (new if _is_from_user(message) else earlier).append(message)
    if not new:
        raise TercelConfigError("the input does not end with a user's message.", hint=_EXAMPLE)
    if enforces(run.engine, "input"):
        _require_text(new)
        if run.has_checkpointer:
            _require_stored(earlier, stored)
    both: tuple[Any, Any] = list(stored), earlier
    merged: Any = add_messages(*both)
    replaced = {message.id for message in new}
    history = to_messages(one for one in merged if one.id not in replaced)
    return Arrival(given, earlier, new, history)


def require_plain_resume(command: Command[Any]) -> None:
    """Refuse a command that would write messages or run nodes round the guards."""
    update = {} if command.update is None else command.update
    guarded = {"messages", "jump_to", SAVED_KEY, UNTRUSTED_KEY}
    if command.goto or not isinstance(update, Mapping) or guarded & update.keys():
        raise TercelConfigError(
            "a Command that adds messages or goes to a node cannot be guarded.",
            hint="send Command(resume=...), and new messages as an input of their own.",
        )


def _read_messages(given: Any) -> list[BaseMessage]:
    try:
        return convert_to_messages(given if isinstance(given, list) else [given])
    except (ValueError, TypeError, NotImplementedError) as error:
        raise TercelConfigError(
            'the input\'s "messages" are not all messages.', hint=_EXAMPLE
        ) from error


def _is_from_user(message: BaseMessage) -> bool:
    return role_of(message) == "user" and not isinstance(message, RemoveMessage)


def _require_text(messages: Sequence[BaseMessage]) -> None:
    if kind := next(filter(None, map(other_part, messages)), None):
        raise TercelConfigError(
            f"the message has a part of type {kind!r}, which input orbitals cannot read.",
            hint="send only text, or use an atom with no input orbitals.",
        )


def _require_stored(earlier: Sequence[BaseMessage], stored: Sequence[BaseMessage]) -> None:
    known = {message.id: message.content for message in stored}
    if any(_is_from_user(one) and known.get(one.id) != one.content for one in earlier):
        raise TercelConfigError(
            "the input has an earlier message from the user, which would be stored unchecked.",
            hint="send only the new message; update_state gives a thread a history that you trust.",
        )
