"""The user's message, checked before the SDK sees it, since the SDK stores it at once."""

from __future__ import annotations

import inspect
from typing import Any

from agents import RunContextWrapper, Session

from tercel.connectors._shared import Arrival, read_role, refusals
from tercel.connectors.openai_agents._messages import as_items, read_messages, read_text
from tercel.connectors.openai_agents._turn import Turn

_ALL_ITEMS = 1_000_000


async def read_session(session: Session, context: RunContextWrapper[Any]) -> list[Any]:
    """All of it. An untrusted result counts even after it has left the model's window."""
    options: dict[str, Any] = {}
    if getattr(getattr(session, "session_settings", None), "limit", None) is not None:
        options["limit"] = _ALL_ITEMS
    if "wrapper" in inspect.signature(session.get_items).parameters:
        options["wrapper"] = context
    return as_items(await session.get_items(**options))


async def check_input(turn: Turn, input: Any, stored: list[Any] | None) -> Any:
    """Return what the SDK may have in the place of `input`. `stored` is the session's history."""
    arrival = Arrival(as_items(input), _role_of, is_stored=stored is not None)
    if not arrival.new:
        raise refusals.no_message("add one; to go on after an approval, pass the run's state.")
    reader: refusals.Reader | None = "input orbitals" if turn.engine.enforces("input") else None
    if reader and any(map(_is_reference, arrival.items)):
        raise refusals.unreadable(reader, "item_reference")
    message = Arrival.join(read_text(item.get("content"), reader) for item in arrival.new)
    history = read_messages([*(stored or ()), *arrival.others])
    decision = await turn.engine.run_input(turn.state, message=message, history=history)
    turn.reply = decision.reply
    if isinstance(input, str):
        return decision.message
    if decision.message == message:
        return arrival.items
    return arrival.replaced({"role": "user", "content": decision.message})


def _role_of(item: Any) -> str | None:
    return read_role(role) if (role := item.get("role")) else None


def _is_reference(item: Any) -> bool:
    """Whether it stands for an item on the server. Its type may be left out."""
    return "role" not in item and item.get("type") in (None, "item_reference")
