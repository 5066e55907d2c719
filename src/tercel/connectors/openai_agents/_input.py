"""The user's message, checked before the SDK sees it, since the SDK stores it at once."""

from __future__ import annotations

import inspect
from typing import Any

from agents import RunContextWrapper, Session

from tercel.connectors.openai_agents._items import as_items, read_messages, read_text, unreadable
from tercel.connectors.openai_agents._turn import Turn, enforces
from tercel.errors import TercelConfigError
from tercel.guards import _provenance as provenance

_READER = "the input orbitals"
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
    items, is_enforced = as_items(input), enforces(turn.engine, "input")
    new = _new_messages(items, has_session=stored is not None)
    if is_enforced and (unseen := [item for item in items if _is_reference(item)]):
        raise unreadable(_READER, {"type": "item_reference", **unseen[0]})
    texts = [read_text(items[at].get("content"), _READER if is_enforced else None) for at in new]
    message = "\n\n".join(texts)
    others = [item for at, item in enumerate(items) if at not in new]
    history = read_messages([*(stored or ()), *others])
    turn.state._is_tainted = provenance.is_tainted(history, (), turn.engine.tools)
    decision = await turn.engine.run_input(turn.state, message=message, history=history)
    turn.reply = decision.reply
    if decision.message == message:
        return input if isinstance(input, str) else items
    if isinstance(input, str):
        return decision.message
    items[new[-1]] = {"role": "user", "content": decision.message}
    return [item for at, item in enumerate(items) if at not in new[:-1]]


def _new_messages(items: list[Any], *, has_session: bool) -> list[int]:
    """Where the user's new messages are. Without a session, the list begins with the history."""
    new: list[int] = []
    for at, item in enumerate(items):
        if item.get("role") == "user":
            new.append(at)
        elif not has_session and item.get("role") not in ("system", "developer"):
            new.clear()
    if not new:
        raise TercelConfigError(
            "the input does not end with a message from the user.",
            hint="add one; to go on after an approval, pass the run's state.",
        )
    return new


def _is_reference(item: Any) -> bool:
    """Whether it stands for an item on the server. Its type may be left out."""
    return "role" not in item and item.get("type") in (None, "item_reference")
